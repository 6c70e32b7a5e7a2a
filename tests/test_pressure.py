"""Exact pools, write-backs, a draft model's KV, and what a run costs."""

from random import Random

import pytest
from msgspec.structs import replace

from hybridcheck.checks.draft_kv import check_draft_kv
from hybridcheck.checks.run import Run
from hybridcheck.checks.write_back import check_write_back
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Frame, Trace
from hybridcheck.schedule.generate.exact_pools import with_exact_pools
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.behaviour import Behaviour
from hybridcheck.subjects.comparison import differences
from hybridcheck.subjects.costs import changes_between, costs_of
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck_reference.config import TORN
from hybridcheck_reference.events import Damaged, DraftKV, Entry, InUse, WroteBack
from support import make_full_case, play, submit

CASE = make_full_case(submit("a", 20), submit("b", 30, "B"))


def with_events(*events, case=CASE):
    run = play(case)
    return Run(case, run.plan, run.oracle, Trace([*run.trace.frames, Frame(1, [*events])]))


def sizes(*amounts, least=0, fixed=()):
    uses = [InUse("main", "device_tokens", amount, 4, least) for amount in amounts]
    cases = with_exact_pools(CASE, uses, frozenset(), dict.fromkeys(fixed), Random(0))
    return sorted(case.config["device_tokens"] for case in cases)


def test_a_pool_is_made_as_large_as_a_peak_or_just_smaller_and_each_size_comes_once():
    assert sizes(60, 8) == [52, 56, 60]


def test_the_longest_request_still_fits_and_so_does_what_the_engine_asks_for():
    assert (sizes(20), sizes(20, least=41)) == ([34], [41])


def test_a_size_that_is_set_is_left_alone():
    assert sizes(60, fixed=["device_tokens"]) == []


class Telling(Target):
    """The bundled engine. It says that it has used a fixed amount, and refuses the pools that it is told to."""

    def __init__(self, refuses):
        self._engine, self._refuses, self.sizes = open_target("bundled"), refuses, []
        self.capabilities = replace(self._engine.capabilities, features=frozenset({"exact-pools"}))

    def open(self, plan):
        return self._engine.open(plan)

    def run(self, plan):
        self.sizes.append(size := plan.config.device_tokens)
        if self._refuses and 7775 <= size <= 7777:
            return Trace(undriven=("options", "too small"))
        trace = self._engine.run(plan)
        trace.frames.append(Frame(1, [InUse("main", "device_tokens", 7777)]))
        return trace


@pytest.mark.parametrize("refuses", [False, True])
def test_a_search_plays_some_schedules_again_with_exact_pools_and_a_refusal_costs_nothing(tmp_path, refuses):
    subject = SingleTarget(target := Telling(refuses))
    report = Report(subject.capabilities)
    fuzz(subject, Search(0, ("full",), 30, failures=tmp_path), Selection("witness", "normal"), report)
    assert 0 < sum(7775 <= size <= 7777 for size in target.sizes) < 20
    assert (report.num_schedules, report.num_passed, report.missing_evidence) == (30, 30, set())


def test_what_is_evicted_under_write_back_must_be_on_the_host():
    kv, state = Entry("device", "a", 4, 8), Entry("device", "a", 8, 8, page_kind="linear_att_state")

    def lost(*on_host):
        run = with_events(WroteBack("main", [kv, state], [replace(each, tier="host") for each in on_host]))
        return [finding.signature.removeprefix("hit.not-written-back.") for finding in check_write_back(run).findings]

    assert (lost(kv, state), lost(state), lost(kv)) == ([], ["kv"], ["linear_att_state.kv-on-host"])


SHARING = make_full_case(submit("a", 20), submit("b", 20), submit("c", 20, "C"))


@pytest.mark.parametrize(("owner", "num_lost"), [("b", 0), ("c", 1)])
def test_a_copy_on_the_host_counts_under_the_name_of_any_request_that_shares_the_page(owner, num_lost):
    eviction = WroteBack("main", [Entry("device", "a", 4, 8)], [Entry("host", owner, 4, 8)])
    assert len(check_write_back(with_events(eviction, case=SHARING)).findings) == num_lost


@pytest.mark.parametrize(("later", "route"), [("b", "retraction"), ("c", "hit")])
def test_wrong_draft_kv_that_another_request_left_in_the_cache_counts_towards_that_finding(later, route):
    events = DraftKV("main", "a", [0] * 8, 0, "retraction"), DraftKV("main", later, [0] * 8, 0, "hit")
    assert check_draft_kv(with_events(*events, case=SHARING)).findings[-1].signature == f"state.draft-kv.{route}"


def test_a_draft_models_kv_is_held_to_the_tokens_that_it_looks_ahead_to():
    prompt = play(CASE).plan.requests["a"].prompt.tolist()

    def wrong(tokens, lookahead, *earlier):
        run = with_events(*earlier, DraftKV("main", "a", tokens, lookahead, "hit"))
        return [finding.signature for finding in check_draft_kv(run).findings]

    assert wrong(prompt[1:9], 1) == wrong(prompt[:8], 0) == wrong([*prompt[1:8], None], 1) == []
    assert wrong(prompt[:8], 1) == wrong(prompt[:8], 1, Damaged("main")) == wrong([TORN], 0) == ["state.draft-kv.hit"]
    assert wrong([TORN], 0, Damaged("main")) == ["state.damaged-file"]


def test_a_preemption_and_what_it_recomputes_are_costs():
    first = submit("a", 3, max_new_tokens=6), {"step": 2}
    plain, paused = (costs_of(play(make_full_case(*first, *more, page_size=8))) for more in ([], [{"pause": "a"}]))
    assert changes_between(plain, paused) == {"preemptions": {"rise": 1}, "recomputed tokens": {"rise": 4}}
    assert changes_between(paused, plain)["recomputed tokens"] == {"fall": 4}


def test_peak_memory_is_compared_where_both_sides_tell_of_it():
    silent = Behaviour(with_events())
    low, same, high = (
        Behaviour(with_events(*(InUse("main", "device_tokens", amount) for amount in amounts)))
        for amounts in ([8, 4], [2, 8], [12, 4])
    )
    assert differences(low, same) == differences(low, silent) == []
    assert [finding.signature for finding in differences(low, high)] == ["differs.peak-memory"]
