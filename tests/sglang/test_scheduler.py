"""SGLang's real scheduler, on a CPU."""

import os
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from engines import behaviour, differing_aspects, parsed_gpu_flags, planted, unexcused
from hybridcheck.commands.mooncake import Line
from hybridcheck.commands.replay import replay_trace
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.records import record_file
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck_reference.events import Announced, Audit, DraftKV, Finished, Hits, Moved, Paused, Ran
from support import COLD_TIERS, ROOT, check, events_of, play, read_report, signatures, submit

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]
shared = pytest.mark.xdist_group("scheduler")

KNOWN = ROOT / "examples/sglang_scheduler_known.yaml"
CORE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"
FINDINGS = {
    record.name: record.signatures[0].signature
    for record in record_file("sglang_scheduler").findings
    if not record.fixed_in and record.name != "late_window"  # which only the Python core shows
}
TIERS = {
    "page_size": 8,
    "device_tokens": 256,
    "host_pages": 64,
    "hicache_storage_backend": "file",
    "prefetch_threshold": 8,
}
NO_DECODE_CACHE = {"disaggregation_decode_enable_radix_cache": False}  # where restored states meet a known defect
MAMBA = {"page_size": 8, "mamba_chunk_size": 4, "mamba_track_interval": 8}


def make(family, *steps, **config):
    return msgspec.convert({"format": 1, "family": family, "policy": "sglang", "config": config, "steps": steps}, Case)


def finding(name):
    [file] = load_cases([ROOT / f"findings/sglang_scheduler/{name}.yaml"])
    return file.case


@pytest.fixture(scope="module")
def sglang():
    with closing(open_target("sglang", PYTHON)) as target:
        yield target


@pytest.fixture(scope="module")
def python_core():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(CORE, "python")
        target = open_target("sglang", PYTHON)
    with closing(target):
        yield target


@pytest.fixture
def changed(python_core, monkeypatch):
    monkeypatch.setenv(CORE, "python")
    return lambda file, *change: planted(python_core, "sglang", PYTHON, f"srt/{file}", *change)


@shared
@pytest.mark.parametrize("name", FINDINGS)
def test_each_finding_shows_with_a_signature_that_can_be_accepted(sglang, name):
    case = finding(name)
    assert signatures(case, mode=case.modes[0], target=sglang) == [FINDINGS[name]]
    assert unexcused(case, sglang, KNOWN) == []


@shared
@pytest.mark.parametrize(
    ("name", "control"),
    [
        ("mixed_chunk", {"enable_mixed_chunk": False}),
        ("retraction", {"overlap_schedule": False}),
        ("first_boundary", {"overlap_schedule": False}),
        ("two_boundaries", {"mamba_track_interval": 8}),
        ("unsent_window", {"disaggregation_decode_enable_radix_cache": False}),
        ("window_cap", {"page_size": 2}),
        ("late_restore", {"disaggregation_decode_enable_radix_cache": False}),
    ],
)
def test_a_finding_goes_with_its_trigger(sglang, name, control):
    case = finding(name)
    assert (
        signatures(msgspec.structs.replace(case, config=case.config | control), mode=case.modes[0], target=sglang) == []
    )


@shared
def test_the_python_core_shows_a_window_that_write_back_loses(python_core):
    case = finding("late_window")
    assert signatures(case, target=python_core) == ["hit.not-written-back.swa.kv-on-host"]
    assert unexcused(case, python_core, KNOWN) == []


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
def test_a_request_is_held_to_the_states_that_its_pool_is_sized_for(python_core, changed):
    steps = submit("a", 41), "drain", submit("b", 61)
    case = make("linear_full", *steps, **MAMBA, chunked_prefill_size=16, overlap_schedule=True)
    assert signatures(case, target=python_core) == []
    with changed("mem_cache/kv_cache_configurator.py", "return base + additional_ratio", "return base") as mutant:
        assert signatures(case, target=mutant) == ["accounting.over-limit.states"]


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
def test_damaged_rows_that_the_tree_gives_a_running_request_are_no_second_defect(sglang):
    parts = [["s0", 16], ["r1", 1], ["s2", 13], ["r2", 4], ["s3", 7]]
    first, *later = (
        {"submit": {"id": f"r{number}", "prompt": parts[:length], "max_new_tokens": 1}}
        for number, length in enumerate([5, 1, 4, 5, 4])
    )
    steps = first, "drain", {"damage_storage": 7957}, {"evict": "device"}, {"evict": "host"}, *later
    config = MAMBA | TIERS | {"prefetch_threshold": 25, "chunked_prefill_size": 32, "mamba_track_interval": 32}
    [finding] = check(make("linear_full", *steps, **config, overlap_schedule=True), target=sglang).findings
    assert (finding.signature, set(dict(finding.harm))) == ("state.damaged-file", {"request r3", "request r4"})


@shared
def test_a_hit_is_not_required_where_the_host_and_storage_each_hold_too_little_of_it(sglang):
    steps = submit("a", 18), "drain", *COLD_TIERS, submit("b", 6), "drain", {"evict": "device"}, submit("c", 18)
    case = make("full", *steps, **TIERS | {"page_size": 4, "prefetch_threshold": 13})
    assert signatures(case, target=sglang) == []
    assert events_of(play(case, target=sglang), Finished)[-1].hits == Hits()


@shared
def test_a_decode_node_with_a_window_may_replace_the_state_that_it_has_just_hit(sglang):
    turn = {"prompt": [["A", 36], {"output": "a"}, ["B", 1]], "max_new_tokens": 7}
    steps = submit("a", 36, max_new_tokens=6), "drain", {"submit": {"id": "b", **turn}}, "drain"
    config = {"page_size": 2, "sliding_window": 2, "mamba_track_interval": 8, "mamba_chunk_size": 8}
    case = make("linear_window_full", *steps, {"submit": {"id": "c", **turn}}, **config, device_tokens=1024)
    assert signatures(case, mode="pd", target=sglang) == []
    ended = [each for each in events_of(play(case, mode="pd", target=sglang), Finished) if each.worker == "decode"]
    assert [each.hits.device for each in ended] == [0, 40, 0]


@shared
def test_a_defect_in_one_conversation_hides_none_in_another(sglang):
    first, second = finding("unsent_window"), make("window_full", submit("c", 180, "C"), "drain", submit("d", 135, "C"))
    both = msgspec.structs.replace(first, steps=(*first.steps, "drain", *second.steps))
    assert check(both, mode="pd", target=sglang).tainted == {"b", "d"}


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
@pytest.mark.parametrize(("family", "length"), [("full", 41), ("deepseek_v4", 300)])
def test_the_host_is_counted_once_all_is_evicted(sglang, family, length):
    sizes = {"page_size": 256, "device_tokens": 2048} if family == "deepseek_v4" else {}
    run = play(make(family, submit("a", length), "drain", *COLD_TIERS, **TIERS | sizes), target=sglang)
    tallies = [tally for audit in events_of(run, Audit) for tally in audit.tallies if "host" in tally.name]
    assert tallies and all(tally.recorded == tally.counted > 0 for tally in tallies)


ANNOUNCING = make(
    "full", submit("a", 17), submit("b", 17, lora="x"), "drain", {"evict": "device"}, submit("c", 9, "C"),
    page_size=8, enable_kv_cache_events=True,
)  # fmt: skip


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


@shared
def test_its_kv_events_announce_what_the_tree_holds(sglang):
    batches = events_of(play(ANNOUNCING, target=sglang), Announced)
    assert [sum(len(getattr(each, verb)) for each in batches) for verb in ("stored", "removed")] == [5, 4]
    assert signatures(ANNOUNCING, target=sglang) == []


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "before", "after", "case", "count"),
    [
        ("pool_host/base.py", " += len(indices_cpu)", " += 0",
         make("full", submit("a", 41), "drain", *COLD_TIERS, **TIERS), "free-host-slots"),
        ("events.py", " if block_hashes:", " if False:", ANNOUNCING, "blocks-that-its-KV-events-announce"),
    ],
)  # fmt: skip
def test_a_mutant_that_changes_no_hit_is_found_by_a_count(changed, file, before, after, case, count):
    with changed(f"mem_cache/{file}", before, after) as mutant:
        assert signatures(case, target=mutant) == [f"accounting.count.{count}"]


ONCE = {"max_new_tokens": 1}
CROWDED = make(
    "full", *(step for name in "abcde" for step in (submit(name, 17, name, **ONCE), "drain")),
    page_size=8, device_tokens=72,
)  # fmt: skip
EXTENDED = make(
    "linear_full", *(step for size in (20, 36, 52) for step in (submit(f"r{size}", size, **ONCE), "drain")),
    **MAMBA, device_tokens=256,
)  # fmt: skip
OFFLOADED = make("linear_full", submit("a", 20, **ONCE), **MAMBA, device_tokens=256, host_pages=64)


@shared
def test_what_it_caches_and_evicts_is_recorded_with_the_python_core(python_core, sglang):
    crowded, offloaded = (behaviour(case, python_core).values for case in (CROWDED, OFFLOADED))
    assert crowded["insertions"]["the device tier"][:3] == ["a [0, 8)", "a [8, 16)", "b [0, 8)"]
    assert crowded["evictions"] == {"the device tier": ["a [0, 8)", "a [8, 16)", "b [0, 8)", "b [8, 16)"]}
    assert offloaded["checkpoints"] == {f"the {tier} tier": ["a state at 16"] for tier in ("device", "host")}
    assert any(offloaded["page bytes"]["the host state page of a that ends at 16"][0])
    assert not differing_aspects(OFFLOADED, python_core, python_core)
    assert (python_core.capabilities.lists_cache, sglang.capabilities.lists_cache) == (True, False)


@shared
def test_eagles_keys_of_token_pairs_are_recorded_too(python_core):
    case = make("full", submit("a", 18, **ONCE), page_size=8, mtp_step=2, speculative_algorithm="EAGLE")
    assert behaviour(case, python_core).values["insertions"] == {"the device tier": ["a [0, 8)", "a [8, 16)"]}


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "before", "after", "case", "aspects"),
    [
        ("mem_cache/unified_cache/components/full.py", "  self.tree_core.eviction_strategy.get_priority",
         "  lambda node: -node.last_access_time", CROWDED, {"evictions"}),
        ("arg_groups/overrides.py", "return 1 if cfg.hybrid_cache", "return 3 if cfg.hybrid_cache", EXTENDED,
         {"evictions"}),
        ("mem_cache/pool_host/mamba.py", "yield self.temporal_buffer[index]",
         "yield from self.temporal_buffer[index].unbind()[::-1]", OFFLOADED, {"page-bytes"}),
    ],
    ids=["the order of eviction", "which checkpoints are kept", "the layout of a host page"],
)  # fmt: skip
def test_a_change_of_policy_that_changes_no_hit_is_seen(python_core, changed, file, before, after, case, aspects):
    with changed(file, before, after) as other:
        assert differing_aspects(case, python_core, other) == aspects


@pytest.mark.soak
def test_the_hit_that_a_decode_node_reports_is_its_own(changed):
    case = make("full", submit("a", 17), page_size=8)
    with changed("disaggregation/decode.py", "cached_tokens[0].item()", "cached_tokens[0].item() + 1") as wrong:
        assert signatures(case, mode="pd", target=wrong) == ["hit.reported.device.too-high"]


@pytest.mark.soak
def test_an_error_that_its_defaults_meet_too_is_no_refusal(changed):
    with changed("arg_groups/mamba_hook.py", "interval % view.page_size == 0", "interval % view.page_size") as broken:
        assert signatures(EXTENDED, target=broken)[0].startswith("crash.AssertionError.mamba_hook.py")


@pytest.mark.soak
def test_another_checkpoint_from_a_later_position_is_not_known(changed):
    turn = {"submit": {"id": "b", "prompt": [["A", 12], {"output": "a"}], "max_new_tokens": 1}}
    case = make("linear_full", submit("a", 12, "A", 14), "drain", turn, **MAMBA)
    file, line = "managers/scheduler_components/batch_result_processor.py", "track_seqlen = req.kv.kv_committed_len"
    with changed(file, line, f"{line} - 8") as wrong:
        assert unexcused(case, wrong, KNOWN)[:1] == ["state.resumed.conv.hit.ahead"]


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
def test_v4s_decode_radix_cache_runs_only_when_the_refusal_is_lifted(sglang):
    steps = [submit("a", 1023), "drain", submit("b", 800)]
    refused, lifted = (
        play(make("deepseek_v4", *steps, lift_decode_radix_refusal=is_lifted), mode="pd", target=sglang)
        for is_lifted in (False, True)
    )
    assert (refused.reused("b", "decode").device, lifted.reused("b", "decode").device) == (0, 512)
    case = make("deepseek_v4", *steps, lift_decode_radix_refusal=True)
    assert signatures(case, mode="pd", target=sglang) == ["state.resumed.window.after-handoff"]


@shared
def test_a_defect_excuses_no_request_that_had_ended_or_cannot_share_its_state(sglang):
    others = [submit("early", 9, expect={"device": 64}), "drain"], [submit("apart", 9, namespace="n")]
    case = finding("unsent_window")
    steps = make("window_full", *others[0]).steps + case.steps + make("window_full", *others[1]).steps
    result = check(msgspec.structs.replace(case, steps=steps), mode="pd", target=sglang)
    assert result.tainted == {"b"} and "hit.expect.device" in {each.signature for each in result.findings}


@shared
@pytest.mark.parametrize(("tier", "expected"), [("device", ["hit.unkept-promise"]), ("storage", [])])
def test_a_failed_restore_is_excused_only_by_the_loss_of_what_was_promised(sglang, tier, expected):
    late = submit("b", 45, delay={"prefetch": [6]}) if tier == "storage" else submit("b", 20)
    cold = COLD_TIERS if tier == "storage" else COLD_TIERS[:1]
    steps = [submit("a", 41 if tier == "storage" else 9, "A", 1), "drain", *cold, late, {"step": 2}, {"evict": tier}]
    result = check(make("full", *steps, **TIERS), mode="pd", target=sglang)
    assert [each.signature for each in result.findings] == expected and not result.answers[1].tokens
    assert ("failed_restores" in result.not_checked) == (not expected)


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
def test_a_session_excuses_only_its_own_expectations(sglang):
    case = make("full", submit("a", 9, expect={"device": 4}), submit("b", 9, "B", session="s", expect={"device": 4}))
    assert [each.message for each in check(case, target=sglang).findings] == [
        "request a reused 0 tokens from device, and the case expects 4"
    ]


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


@shared
def test_ranks_that_share_a_file_are_found(changed):
    with changed("mem_cache/hicache_storage.py", "_{storage_config.tp_rank}_{storage_config.tp_size}", "") as mutant:
        assert signatures(TWO_RANKS, target=mutant)[0].startswith("state.resumed.")


@shared
def test_both_ranks_retract_the_same_after_a_request_has_ended(sglang):
    steps = [submit("a", 1, **ONCE), submit("b", 1), {"until": {"id": "b", "tokens": 2}}, {"pause": "b"}]
    case = make("linear_full", *steps, {"step": 1}, submit("c", 64, "C"), submit("d", 64, "C"), **MAMBA, tp=2)
    assert not signatures(case, target=sglang)
