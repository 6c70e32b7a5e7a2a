"""Two vLLM engines in PD mode, over NIXL and Mooncake."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from vllm_cases import MARKS, PYTHON, finding, make, shared, sound_run

from hybridcheck.targets import open_target
from hybridcheck_reference.events import Announced, Moved, Received
from support import check, events_of, play, signatures, submit

pytestmark = MARKS


@shared
def test_a_prefill_node_need_hit_no_block_whose_key_lacks_the_lookahead_of_its_draft_modules(vllm):
    turn = {"submit": {"id": "b", "prompt": [["A", 6], {"output": "a"}], "max_new_tokens": 1}}
    drafts = {"num_speculative_tokens": 2, "speculative_method": "multi_module_mtp"}
    sound_run(make("full", submit("a", 6, "A", 5), "drain", turn, block_size=4, **drafts), vllm, "pd")


@shared
def test_a_pull_that_fails_beyond_a_local_hit_is_no_wrong_report(vllm):
    steps = submit("a", 40), "drain", submit("b", 42, fail={"pd": 0})
    assert check(make("full", *steps, pd_connector="mooncake"), mode="pd", target=vllm).findings == []


@shared
@pytest.mark.parametrize(("family", "position"), [("full", 21), ("linear_full", 20)])
def test_decode_pulls_only_what_it_lacks(vllm, family, position):
    run = sound_run(make(family, submit("a", 17), "drain", submit("b", 21, delay={"pd": [3]})), vllm, "pd")
    assert [(each.start, each.end) for each in events_of(run, Moved) if each.request == "b"] == [(16, 24)]
    assert events_of(run, Received)[-1].position == position


@shared
@pytest.mark.parametrize(("policy", "count"), [("recompute", 4), ("fail", 0)])
def test_a_failed_pull_follows_the_policy(vllm, policy, count):
    case = make("linear_full", submit("a", 21, fail={"pd": 0}), kv_load_failure_policy=policy)
    assert len(sound_run(case, vllm, "pd").outcomes["a"].tokens) == count


@shared
@pytest.mark.parametrize("fault", ["status", "raise"])
def test_it_recovers_however_a_pull_fails(vllm, fault):
    steps = [submit("a", 21, fail={"pd": 0}, delay={"pd": [2]}), "drain", submit("b", 29)]
    run = sound_run(make("full", *steps, pd_fault=fault), vllm, "pd")
    assert [len(run.outcomes[name].tokens) for name in "ab"] == [4, 4]


@shared
def test_prefill_pushes_what_decode_lacks(vllm):
    run = sound_run(make("full", submit("a", 17), "drain", submit("b", 21), nixl_mode="push"), vllm, "pd")
    assert [(each.start, each.end) for each in events_of(run, Moved) if each.request == "b"] == [(16, 24)]


@shared
@pytest.mark.parametrize("mode", ["push", "pull"])
def test_mooncake_moves_what_decode_lacks_and_a_failed_transfer_is_recomputed(vllm, mode):
    steps = submit("a", 17), "drain", submit("b", 21, delay={"pd": [3]}), submit("c", 9, "C", fail={"pd": 0})
    run = sound_run(
        make("linear_full", *steps[:3], "drain", steps[3], pd_connector="mooncake", mooncake_mode=mode), vllm, "pd"
    )
    moves = [(each.request, each.ok, each.start) for each in events_of(run, Moved) if each.request != "a"]
    assert (moves, len(run.outcomes["c"].tokens)) == ([("b", True, 16), ("c", False, 0)], 4)


@shared
def test_a_prefill_node_may_restore_what_the_decode_node_wrote_to_their_shared_files(vllm):
    follow_up = {"submit": {"id": "b", "prompt": [["A", 22], {"output": "a"}], "max_new_tokens": 1}}
    steps = submit("a", 22, max_new_tokens=3), "drain", follow_up
    sizes = {"block_size": 2, "host_pages": 105, "prefix_cache_retention_interval": None}
    assert signatures(make("linear_full", *steps, secondary_tier="fs", **sizes), mode="pd", target=vllm) == []


@shared
def test_decode_may_be_sent_its_own_prefix_once_it_has_been_preempted(vllm):
    steps = submit("a", 33), "drain", submit("b", 33, max_new_tokens=2), {"until": {"id": "b", "tokens": 1}}
    run = sound_run(make("linear_full", *steps, {"flush": "device"}, nixl_mode="push"), vllm, "pd")
    assert [each.start for each in events_of(run, Moved) if each.request == "b"] == [0, 8, 16, 24]


@shared
def test_a_pull_after_the_lease_is_recomputed(vllm):
    run = sound_run(finding("pull_after_lease"), vllm, "pd")
    assert [each.request for each in events_of(run, Received)] == ["b"]


def test_the_first_run_of_a_process_frees_requests_in_the_same_order_as_later_ones():
    """Requests whose sends end together are freed in the order of a set of their IDs, and evicted in that order."""
    together = [submit(name, 17, name, max_new_tokens=1, delay={"pd": [3]}) for name in "abcdef"]
    later = [step for name in "ghij" for step in ("drain", submit(name, 17, name, max_new_tokens=1))]
    case = make("full", *together, *later, num_gpu_blocks_override=20, enable_kv_cache_events=True)
    with closing(open_target("vllm", PYTHON)) as fresh:
        first, second = (events_of(play(case, mode="pd", target=fresh), Announced) for _ in range(2))
    assert first == second and any(each.removed for each in first)


def test_the_simulated_nixl_answers_as_the_real_one_does():
    script = Path(__file__).with_name("nixl_calls.py")
    commands = [PYTHON, script], [sys.executable, script, "fake"]
    real, fake = (subprocess.check_output(each, text=True, timeout=300).splitlines() for each in commands)
    assert fake == real and "read: (('DONE', 64), [b'read']" in real[5]


@shared
def test_free_blocks_that_wait_for_room_on_the_host_are_not_poisoned(vllm):
    """vLLM stores the last of a's blocks only once b has woken it, long after they lost their hashes."""
    steps = submit("a", 43, delay={"offload": [3], "pd": [3]}), "drain", {"evict": "device"}, submit("b", 22), "drain"
    sizes = {"block_size": 4, "sliding_window": 4, "window_block_size": 2, "num_mamba_groups": 2}
    case = make("linear_window_full", *steps, submit("c", 43), **sizes, host_pages=2, secondary_tier="fs")
    assert sound_run(case, vllm, "pd").reused("c", "prefill").host
