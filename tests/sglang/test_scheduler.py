"""SGLang's real scheduler, on a CPU."""

import sys
from contextlib import closing
from pathlib import Path

import pytest
from scheduler_cases import KNOWN, MAMBA, MARKS, NO_DECODE_CACHE, ONCE, PYTHON, TIERS, make, shared

from engines import parsed_gpu_flags
from hybridcheck.commands.mooncake import Line
from hybridcheck.commands.replay import replay_trace
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck_reference.events import DraftKV, Finished, Hits, Moved, Paused, Ran
from support import COLD_TIERS, check, events_of, play, read_report, signatures, submit

pytestmark = MARKS


RESTORED = [submit("a", 41, max_new_tokens=12), "drain", {"evict": "device"}, submit("b", 41)]


@shared
@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("linear_window_full", MAMBA | {"sliding_window": 6}),
        ("linear_window_full", MAMBA | {"sliding_window": 6, "enable_unified_memory": True}),
        ("linear_full", MAMBA | NO_DECODE_CACHE | {"enable_unified_memory": True, "mamba_track_interval": 64}),
        ("window_full", {"sliding_window": 6, "enable_unified_memory": True}),
    ],
)
def test_windows_with_states_and_unified_pools_are_restored_from_the_host(sglang, family, config, mode):
    result = check(make(family, *RESTORED, **TIERS | config | {"device_tokens": 512}), mode=mode, target=sglang)
    assert (result.findings, result.missing_evidence, result.answers[1].hits) == ([], set(), Hits(0, 40))


@shared
@pytest.mark.parametrize(
    ("family", "layout", "backend"),
    [
        ("full", "layer_first", "kernel"),
        ("mla", "layer_first", "kernel"),
        ("window_full", "layer_first", "direct"),
        ("window_full", "page_head", "kernel"),
    ],
)
def test_each_host_layout_restores_from_storage(sglang, family, layout, backend):
    steps = submit("a", 41), "drain", *COLD_TIERS, submit("b", 41)
    result = check(make(family, *steps, **TIERS, hicache_mem_layout=layout, hicache_io_backend=backend), target=sglang)
    assert (result.findings, result.missing_evidence, result.answers[1].hits) == ([], set(), Hits(0, 0, 40))


@shared
@pytest.mark.parametrize("algorithm", ["EAGLE", "DFLASH"])
def test_a_draft_models_drafts_are_verified_and_its_kv_is_restored_and_handed_over(sglang, algorithm):
    first = submit("a", 42, max_new_tokens=8, accept=[2, 0, 1])
    case = make("full", first, *RESTORED[1:3], submit("b", 42), **TIERS, mtp_step=2, speculative_algorithm=algorithm)
    assert signatures(case, target=sglang) == signatures(case, mode="pd", target=sglang) == []
    steps = [each for ran in events_of(play(case, target=sglang), Ran) for each in ran.chunks if each.request == "a"]
    assert [each.end - each.start for each in steps[1:4]] == [3, 1, 2]
    assert {"hit", "handoff"} <= {each.route for each in events_of(play(case, mode="pd", target=sglang), DraftKV)}


@shared
@pytest.mark.parametrize("family", ["full", "mla"])
@pytest.mark.parametrize("backends", [{}, {"hicache_io_backend": "direct", "disaggregation_transfer_backend": "nixl"}])
def test_decode_restores_what_it_promises_from_each_tier_and_is_sent_the_rest(sglang, family, backends):
    steps = [submit("a", 41), "drain", submit("b", 45), "drain", {"evict": "device"}, submit("c", 45), "drain"]
    case = make(family, *steps, *COLD_TIERS, submit("d", 45), **TIERS, **backends)
    run = play(case, mode="pd", target=sglang)
    assert [run.reused(name, "decode") for name in "bcd"] == [Hits(40), Hits(0, 40), Hits(0, 0, 40)]
    sent = [each for each in events_of(run, Moved) if each.link == "pd"]
    assert [(each.start, each.end) for each in sent if each.request != "a"] == [(40, 45)] * 3
    assert signatures(case, mode="pd", target=sglang) == []


@shared
def test_engine_options_reach_the_engine_and_one_that_it_lacks_is_refused(sglang):
    steps = submit("a", 41), "drain", submit("b", 41)
    for options, has_hit in (({}, True), ({"disable_radix_cache": True}, False)):
        result = check(make("full", *steps, engine_options=options), target=sglang)
        assert (result.findings, result.answers[1].hits.device > 0) == ([], has_hit)
    result = check(make("full", *steps, engine_options={"no_such": 1}), target=sglang)
    assert (result.findings, result.missing_evidence, "no_such" in result.not_checked["options"]) == (
        [],
        {"options"},
        True,
    )


@pytest.mark.soak
def test_a_machine_that_cannot_build_its_hashing_has_no_finding(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    with closing(open_target("sglang", PYTHON)) as target:
        stored, plain = (check(make("full", submit("a", 17), **config), target=target) for config in (TIERS, {}))
    assert (stored.findings, stored.missing_evidence, plain.findings, plain.missing_evidence) == (
        [],
        {"page hashes"},
        [],
        set(),
    )


@shared
def test_a_pd_case_with_storage_replays_exactly(sglang):
    slow = {"delay": {"pd": [2, 0], "prefetch": [3], "backup": [1], "offload": [2]}}
    steps = [
        submit("a", 41, **slow),
        submit("b", 60, "B"),
        "drain",
        *COLD_TIERS,
        submit("c", 45, **slow),
        submit("d", 70, "B"),
    ]
    case = make("full", *steps, **TIERS, overlap_schedule=True, chunked_prefill_size=16, node_order="DDP")
    runs = [play(case, mode="pd", target=sglang) for _ in range(20)]
    assert runs[0].reused("c", "decode").storage == 40
    assert (
        len({repr([(step, event, getattr(event, "components", 0)) for step, event in run.events]) for run in runs}) == 1
    )


@shared
@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("others", [[], [submit("b", 9, "B", 12)]], ids=["alone", "in a batch"])
def test_a_pause_retracts_that_request(sglang, mode, others):
    case = make(
        "full", submit("a", 20, "A", 12), *others, {"until": {"id": "a", "tokens": 24}}, {"pause": "a"}, page_size=4
    )
    assert [each.request for each in events_of(play(case, mode=mode, target=sglang), Paused)] == ["a"]
    assert signatures(case, mode=mode, target=sglang) == []


@shared
@pytest.mark.parametrize(
    ("strategy", "page", "hit"), [("no_buffer", 1, 43), ("extra_buffer", 8, 40), ("extra_buffer_lazy", 8, 40)]
)
def test_each_strategy_resumes_the_next_turn(sglang, strategy, page, hit):
    turn = {"id": "b", "prompt": [["A", 30], {"output": "a"}, ["B", 5]], "max_new_tokens": 2, "expect": {"device": hit}}
    config = MAMBA | {"page_size": page, "mamba_radix_cache_strategy": strategy, "overlap_schedule": page > 1}
    assert (
        signatures(make("linear_full", submit("a", 30, "A", 14), "drain", {"submit": turn}, **config), target=sglang)
        == []
    )


@shared
@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
@pytest.mark.parametrize("length", [24, 30], ids=["only its first token is sent", "pages are sent"])
def test_a_lost_write_fails_its_request_and_not_the_next(sglang, length, backend):
    steps = [submit("a", 24), "drain", submit("b", length, fail={"pd": 0}), "drain", submit("c", 30)]
    result = check(make("full", *steps, page_size=8, disaggregation_transfer_backend=backend), mode="pd", target=sglang)
    assert not result.findings and [len(each.tokens) for each in result.answers] == [4, 0, 4]


@shared
def test_a_flush_waits_for_a_slow_prefetch_that_nobody_wants_any_more(sglang):
    sizes = {"page_size": 2, "max_mamba_cache_size": 5, "chunked_prefill_size": 13, "device_tokens": 53}
    config = TIERS | MAMBA | sizes | {"hicache_storage_prefetch_policy": "best_effort", "prefetch_threshold": 3}
    case = make(
        "linear_full", submit("a", 45, max_new_tokens=1), "drain", *COLD_TIERS, submit("b", 26, max_new_tokens=1),
        submit("c", 45, max_new_tokens=1, delay={"prefetch": [6]}), {"until": {"id": "c", "tokens": 1}},
        {"flush": "device"}, **config | {"mamba_track_interval": 4, "host_pages": 8},
    )  # fmt: skip
    assert signatures(case, target=sglang) == []


@shared
@pytest.mark.parametrize("strategy", ["no_buffer", "extra_buffer_lazy"])
def test_options_that_sglang_refuses_are_inconclusive(sglang, strategy):
    result = check(make("linear_full", submit("a", 9), page_size=8, mamba_radix_cache_strategy=strategy), target=sglang)
    assert (
        not result.findings
        and result.missing_evidence == {"options"}
        and "SGLang refuses" in result.not_checked["options"]
    )


@shared
def test_a_trace_is_replayed_in_both_modes(sglang):
    lines = {str(each): Line(input_length=700, output_length=2, hash_ids=[0, each]) for each in (1, 2)}
    report = Report(sglang.capabilities)
    replay_trace(SingleTarget(sglang), Path("t.jsonl"), lines, "full", Selection(), report)
    assert (report.verdict, report.num_requests, report.error) == ("pass", 4, None)


def test_the_bundled_cases_and_a_search_raise_no_false_alarm(cli, depth):
    options = ["--target", "sglang", "--python", PYTHON, "--known", KNOWN, "--json", "r.json"]
    assert cli("verify", *options)[0] == 0
    status, output = cli("fuzz", *options, "--seed", 2, "--schedules", depth(6, 200))
    assert status in depth((0, 3), (0,)) and not read_report()["findings"], output
    assert all(read_report()["examined"][what] for what in ("cells", "slots", "hits_owed", "pd_pages"))


@pytest.mark.parametrize(
    "options",
    [
        "--set page_size=16 --set host_pages=1024 --set hicache_storage_backend=file --set device_tokens=4096",
        "--family full --mode pd --set page_size=16 --set disaggregation_decode_enable_radix_cache=true",
    ],
    ids=["three tiers", "pd behind the router"],
)
def test_its_own_http_server_gives_the_references_tokens(cli, options):
    command = f"{sys.executable} -m hybridcheck serve sglang --python {PYTHON} --port {{port}} {options}"
    status, output = cli("verify", "--launch", command, "--json", "r.json")
    assert status == 0 and "held exactly to the reference" in output, output
    assert read_report()["paths"]["cache hit"] > 10 and read_report()["examined"]["tokens"] > 400


def test_it_takes_the_flags_and_the_checkpoint_of_the_real_model(tmp_path):
    assert parsed_gpu_flags("sglang", PYTHON, tmp_path) == "Qwen3_5ForCausalLM True"


TWO_RANKS = make(
    "linear_full", submit("a", 41), "drain", *COLD_TIERS, submit("b", 45), **MAMBA | TIERS | NO_DECODE_CACHE, tp=2
)


@shared
@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_two_ranks_restore_from_disk(sglang, mode):
    assert not signatures(TWO_RANKS, mode=mode, target=sglang)
    assert any(each.hits.storage for each in events_of(play(TWO_RANKS, mode=mode, target=sglang), Finished))


def test_two_ranks_in_pd_can_be_the_first_run_of_a_process():
    with closing(open_target("sglang", PYTHON)) as target:
        result = check(make("full", submit("a", 9), tp=2), mode="pd", target=target)
    assert result.examined["tokens"] and not (result.findings or result.missing_evidence)


@shared
def test_ranks_that_share_a_file_are_found(changed):
    with changed("mem_cache/hicache_storage.py", "_{storage_config.tp_rank}_{storage_config.tp_size}", "") as mutant:
        assert signatures(TWO_RANKS, target=mutant)[0].startswith("state.resumed.")


@shared
def test_both_ranks_retract_the_same_after_a_request_has_ended(sglang):
    steps = [submit("a", 1, **ONCE), submit("b", 1), {"until": {"id": "b", "tokens": 2}}, {"pause": "b"}]
    case = make("linear_full", *steps, {"step": 1}, submit("c", 64, "C"), submit("d", 64, "C"), **MAMBA, tp=2)
    assert not signatures(case, target=sglang)
