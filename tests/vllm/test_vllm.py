"""vLLM's real engine, GPU runner, host tier and HTTP server, on a CPU."""

import sys
from contextlib import closing
from pathlib import Path

import pytest
from vllm_cases import MARKS, PYTHON, make, shared, sound_run

from engines import parsed_gpu_flags, planted
from hybridcheck.changes.mutations import Mutation
from hybridcheck.core.errors import CannotStart
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck_reference.events import Cells, Emitted, Finished, Hits, InUse, Moved, Paused, Ran
from support import ROOT, check, events_of, play, read_report, signatures, submit

pytestmark = MARKS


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
def test_a_secondary_tier_restores_what_the_host_has_dropped(vllm):
    steps = submit("a", 33), "drain", {"evict": "device"}, {"evict": "host"}, submit("b", 33)
    runs = (sound_run(make("linear_full", *steps, host_pages=20, secondary_tier=each), vllm) for each in (None, "fs"))
    assert [run.reused("b", "main") for run in runs] == [Hits(), Hits(0, 32)]


@shared
def test_it_tells_how_many_blocks_are_in_use_and_preempts_in_a_pool_of_one_fewer(vllm):
    steps = submit("a", 7), submit("b", 7, "B")
    peak = max(each.amount for each in events_of(sound_run(make("full", *steps), vllm), InUse))
    runs = (sound_run(make("full", *steps, num_gpu_blocks_override=size), vllm) for size in (peak, peak - 1))
    assert (peak, [len(events_of(run, Paused)) for run in runs]) == (5, [0, 1])


@shared
def test_a_request_that_ends_while_it_is_preempted_is_not_held_to_have_cached_its_output(vllm):
    first = submit("a", 2, max_new_tokens=5), submit("b", 15, max_new_tokens=2), {"step": 2}, {"pause": "a"}
    next_turn = submit("c", 0, prompt=[["A", 15], {"output": "b"}])
    run = sound_run(make("full", *first, next_turn, block_size=2, async_scheduling=True), vllm)
    assert [each.hits.device for each in events_of(run, Finished) if each.request == "c"] == [14]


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


@pytest.mark.soak
def test_its_own_error_as_it_starts_is_no_refusal(vllm):
    line = "self.enable_kv_cache_events = enable_kv_cache_events"
    with planted(vllm, "vllm", PYTHON, "v1/core/block_pool.py", line, "raise ValueError") as broken:
        assert signatures(make("full", submit("a", 17)), target=broken)[0].startswith("crash.ValueError.block_pool.py")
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


def test_each_kernel_that_runs_at_once_leaves_the_interpreters_bytes(cli, monkeypatch):
    for name, value in {"PYTHONPATH": ROOT / "tests", "ENGINE": "vllm", "KERNEL_LOG": "kernels.log"}.items():
        monkeypatch.setenv(name, str(value))
    cases = [ROOT / "cases/linear_full/drafts.yaml", ROOT / "cases/full/slow_copies.yaml"]
    status, output = cli("verify", *cases, "--target", "grid_beside_interpreter:make", "--python", PYTHON)
    assert status == 0 and len({*Path("kernels.log").read_text().split()}) > 15, output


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
