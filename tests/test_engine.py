"""The engine as a whole: on each path, and where upstream's behaviour is a defect that it must not share."""

from contextlib import closing

import pytest

from hybridcheck.targets.bundled import Bundled
from hybridcheck_reference.events import Finished, Hits, Matched, Moved, Paused, Ran
from support import DEVICE, DISK, HOST, KERNELS, bundled_case, check, events_of, make_case, play, submit


def assert_verified(result):
    assert (result.findings, result.doubts) == ([], [])
    assert all(result.paths[path] for path in result.case.requires)


def reported_hits(run, request):
    return next(event.hits for event in events_of(run, Finished) if event.request == request)


@pytest.mark.parametrize("model", ["witness", "real"])
@pytest.mark.parametrize("name", ["tiers", "drafts"])
def test_pd_runs_end_to_end_on_the_triton_kernels(name, model):
    assert_verified(check(bundled_case(name), model, "pd", Bundled(DEVICE, KERNELS)))


def test_two_processes_behave_as_one_does():
    with closing(Bundled(pd_processes=True)) as target:
        for name, model in [("handoff", "witness"), ("tiers", "real"), ("drafts", "witness")]:
            result = check(bundled_case(name), model, "pd", target)
            assert_verified(result)
            assert result.answers == check(bundled_case(name), model, "pd").answers


def test_a_dead_worker_process_is_a_crash_and_the_next_run_gets_a_new_one():
    with closing(Bundled(pd_processes=True)) as target:
        case = make_case(submit("a", 9))
        assert_verified(check(case, mode="pd", target=target))
        target._pair.processes[1].kill()
        assert [finding.kind for finding in check(case, mode="pd", target=target).findings] == ["crash"]
        assert_verified(check(case, mode="pd", target=target))


@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_the_real_model_stays_within_its_bound_on_a_bfloat16_state(mode):
    result = check(bundled_case("bfloat16_state"), "real", mode)
    assert result.findings == []
    assert result.paths["host restore"]


@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("num_steps", range(16))
def test_an_abort_at_any_stage_leaks_nothing(num_steps, mode):
    slow = {link: [1] for link in ("prefetch", "offload", "backup", "pd")}
    wait = [{"step": num_steps}] if num_steps else []
    steps = [submit("a", 20), "drain", {"evict": "device"}, {"evict": "host"}, submit("b", 39, delay=slow), *wait]
    assert_verified(check(make_case(*steps, {"abort": "b"}, "drain", submit("c", 39), **DISK), mode=mode))


def test_a_skipped_host_load_is_not_reported_as_a_hit():
    case = make_case(
        submit("a", 39), "drain", {"evict": "device"}, submit("b", 39), **HOST | {"cpu_cache_min_load_tokens": 37}
    )
    assert reported_hits(play(case), "b") == Hits()


def test_resuming_after_a_pause_is_not_reported_as_a_hit():
    run = play(make_case(submit("a", 39), {"step": 6}, {"pause": "a"}))
    assert [event.position for event in events_of(run, Matched)] == [0, 36]
    assert reported_hits(run, "a") == Hits()


def test_a_disk_hit_does_not_count_the_device_hit_again():
    steps = [
        submit("a", 39),
        "drain",
        {"evict": "device"},
        submit("b", 17),
        "drain",
        {"evict": "host"},
        submit("c", 39),
    ]
    assert reported_hits(play(make_case(*steps, **DISK)), "c") == Hits(device=16, storage=20)


def test_a_pause_on_the_prefill_worker_waits_for_queued_pages():
    case = make_case(submit("a", 39, delay={"pd": [9]}), {"step": 1}, {"pause": "a"}, pd_kv_page_size=8)
    run = play(case, mode="pd")
    assert events_of(run, (Moved, Paused))[:2] == [Paused("prefill", "a"), Moved("decode", "a", "pd", True, "kv", 0, 8)]
    assert_verified(check(case, mode="pd"))


def test_pd_sends_kv_pages_and_then_the_state_after_the_whole_prompt():
    run = play(make_case(submit("a", 21), pd_kv_page_size=8), mode="pd")
    pages = [(page.page_kind, page.start, page.end) for page in events_of(run, Moved)]
    assert pages == [("kv", 0, 8), ("kv", 8, 16), ("kv", 16, 21), ("linear_att_state", 21, 21)]


def test_accept_counts_follow_the_schedule():
    run = play(make_case(submit("a", 6, max_new_tokens=11, accept=[3, 0, 1]), mtp_step=3))
    steps = [batch.chunks[0] for batch in events_of(run, Ran) if batch.phase == "decode"]
    assert [(chunk.num_slots, chunk.end - chunk.start) for chunk in steps] == [(4, 4), (4, 1), (4, 2), (3, 3)]
