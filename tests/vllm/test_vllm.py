"""vLLM's real engine, GPU runner, connectors and HTTP server, on a CPU."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from engines import behaviour, differing_aspects, parsed_gpu_flags, planted, unexcused
from hybridcheck.changes.mutations import Mutation
from hybridcheck.core.errors import CannotStart
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.records import record_file
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck_reference.events import Announced, Cells, Emitted, Finished, Hits, InUse, Moved, Paused, Ran, Received
from support import ROOT, check, events_of, play, read_report, signatures, submit

PYTHON = os.environ.get("VLLM_PYTHON", "")
pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not PYTHON, reason="run `make test-vllm`")]
shared = pytest.mark.xdist_group("vllm")

KNOWN = ROOT / "examples/vllm_known.yaml"
FINDINGS = {each.name: each.signatures[0].signature for each in record_file("vllm").findings if not each.fixed_in}
# A change to the config that takes each one's trigger away.
CONTROLS = {
    "awaited_twice": {"mooncake_mode": "push"},
    "chunk_of_nothing": {"speculative_method": "mtp"},
    "cleared_after_stored": {"kv_connector": None},
    "crossed_admission": {"device_tokens": 256},
    "empty_pull": {"mooncake_mode": "push"},
    "endless_stores": {"host_pages": 64},
    "failed_load_at_head": {"kv_load_failure_policy": "fail"},
    "half_saved_block": {"max_num_batched_tokens": 8},
    "keyed_and_never_run": {"num_gpu_blocks_override": 12},
    "layerwise_failure": {"mooncake_mode": "push"},
    "layerwise_preemption": {"mooncake_mode": "push"},
    "moved_while_stored": {"kv_connector": None},
    "no_room_for_hit": {"num_gpu_blocks_override": 10},
    "padded_first_token": {"num_speculative_tokens": 0},
    "pinned_window": {"kv_connector": None},
    "pool_without_drafts": {"num_gpu_blocks_override": 4},
    "short_window_hit": {"window_block_size": 4},
    "stopped_in_prefill": {"pd_connector": "nixl"},
    "uncut_short_prompt": {"num_speculative_tokens": 2},
    "unkeyed_block": {"speculative_method": "mtp"},
    "unloaded_window": {"kv_connector": None},
    "unreserved_copy": {"prefix_match_unit": None},
    "unreserved_window": {"device_tokens": 512, "num_gpu_blocks_override": None},
    "whole_window": {"sliding_window": 10},
    "window_of_repeated_token": {"sliding_window": 11},
    "write_never_comes": {"nixl_mode": "pull"},
}
SIZES = {"block_size": 8, "device_tokens": 1024}


def make(family, *steps, **config):
    case = {"format": 1, "family": family, "policy": "vllm", "config": SIZES | config, "steps": steps}
    return msgspec.convert(case, Case)


def finding(name, **config):
    [file] = load_cases([ROOT / f"findings/vllm/{name}.yaml"], config)
    return file.case


def sound_run(case, target, mode="normal"):
    result = check(case, mode=mode, target=target)
    assert (result.findings, result.missing_evidence) == ([], set())
    return play(case, mode=mode, target=target)


@pytest.fixture(scope="module")
def vllm():
    with closing(open_target("vllm", PYTHON)) as target:
        yield target


@shared
@pytest.mark.parametrize("name", FINDINGS)
def test_each_finding_shows_with_a_signature_that_can_be_accepted_and_goes_with_its_trigger(vllm, name):
    signature, control = FINDINGS[name], CONTROLS[name]
    [mode] = finding(name).modes
    assert signatures(finding(name), mode=mode, target=vllm) == [signature]
    assert unexcused(finding(name), vllm, KNOWN) == []
    assert signatures(finding(name, **control), mode=mode, target=vllm) == []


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
def test_engine_options_reach_the_engine_and_one_that_it_lacks_is_refused(vllm):
    steps = submit("a", 40), "drain", submit("b", 40)
    for options, hit in (({}, 32), ({"enable_prefix_caching": False}, 0)):
        run = sound_run(make("full", *steps, engine_options=options), vllm)
        assert events_of(run, Finished)[-1].hits == Hits(hit)
    result = check(make("full", *steps, engine_options={"no_such": 1}), target=vllm)
    assert (result.findings, result.missing_evidence, "no_such" in result.not_checked["options"]) == (
        [],
        {"options"},
        True,
    )


@shared
def test_a_long_prefill_that_keeps_its_old_states_is_over_the_limit(vllm):
    case = make("linear_full", submit("a", 94), block_size=4, max_num_batched_tokens=8, async_scheduling=True)
    assert signatures(case, target=vllm) == []
    line = "self.coordinator.remove_skipped_blocks("
    path = Path(vllm.capabilities.sources[0], "v1/core/kv_cache_manager.py")
    number, text = next(each for each in enumerate(path.read_text().splitlines(), 1) if each[1].endswith(line))
    mutation = Mutation(str(path), number, text, text.replace(line, "(lambda *_, **__: None)("))
    with closing(open_target("vllm", PYTHON, options=ChildOptions(mutation=mutation))) as broken:
        assert signatures(case, target=broken) == ["accounting.over-limit.states"]


@shared
@pytest.mark.parametrize(
    ("family", "config", "hits"),
    [
        ("full", {}, [0, 16, 16]),
        ("linear_full", {}, [0, 0, 16]),  # the second leaves a state where attention matched further
        ("linear_full", {"num_mamba_groups": 4, "conv_words": [2, 3]}, [0, 0, 16]),
        ("window_full", {"sliding_window": 12}, [0, 0, 16]),
        ("window_full", {"sliding_window": 12, "prefix_cache_retention_interval": None}, [0, 16, 16]),
    ],
)
def test_three_prompts_with_one_beginning_hit_as_retention_says(vllm, family, config, hits):
    forks = [{"submit": {"id": name, "prompt": [["A", 20], [name, 20]], "max_new_tokens": 2}} for name in "abc"]
    run = sound_run(make(family, forks[0], "drain", forks[1], "drain", forks[2], **config), vllm)
    assert [run.reused(name, "main").device for name in "abc"] == hits


@shared
def test_v4_runs_with_its_real_groups(vllm):
    steps = [submit("a", 600), "drain", submit("b", 600)]
    case = make("deepseek_v4", *steps, block_size=256, window_block_size=64, device_tokens=2048)
    assert sound_run(case, vllm, "pd").reused("b", "prefill") == Hits(512)


@shared
@pytest.mark.parametrize("drafts", [0, 2])
def test_the_host_tier_restores_a_prompt_and_a_failed_load_is_recomputed(vllm, drafts):
    late, cold = {"delay": {"offload": [3], "prefetch": [2]}}, ["drain", {"evict": "device"}]
    steps = [submit("a", 37, **late), *cold, submit("b", 37, **late), *cold, submit("c", 37, fail={"load": 0})]
    run = sound_run(make("linear_full", *steps, host_pages=32, num_speculative_tokens=drafts), vllm)
    assert [run.reused(name, "main") for name in "bc"] == [Hits(0, 32), Hits()]
    assert [each.request for each in events_of(run, Moved) if not each.ok] == ["c"]


@shared
def test_a_load_of_less_than_a_chunk_is_not_required(vllm):
    one = {"max_new_tokens": 1}
    steps = [submit("a", 5, **one), "drain", submit("b", 2, **one), {"evict": "device"}, submit("c", 5, **one)]
    run = sound_run(make("full", *steps, block_size=2, blocks_per_chunk=2, host_pages=327), vllm, "pd")
    assert run.reused("c", "prefill") == Hits(2)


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
def test_a_secondary_tier_restores_what_the_host_has_dropped(vllm):
    steps = submit("a", 33), "drain", {"evict": "device"}, {"evict": "host"}, submit("b", 33)
    runs = (sound_run(make("linear_full", *steps, host_pages=20, secondary_tier=each), vllm) for each in (None, "fs"))
    assert [run.reused("b", "main") for run in runs] == [Hits(), Hits(0, 32)]


@shared
def test_a_prefill_node_may_restore_what_the_decode_node_wrote_to_their_shared_files(vllm):
    follow_up = {"submit": {"id": "b", "prompt": [["A", 22], {"output": "a"}], "max_new_tokens": 1}}
    steps = submit("a", 22, max_new_tokens=3), "drain", follow_up
    sizes = {"block_size": 2, "host_pages": 105, "prefix_cache_retention_interval": None}
    assert signatures(make("linear_full", *steps, secondary_tier="fs", **sizes), mode="pd", target=vllm) == []


@shared
def test_it_tells_how_many_blocks_are_in_use_and_preempts_in_a_pool_of_one_fewer(vllm):
    steps = submit("a", 7), submit("b", 7, "B")
    peak = max(each.amount for each in events_of(sound_run(make("full", *steps), vllm), InUse))
    runs = (sound_run(make("full", *steps, num_gpu_blocks_override=size), vllm) for size in (peak, peak - 1))
    assert (peak, [len(events_of(run, Paused)) for run in runs]) == (5, [0, 1])


@shared
def test_decode_may_be_sent_its_own_prefix_once_it_has_been_preempted(vllm):
    steps = submit("a", 33), "drain", submit("b", 33, max_new_tokens=2), {"until": {"id": "b", "tokens": 1}}
    run = sound_run(make("linear_full", *steps, {"flush": "device"}, nixl_mode="push"), vllm, "pd")
    assert [each.start for each in events_of(run, Moved) if each.request == "b"] == [0, 8, 16, 24]


@shared
def test_a_request_that_ends_while_it_is_preempted_is_not_held_to_have_cached_its_output(vllm):
    first = submit("a", 2, max_new_tokens=5), submit("b", 15, max_new_tokens=2), {"step": 2}, {"pause": "a"}
    next_turn = submit("c", 0, prompt=[["A", 15], {"output": "b"}])
    run = sound_run(make("full", *first, next_turn, block_size=2, async_scheduling=True), vllm)
    assert [each.hits.device for each in events_of(run, Finished) if each.request == "c"] == [14]


@shared
def test_a_pull_after_the_lease_is_recomputed(vllm):
    run = sound_run(finding("pull_after_lease"), vllm, "pd")
    assert [each.request for each in events_of(run, Received)] == ["b"]


@shared
def test_an_async_step_is_launched_before_the_abort_and_its_token_is_dropped(vllm):
    case = make("linear_full", submit("a", 5, max_new_tokens=9), {"step": 3}, {"abort": "a"}, async_scheduling=True)
    run = sound_run(case, vllm)
    assert (len(events_of(run, Ran)), len(events_of(run, Emitted))) == (3, 2)


@shared
def test_a_pause_preempts_and_a_run_replays_exactly(vllm):
    slow = {"delay": {"pd": [2, 0], "offload": [2]}, "max_new_tokens": 12}
    steps = [submit("a", 41, **slow), submit("b", 20, "B", **slow), {"until": {"id": "b", "tokens": 24}}]
    case = make("linear_full", *steps, {"pause": "b"}, host_pages=16, async_scheduling=True)
    runs = [sound_run(case, vllm, "pd"), *(play(case, mode="pd", target=vllm) for _ in range(3))]
    assert "b" in [each.request for each in events_of(runs[0], Paused)]
    assert len({repr(run.events) for run in runs}) == 1


def test_the_first_run_of_a_process_frees_requests_in_the_same_order_as_later_ones():
    """Requests whose sends end together are freed in the order of a set of their IDs, and evicted in that order."""
    together = [submit(name, 17, name, max_new_tokens=1, delay={"pd": [3]}) for name in "abcdef"]
    later = [step for name in "ghij" for step in ("drain", submit(name, 17, name, max_new_tokens=1))]
    case = make("full", *together, *later, num_gpu_blocks_override=20, enable_kv_cache_events=True)
    with closing(open_target("vllm", PYTHON)) as fresh:
        first, second = (events_of(play(case, mode="pd", target=fresh), Announced) for _ in range(2))
    assert first == second and any(each.removed for each in first)


ANNOUNCING = make(
    "full", submit("a", 17), "drain", submit("b", 17, "B"), num_gpu_blocks_override=4, enable_kv_cache_events=True
)


@shared
def test_its_kv_events_announce_what_the_pool_holds(vllm):
    batches = events_of(sound_run(ANNOUNCING, vllm), Announced)
    assert [(len(each.stored), len(each.removed)) for each in batches] == [(2, 0), (2, 2)]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("before", "after", "signature"),
    [
        ("group_idx=get_group_id(block_hash)", "group_idx=9", "accounting.count.blocks-that-its-KV-events-announce"),
        ("token_ids=request.all_token_ids[start_token_idx:", "token_ids=request.all_token_ids[1:", "differs.KV-events"),
    ],
)
def test_a_mutant_in_its_kv_events_is_found(vllm, before, after, signature):
    with planted(vllm, "vllm", PYTHON, "v1/core/block_pool.py", before, after) as mutant:
        [result] = Comparison(SingleTarget(vllm), SingleTarget(mutant)).check(ANNOUNCING, "witness", ("normal",))
    assert result.findings[-1].signature == signature


ONCE = {"max_new_tokens": 1}
CROWDED = make("full", submit("a", 17, **ONCE), "drain", submit("b", 9, "B", **ONCE), num_gpu_blocks_override=4)
OFFLOADED = make("linear_full", submit("a", 20, **ONCE), host_pages=8, max_num_batched_tokens=8)


@shared
def test_what_it_caches_and_evicts_is_recorded(vllm):
    crowded, offloaded = (behaviour(case, vllm).values for case in (CROWDED, OFFLOADED))
    assert crowded["insertions"] == {"the device tier": ["a [0, 8)", "a [8, 16)", "b [0, 8)"]}
    assert crowded["evictions"] == {"the device tier": ["a [8, 16)"]}
    assert offloaded["checkpoints"] == {f"the {tier} tier": ["a state at 16"] for tier in ("device", "host")}
    assert any(offloaded["page bytes"]["the host state page of a that ends at 16"][0])
    assert not differing_aspects(OFFLOADED, vllm, vllm)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "before", "after", "case", "aspects"),
    [
        ("v1/core/block_pool.py", "_n(blocks_to_evict_last)", "_n(blocks_to_evict_last[::-1])", CROWDED, {"evictions"}),
        ("v1/core/single_type_kv_cache_manager.py", "aligned // block_size - 1", "aligned // block_size - 2",
         make("linear_full", submit("a", 20, **ONCE), max_num_batched_tokens=8), {"checkpoints"}),
        ("model_executor/layers/mamba/abstract.py", "pages[:, offset : offset + nbytes]",
         "pages[:, -offset - nbytes : -offset or None]", OFFLOADED, {"page-bytes"}),
    ],
)  # fmt: skip
def test_a_change_of_policy_that_changes_no_hit_is_seen(vllm, file, before, after, case, aspects):
    with planted(vllm, "vllm", PYTHON, file, before, after) as changed:
        assert differing_aspects(case, vllm, changed) == aspects


@pytest.mark.soak
def test_the_hits_that_it_reports_on_a_decode_node_and_after_a_preemption_are_its_own(vllm):
    before = "num_local_cached_tokens=num_new_local_computed_tokens,"
    after = "num_local_cached_tokens=num_new_local_computed_tokens - 1,"
    paused = make("full", submit("a", 30), {"step": 1}, {"pause": "a"}, max_num_batched_tokens=8)
    with planted(vllm, "vllm", PYTHON, "v1/core/sched/scheduler.py", before, after) as wrong:
        stay = play(make("full", submit("a", 17)), mode="pd", target=wrong).outcomes["a"].stays["decode"]
        assert (stay.finished.hits, stay.reused) == (Hits(-1), Hits())
        assert signatures(paused, target=wrong) == ["hit.reported.device.too-low"]


@pytest.mark.soak
def test_its_own_error_as_it_starts_is_no_refusal(vllm):
    line = "self.enable_kv_cache_events = enable_kv_cache_events"
    with planted(vllm, "vllm", PYTHON, "v1/core/block_pool.py", line, "raise ValueError") as broken:
        assert signatures(CROWDED, target=broken)[0].startswith("crash.ValueError.block_pool.py")
    with pytest.raises(CannotStart, match="NameError"):
        planted(vllm, "vllm", PYTHON, "v1/core/block_pool.py", "class BlockPool:", "class BlockPool(Absent):")


@shared
def test_a_config_that_cannot_run_is_no_finding(vllm):
    trace = play(make("full", submit("a", 99), num_gpu_blocks_override=2), target=vllm).trace
    assert not trace.failure and "refuses" in trace.undriven[1]


@shared
@pytest.mark.parametrize("is_async", [False, True])
def test_it_verifies_drafts_and_keeps_the_state_at_a_blocks_end(vllm, is_async):
    turn = {"submit": {"id": "b", "prompt": [["A", 13], {"output": "a"}, ["B", 2]], "max_new_tokens": 2}}
    first = submit("a", 13, max_new_tokens=8, accept=[1, 2, 0])
    run = sound_run(
        make("linear_full", first, "drain", turn, num_speculative_tokens=2, async_scheduling=is_async), vllm
    )
    assert run.reused("b", "main") == Hits(16)
    assert {len(each.components["logits"]) for each in events_of(run, Cells) if each.origin == "written"} == {1, 2, 3}


def test_its_own_http_server_gives_the_references_tokens(cli):
    command = f"{sys.executable} -m hybridcheck serve vllm --python {PYTHON} --port {{port}}"
    status, output = cli("verify", "--launch", command, "--json", "r.json")
    assert status == 0 and "held exactly to the reference" in output, output
    assert read_report()["paths"]["cache hit"] > 10 and read_report()["examined"]["tokens"] > 400


@shared
def test_the_bundled_cases_pass(cli):
    status, output = cli("verify", "--target", "vllm", "--python", PYTHON, "--json", "r.json")
    assert status == 0 and read_report()["examined"]["pd_pages"], output


@shared
def test_a_trace_goes_on_past_a_known_defect(cli):
    lines = [{"input_length": length, "output_length": 2, "hash_ids": [0, length]} for length in (639, 600)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["--target", "vllm", "--python", PYTHON, "--known", KNOWN, "--family", "window_full", "--json", "r.json"]
    status, output = cli("trace", "t.jsonl", *options)
    assert (status, read_report()["stats"]["requests"]) == (0, 4) and "EXCUSED state.window-of" in output, output


def test_a_search_finds_only_what_is_known(cli, depth):
    options = ["--target", "vllm", "--python", PYTHON, "--known", KNOWN, "--json", "r.json"]
    status, output = cli("fuzz", *options, "--family", "linear_full", "--seed", 1, "--schedules", depth(15, 300))
    assert status == 0 and read_report()["examined"]["cached_pages"], output


def test_each_kernel_that_runs_at_once_leaves_the_interpreters_bytes(cli, monkeypatch):
    for name, value in {"PYTHONPATH": ROOT / "tests", "ENGINE": "vllm", "KERNEL_LOG": "kernels.log"}.items():
        monkeypatch.setenv(name, str(value))
    cases = [ROOT / "cases/linear_full/drafts.yaml", ROOT / "cases/full/slow_copies.yaml"]
    status, output = cli("verify", *cases, "--target", "grid_beside_interpreter:make", "--python", PYTHON)
    assert status == 0 and len({*Path("kernels.log").read_text().split()}) > 15, output


def test_the_simulated_nixl_answers_as_the_real_one_does():
    script = Path(__file__).with_name("nixl_calls.py")
    commands = [PYTHON, script], [sys.executable, script, "fake"]
    real, fake = (subprocess.check_output(each, text=True, timeout=300).splitlines() for each in commands)
    assert fake == real and "read: (('DONE', 64), [b'read']" in real[5]


def test_it_takes_the_flags_and_the_checkpoint_of_the_real_model(tmp_path):
    assert parsed_gpu_flags("vllm", PYTHON, tmp_path) == "Qwen3_5ForCausalLM OffloadingConnector"


TWO_RANKS = make("linear_full", submit("a", 20), "drain", {"evict": "device"}, submit("b", 24), host_pages=16, tp=2)


@shared
@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_two_ranks_restore_from_the_host(vllm, mode):
    assert not signatures(TWO_RANKS, mode=mode, target=vllm)
    assert any(each.hits.host for each in events_of(play(TWO_RANKS, mode=mode, target=vllm), Finished))


@shared
def test_ranks_that_share_their_place_on_the_host_are_found(vllm):
    with planted(vllm, "vllm", PYTHON, "v1/kv_offload/cpu/spec.py", "config.replicated_layout and ", "") as mutant:
        assert signatures(TWO_RANKS, target=mutant)[0].startswith("state.resumed.")


@shared
@pytest.mark.parametrize("then", [[], [{"step": 3}, {"abort": "a"}]])
def test_a_push_that_fails_on_one_rank_is_the_known_hang(vllm, then):
    case = make("full", submit("a", 1, fail={"pd": 0}), *then, nixl_mode="push", tp=2)
    assert signatures(case, mode="pd", target=vllm) == ["crash.write-never-comes"]
