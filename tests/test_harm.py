"""A finding says all whom it harmed and by how much, and hides no fault that has another cause."""

import msgspec
import numpy as np
import pytest

from hybridcheck.checks import check_run
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding, first_of_each, harm_to
from hybridcheck.execution.audits import Condenser
from hybridcheck.execution.trace import Frame, Trace
from hybridcheck.targets.bundled import Bundled
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.tree import PageTree
from hybridcheck_reference import events
from hybridcheck_reference.events import Audit, Pool, Tally
from support import HICACHE, check, make_case, make_v4_case, play, submit, wrap

replace = msgspec.structs.replace

# Two conversations that begin with the same token, and a request that shares only that with either.
START = {"tokens": [5]}
PROMPTS = {"a1": ("A", 38), "a2": ("A", 38), "a3": ("A", 45), "b1": ("B", 38), "b2": ("B", 38), "c": ("C", 20)}
TALKS = make_case(
    *(step for name, part in PROMPTS.items() for step in (submit(name, 0, prompt=[START, part]), "drain")),
    device_tokens=512,
)


def edited(case, edit, mode="normal", **trace):
    """What the checks say of the bundled engine's run, once `edit` has given a list in place of each event."""
    run = play(case, mode=mode)
    frames = [Frame(frame.step, [new for event in frame.events for new in edit(event)]) for frame in run.trace.frames]
    return check_run(Run(case, run.plan, run.oracle, Trace(frames, **trace)), Bundled().capabilities)


def harms(checked):
    return {finding.signature: dict(finding.harm) for finding in checked.findings}


def tainting(routes, component="ssm"):
    def edit(event):
        if isinstance(event, events.Cells) and event.origin == "resumed" and event.request in routes:
            components = event.components | {component: event.components[component] ^ 6}
            return [replace(event, components=components, route=routes[event.request])]
        return [event]

    return edit


def with_rows(*audits, before=None):
    """Adds pools of 8 rows to the audits, in turn. The last goes on, and `before` precedes the first request."""
    waiting = [before or {}, *audits]

    def edit(event):
        if not isinstance(event, Audit):
            return [event]
        sound = {"rows": {"free": range(8)}, "states": {"free": range(8)}}
        now = sound | (waiting.pop(0) if len(waiting) > 1 else waiting[0])
        audit = replace(event, pools=[*event.pools, *(Pool(name, 8, owners) for name, owners in now.items())])
        return condenser.condense(Frame(0, [audit])).events

    condenser = Condenser()
    return edit


def free(count):
    return {"free": range(count)}


def test_findings_of_one_signature_add_up():
    parts = [Finding("hit", "hit.lost", name, harm=harm_to(name, 4)) for name in "bab"]
    [merged] = first_of_each(parts)
    assert (merged.message, merged.harm) == ("b", (("request a", 4), ("request b", 8)))
    assert parts[0].is_no_worse_than(merged) and not merged.is_no_worse_than(parts[0])


def test_a_leak_has_the_harm_of_its_worst_audit():
    checked = edited(TALKS, with_rows({"rows": free(7)}, {"rows": free(3)}, {"rows": free(6)}))
    assert harms(checked) == {"accounting.leak.rows": {"the rows": 5}}


def test_a_pool_that_goes_wrong_later_is_seen():
    twice = [{"free": range(8), "cache": range(count)} for count in (1, 3, 2)]
    audits = [{"rows": free(7)}, *({"rows": free(7), "states": owners} for owners in twice)]
    assert harms(edited(TALKS, with_rows(*audits))) == {
        "accounting.leak.rows": {"the rows": 1},
        "accounting.two-owners.states": {"the states": 3},
    }


def test_a_count_that_drifts_has_the_harm_of_its_worst_audit():
    errors, condenser = iter([0, 1, 4, 2]), Condenser()

    def edit(event):
        if isinstance(event, Audit):
            event = replace(event, tallies=[*event.tallies, Tally("pins (page 3)", next(errors, 0), 0)])
        return condenser.condense(Frame(0, [event])).events

    assert harms(edited(TALKS, edit)) == {"accounting.count.pins": {"the pins": 4}}


@pytest.mark.parametrize(("later", "leaked"), [([6], 0), ([6, 5], 1), ([8, 6], 2)])
def test_what_is_taken_before_the_first_request_is_reserved_but_may_not_grow(later, leaked):
    checked = edited(TALKS, with_rows(*({"rows": free(count)} for count in later), before={"rows": free(6)}))
    assert harms(checked) == ({"accounting.leak.rows": {"the rows": leaked}} if leaked else {})
    assert leaked or checked.not_checked["reserved_memory"].startswith("2 of the rows")


def test_wrong_state_that_is_handed_down_is_one_finding():
    checked = edited(TALKS, tainting({"a2": "load", "a3": "hit"}))
    assert harms(checked) == {"state.resumed.ssm.load": {"request a2": 1, "request a3": 1}}


def test_wrong_state_is_handed_down_from_the_first_wrong_row_of_any_component():
    """The state that c resumes from lies beyond what d shares with it, and is shown before the KV."""
    routes = {"c": "load", "d": "hit"}

    def edit(event):
        if isinstance(event, events.Cells) and event.origin == "resumed" and event.request in routes:
            wrong = {name: event.components[name] ^ 6 for name in ("ssm", "kv")}
            return [replace(event, components=wrong, route=routes[event.request])]
        return [event]

    fork = submit("d", 0, prompt=[["A", 17], ["B", 5]])
    case = make_case(submit("a", 17), "drain", submit("b", 38), "drain", submit("c", 38), "drain", fork)
    assert harms(edited(case, edit)) == {"state.resumed.ssm.load": {"request c": 1, "request d": 1}}


@pytest.mark.parametrize("route", ["load", ""])
def test_a_wrong_cell_hides_none_in_a_conversation_that_only_begins_alike(route):
    found = harms(edited(TALKS, tainting({"a2": route, "b2": "hit"})))
    assert found == {
        f"state.resumed.ssm.{route}".rstrip("."): {"request a2": 1},
        "state.resumed.ssm.hit": {"request b2": 1},
    }


@pytest.mark.parametrize("other", ["a3", "c"])
def test_a_wrong_cell_accounts_for_the_tokens_of_its_own_request_alone(other):
    def edit(event):
        if isinstance(event, events.Emitted) and event.request in ("a2", other):
            return [replace(event, tokens=[token ^ 1 for token in event.tokens])]
        return tainting({"a2": "load"})(event)

    assert harms(edited(TALKS, edit))["token.reference"].keys() == {f"request {other}"}


def test_a_damaged_file_accounts_for_the_tokens_of_those_that_read_it_alone():
    def edit(event):
        if isinstance(event, events.Emitted) and event.request in ("a2", "c"):
            return [replace(event, tokens=[token ^ 1 for token in event.tokens])]
        if isinstance(event, events.Cells) and (event.request, event.origin) == ("a2", "resumed"):
            kv = event.components["kv"].copy()
            kv[3, 0, 0] ^= 1
            return [events.Damaged("main"), replace(event, components={**event.components, "kv": kv})]
        return [event]

    found = harms(edited(TALKS, edit))
    assert (found["state.damaged-file"], found["token.reference"].keys()) == ({"request a2": 1}, {"request c"})


def test_wrong_tokens_are_counted_in_every_request():
    def edit(event):
        if isinstance(event, events.Emitted) and event.request in ("a1", "c"):
            return [replace(event, tokens=[token ^ 1 for token in event.tokens])]
        return [event]

    assert harms(edited(TALKS, edit))["token.reference"] == {"request a1": 4, "request c": 4}


def test_a_wrong_cell_hides_no_wrong_page_of_another_conversation():
    def edit(event):
        if isinstance(event, events.Held) and event.page_kind == "kv" and event.request in ("b1", "b2", "c"):
            return [replace(event, words=np.zeros_like(event.words))]
        return tainting({"a2": ""})(event)

    assert "request c" in harms(edited(TALKS, edit))["state.cached.kv"]


def test_a_crash_harms_the_requests_that_it_kept_from_ending_and_hides_no_earlier_ending():
    def edit(event):
        if isinstance(event, events.Finished) and event.request in ("a1", "c"):
            return [replace(event, reason="error")] if event.request == "a1" else []
        return [event]

    found = harms(edited(TALKS, edit, failure=Finding("crash", "crash.planted", "", 12)))
    assert (found["crash.planted"], found["crash.ended.error"]) == ({"request c": 1, "the run": 1}, {"request a1": 1})


def test_lost_hits_are_counted_in_tokens_for_every_request(monkeypatch):
    wrap(monkeypatch, PageTree, "walk", lambda *_: [])
    assert harms(check(TALKS, uses_policy=False))["hit.lost.device"] == {
        f"request {name}": 36 for name in ("a2", "a3", "b2")
    }


def test_a_departure_from_the_policy_hides_no_lost_hit_in_another_conversation(monkeypatch):
    wrap(monkeypatch, Recurrent, "can_publish", lambda *_: None)
    departure, lost = check(TALKS).findings
    assert "request a2" in dict(departure.harm)
    assert (lost.signature, lost.harm) == ("hit.lost.device", (("request b2", 36),))


@pytest.mark.parametrize(
    ("losses", "is_excused"),
    [
        ([events.Flushed("decode", "storage"), events.Moved("decode", "b", "prefetch", True)], True),
        ([events.Flushed("decode", "storage")], False),
        ([events.Flushed("decode", "host")], True),
        ([events.Moved("decode", "b", "prefetch", False)], True),
        ([events.Moved("decode", "a", "prefetch", False)], False),
    ],
)
def test_a_failed_restore_is_excused_only_by_the_loss_of_its_own_prefix(losses, is_excused):
    def edit(event):
        if isinstance(event, events.Reserved) and event.request == "b":
            return [event, *losses]
        if isinstance(event, events.Finished) and (event.worker, event.request) == ("decode", "b"):
            return [replace(event, reason="error", cause=events.UNKEPT_PROMISE)]
        return [event]

    case = make_v4_case(submit("a", 20), submit("b", 20, "B"), **HICACHE)
    assert ("hit.unkept-promise" not in harms(edited(case, edit, "pd"))) == is_excused


@pytest.mark.parametrize(("last_eviction", "is_found"), [("storage", True), ("host", False)])
def test_storage_that_fills_on_eviction_is_held_to_its_promise_until_something_is_evicted(last_eviction, is_found):
    def promising(event):
        return [replace(event, promised=8) if isinstance(event, events.Arrived) and event.request == "b" else event]

    steps = submit("a", 20), "drain", {"evict": "storage"}, {"evict": last_eviction}, submit("b", 20)
    case = make_v4_case(*steps, **HICACHE, hicache_write_policy="write_back")
    assert ("hit.over-promise" in harms(edited(case, promising))) == is_found
