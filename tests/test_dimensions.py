"""Overlap, stops, rewinds, flushes, priorities, sessions, keys and state shapes: the format, and each one's check."""

from random import Random

import msgspec
import pytest
from hypothesis import given, settings

from hybridcheck import cases, events
from hybridcheck.checks.oracle import Oracle
from hybridcheck.core.documents import Invalid
from hybridcheck.schedule.features import FEATURES, FIRST_FEATURES, WITNESS_FEATURES, features_of, models_of
from hybridcheck.schedule.generate import FamilyGenerator
from hybridcheck.schedule.generate.recipe import CONFIG_BYTES, TEMPLATE_BYTES, Recipe
from hybridcheck.schedule.shrink import simpler
from hybridcheck.schedule.validation import validate
from hybridcheck.targets.faults import FAULTS, Faulty
from hybridcheck_engine import drafts
from hybridcheck_engine.kinds.checkpointed import Checkpointed
from hybridcheck_engine.sessions import Sessions
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.config import LinearFullConfig, LinearWindowConfig, WindowConfig
from hybridcheck_reference.models import reference_model
from support import (
    bundled_case,
    check,
    events_of,
    make_case,
    make_full_case,
    make_mla_case,
    make_window_case,
    play,
    signatures,
    submit,
    wrap,
)


def until(name, tokens):
    return {"until": {"id": name, "tokens": tokens}}


def with_prompt(name, *prompt, **more):
    return {"submit": {"id": name, "prompt": prompt, "max_new_tokens": 2, **more}}


def loose(case, mode="normal", target=None):
    return [finding.signature for finding in check(case, mode=mode, target=target, uses_policy=False).findings]


def generated(family, count, features=FEATURES, model="witness"):
    random, generator = Random(0), FamilyGenerator(family, features).for_model(model)
    for _ in range(count):
        templates = tuple(random.randbytes(TEMPLATE_BYTES) for _ in range(6))
        yield generator.build(Recipe(random.randbytes(CONFIG_BYTES), templates, ()))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([submit("a", 9, stop_at=5)], "only 4 output tokens"),
        ([submit("a", 9, delay={"load": [1]})], "takes no time"),
        ([submit("a", 9, fail={"load": 1})], "has one load"),
        ([submit("a", 9), {"close_session": "chat"}], "no request has opened the session `chat`"),
        ([submit("a", 9), {"rewind": {"id": "b", "tokens": 1}}], "no request `b`"),
        ([submit("a", 9), until("b", 1)], "no request `b`"),
        ([with_prompt("a", {"media": "cat"})], "media: name, length: n"),
        ([with_prompt("a", {"tokens": [1], "length": 1})], "media: name, length: n"),
    ],
)
def test_an_impossible_step_is_refused_with_its_cause(steps, message):
    with pytest.raises((Invalid, msgspec.ValidationError), match=message):
        make_case(*steps)


def test_what_only_the_witness_has_runs_with_the_witness_alone(cli):
    case = make_case(submit("a", 9, lora="x"))
    assert models_of(case) == ("witness",)
    with pytest.raises(Invalid, match="only the witness has lora"):
        validate(msgspec.structs.replace(case, models=("real",)))
    status, output = cli("fuzz", "--family", "window_full", "--model", "real")
    assert (status, "only the witness has --family window_full" in output) == (2, True)
    status, output = cli("fuzz", "--family", "linear_full", "--model", "real", "--set", "ssm_words=3")
    assert (status, "only the witness has that" in output) == (2, True)
    assert not WITNESS_FEATURES.intersection(set().union(*map(features_of, generated("linear_full", 40, model="real"))))


@pytest.mark.parametrize("config", [WindowConfig(sliding_window=5), LinearWindowConfig(sliding_window=5)])
def test_the_witness_has_a_cell_for_each_component_of_its_family(config):
    cells = reference_model(config, "witness").run(Oracle(make_case(submit("a", 9)), "witness").requests["a"].prompt)
    assert [*cells.components] == [component.name for component in config.family.components]


def test_a_state_has_the_arrays_that_the_config_names():
    config = LinearFullConfig(conv_words=(2, 3), linear_conv_kernel_dim=6, ssm_words=1)
    assert config.state_shapes == [(4, 5, 2), (4, 5, 3), (4, 1)]


def test_an_adapter_or_another_image_changes_the_output_and_no_token_of_the_prompt():
    cat, dog = ({"media": name, "length": 4} for name in ("cat", "dog"))
    oracle = Oracle(make_case(with_prompt("a", cat), with_prompt("b", dog), with_prompt("c", cat, lora="x")), "witness")
    assert len({request.prompt.tobytes() for request in oracle.requests.values()}) == 1
    assert len({tuple(oracle.output(name)) for name in "abc"}) == 3


@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_until_stops_at_the_step_that_reaches_its_goal(mode, overlaps):
    case = make_case(submit("a", 9, max_new_tokens=20), until("a", 15), {"abort": "a"}, overlap_schedule=overlaps)
    assert len(check(case, mode=mode).answers[0].tokens) == 15 - 9 + 1


def test_until_ends_with_its_request_although_others_go_on():
    run = play(make_case(submit("a", 9), submit("b", 9, "B", 30), until("a", 100), {"abort": "b"}))
    assert [event.reason for event in events_of(run, events.Finished)] == ["length", "abort"]


def test_with_overlap_a_request_that_stops_runs_once_more_and_its_client_sees_nothing_of_it():
    runs = [play(make_case(submit("a", 9, max_new_tokens=9, stop_at=3), overlap_schedule=on)) for on in (False, True)]
    assert [events_of(run, events.Ran)[-1].chunks[0].end for run in runs] == [11, 12]
    assert runs[0].outcomes["a"].tokens == runs[1].outcomes["a"].tokens == runs[0].oracle.output("a")


def test_memory_that_a_step_in_flight_names_must_not_be_freed():
    case = make_case(submit("a", 9, max_new_tokens=9, stop_at=3), overlap_schedule=True)
    target = Faulty(FAULTS["stop-frees-a-step-in-flight"])
    assert (loose(case, "pd"), loose(case, "pd", target)) == ([], ["accounting.freed-in-flight"])


def test_overlap_with_nothing_planned_is_not_a_pass(monkeypatch):
    wrap(
        monkeypatch,
        Worker,
        "take_events",
        lambda take, worker: [e for e in take(worker) if type(e) is not events.Planned],
    )
    assert check(make_case(submit("a", 9), overlap_schedule=True), uses_policy=False).missing_evidence == {
        "steps_in_flight"
    }


def test_tokens_after_a_stop_are_a_finding(monkeypatch):
    case = make_case(submit("a", 9, max_new_tokens=9, stop_at=3), mtp_step=3)
    wrap(monkeypatch, drafts, "verify", lambda verify, proposed, sampled, stop: verify(proposed, sampled, None))
    assert signatures(case) == ["token.past-stop"]


def test_a_stop_without_the_stop_token_is_a_finding(monkeypatch):
    def stop_early(deliver, worker, sequence, tokens):
        deliver(worker, sequence, tokens)
        sequence.reason = "stop" if sequence.num_output_tokens == 2 else None

    wrap(monkeypatch, Worker, "_deliver", stop_early)
    assert loose(make_case(submit("a", 9, stop_at=3))) == ["token.no-stop"]


@pytest.mark.parametrize(("make", "kind"), [(make_full_case, events.Rewound), (make_case, events.Paused)])
def test_a_rewind_is_in_place_where_the_state_allows_and_is_a_pause_elsewhere(make, kind):
    case = make(submit("a", 9, max_new_tokens=9), until("a", 14), {"rewind": {"id": "a", "tokens": 3}})
    assert [type(event) for event in events_of(play(case), events.Rewound | events.Paused)] == [kind]
    assert signatures(case) == []


def test_a_flush_with_requests_running_must_leave_nothing_to_hit(monkeypatch):
    case = make_full_case(submit("a", 20), until("a", 21), {"flush": "device"})
    assert loose(case) == []
    monkeypatch.setattr("hybridcheck_engine.coordinator.Coordinator.flush", lambda cache: None)
    assert loose(case) == ["hit.flushed.device"]


def test_the_later_priority_is_paused_and_resumes_only_when_the_others_drafts_fit_too():
    steps = submit("a", 25, max_new_tokens=3), submit("b", 28, "B", 11, priority=-1)
    case = make_full_case(*steps, mtp_step=3, device_tokens=56, chunked_prefill_size=24, batch_max_tokens=24)
    assert events_of(play(case), events.Paused)[0].request == "a"
    assert signatures(case, mode="pd") == []


def test_planning_a_request_that_was_paused_is_a_finding_and_no_error_of_ours():
    steps = submit("a", 9, max_new_tokens=20), until("a", 12), submit("b", 30, "B", priority=-1)
    case = make_full_case(*steps, device_tokens=36, overlap_schedule=True)
    assert signatures(case) == []
    assert "accounting.overcommitted" in signatures(case, target=Faulty(FAULTS["victim-stays-in-the-batch"]))


def test_a_session_must_hit_its_last_turn_whatever_the_policy():
    case = bundled_case("session")
    assert (loose(case), loose(case, target=Faulty(FAULTS["aborted-turn-ends-the-pin"]))) == ([], ["hit.lost.device"])


def test_closing_a_session_is_no_excuse_while_there_is_room(monkeypatch):
    wrap(monkeypatch, Worker, "evict", lambda evict, worker, tier: (worker.sessions.give_way(), evict(worker, tier)))
    assert loose(bundled_case("session")) == ["hit.lost.device"]


def test_a_closed_session_must_let_go(monkeypatch):
    monkeypatch.setattr(Sessions, "close", lambda sessions, name: sessions._on_close(name))
    assert loose(bundled_case("session")) == ["hit.flushed.device"]


def test_a_session_gives_way_to_a_request_that_needs_the_room():
    case = make_window_case(submit("a", 30, session="chat"), "drain", submit("b", 30, "B"), device_tokens=40)
    assert ([event.session for event in events_of(play(case), events.Closed)], signatures(case)) == (["chat"], [])


def test_a_decode_checkpoint_is_required_whatever_the_policy():
    case, target = bundled_case("decode_checkpoints"), Faulty(FAULTS["window-slides-past-the-checkpoint"])
    assert (loose(case), loose(case, target=target)) == ([], ["hit.lost.device"])


def test_a_wrong_checkpoint_is_found_although_nobody_reads_it(monkeypatch):
    def taint(snapshot, kind, sequence, pool):
        snapshot(kind, sequence, pool)
        pool.records[pool.private[sequence, sequence.position], -1] ^= 1

    case = make_case(submit("a", 9))
    assert check(case).examined["cached_pages"] == 3
    wrap(monkeypatch, Checkpointed, "_snapshot", taint)
    [finding] = check(case).findings
    assert (finding.signature, "wrong ssm state at 8, layer 3" in finding.message) == ("state.cached.ssm", True)


def test_a_copy_may_not_read_what_could_be_evicted_although_its_bytes_are_still_right():
    slow = submit("a", 13, max_new_tokens=8, delay={"offload": [1]})
    steps = submit("b", 50, "B", 9), slow, {"step": 1}, {"pause": "a"}
    case = make_mla_case(*steps, device_tokens=64, chunked_prefill_size=16)
    target = Faulty(FAULTS["pause-frees-what-an-offload-reads"])
    assert (loose(case), loose(case, target=target)) == ([], ["accounting.stale-read.Full-pages"])


@pytest.mark.parametrize("family", ["linear_full", "linear_window_full"])
def test_every_feature_is_drawn_and_some_schedules_go_without_each(family):
    used = [features_of(case) for case in generated(family, 300)]
    for feature in FEATURES - FIRST_FEATURES:
        assert 10 < sum(feature in each for each in used) < 200, feature


@settings(max_examples=50)
@given(case=cases("mla"))
def test_the_released_strategy_gains_no_step_or_key(case):
    assert features_of(case) <= FIRST_FEATURES
    assert not any(action.until for action in case.actions())


def test_the_shrinker_can_take_out_every_feature():
    for case in generated("linear_window_full", 6):
        while smaller := next(filter(is_valid, simpler(case)), None):
            case = smaller
        assert (len(case.steps), features_of(case) - FIRST_FEATURES) == (1, set())


def is_valid(case):
    try:
        validate(case)
    except Invalid:
        return False
    return True
