"""The engine's DeepSeek-V4 cache: hits, page sizes, HiCache's policies and the handoff."""

import json
from dataclasses import replace

import pytest
import torch

from hybridcheck.schedule.files import load_cases
from hybridcheck.targets.bundled import Bundled
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.paged_rows import PagedRows
from hybridcheck_engine.pd.workers import PrefillWorker
from hybridcheck_kernels import load_ops
from hybridcheck_reference.config import DeepseekV4Config
from hybridcheck_reference.events import Hits, Moved, Paused, Reserved
from hybridcheck_reference.weights.deepseek_v4 import v4_layout, v4_shape
from support import (
    COLD_TIERS,
    DEVICE,
    HICACHE,
    KERNELS,
    REAL_V4,
    ROOT,
    check,
    events_of,
    make_v4_case,
    play,
    submit,
    wrap,
)

OBSERVED = load_cases([ROOT / "tests/observed/sglang_cases.jsonl"])
ROWS = json.loads((ROOT / "tests/observed/sglang_hits.json").read_text())["rows"]
WARM = [submit("a", 43), "drain"]


def hits(case, mode="normal"):
    result = check(case, mode=mode)
    assert not result.findings
    return {answer.id: answer.hits for answer in result.answers}


@pytest.mark.parametrize("file", OBSERVED, ids=lambda file: file.name)
def test_the_engine_and_the_rules_give_the_hits_that_sglang_gave(file):
    assert all(request.expect for request in file.case.submits().values())
    assert not check(file.case).findings


@pytest.mark.parametrize("row", [row for row in ROWS if row["config"]["kind"] == "dsv4"], ids=lambda row: row["name"])
def test_the_engine_gives_the_observed_resume_points(row):
    def request(name, runs):
        prompt = [[f"from {first}", count] for first, count in runs]
        return [{"submit": {"id": name, "prompt": prompt, "max_new_tokens": 1}}, "drain"]

    steps = [step for index, earlier in enumerate(row["history"]) for step in request(f"h{index}", earlier["tokens"])]
    config = REAL_V4 | {"chunked_prefill_size": row["history"][0]["chunk"], "device_tokens": 8192}
    assert hits(make_v4_case(*steps, *request("query", row["query"]), **config))["query"] == Hits(row["hit"])


@pytest.mark.parametrize(
    ("component", "rows", "page_bytes"),
    [
        ("window", 256, 149760),
        ("c4", 64, 37440),
        ("key", 64, 8448),
        ("c128", 2, 1728),
        ("c4_ring", 8, 65536),
        ("key_ring", 8, 16384),
        ("c128_ring", 128, 524288),
    ],
)
def test_at_the_real_dimensions_a_page_is_as_large_as_sglangs(component, rows, page_bytes):
    real = replace(
        v4_shape(DeepseekV4Config()), head_dim=512, rotary_dim=64, fp8_block=64, index_dim=128, state_bytes=4
    )
    pool = PagedRows(v4_layout(real)[component], rows, 1, Hardware(torch.device("cpu"), load_ops("torch")))
    assert pool.words[0, 0].nbytes == page_bytes


@pytest.mark.parametrize(
    ("policy", "history", "from_host"),
    [
        ("write_through", WARM, 40),
        ("write_through_selective", WARM, 0),
        ("write_through_selective", [*WARM, submit("again", 43), "drain"], 40),
        ("write_back", WARM, 40),
        ("write_back", [*WARM, {"evict": "host"}], 40),  # it had nothing there to lose
        ("write_through", [*WARM, {"evict": "host"}], 0),
    ],
)
def test_write_policies(policy, history, from_host):
    case = make_v4_case(*history, {"evict": "device"}, submit("b", 43), host_pages=16, hicache_write_policy=policy)
    assert hits(case)["b"] == Hits(host=from_host)


@pytest.mark.parametrize(
    ("policy", "delay", "from_storage"),
    [("best_effort", 0, 40), ("best_effort", 1, 0), ("timeout", 4, 40), ("timeout", 5, 0), ("wait_complete", 500, 40)],
)
def test_prefetch_policies(policy, delay, from_storage):
    steps = [*WARM, *COLD_TIERS, submit("b", 43, delay={"prefetch": [delay]})]
    assert hits(make_v4_case(*steps, **HICACHE, hicache_storage_prefetch_policy=policy))["b"] == Hits(
        storage=from_storage
    )


def test_a_span_under_the_threshold_is_not_fetched():
    steps = [*WARM, *COLD_TIERS, submit("b", 43)]
    assert hits(make_v4_case(*steps, **HICACHE | {"prefetch_threshold": 41}))["b"] == Hits()


@pytest.mark.parametrize("tiers", [[], COLD_TIERS[:1], COLD_TIERS], ids=["L1", "L2", "L3"])
@pytest.mark.parametrize("model", ["witness", "real"])
def test_the_bytes_sent_to_the_decode_worker_fall_by_exactly_the_reused_pages(monkeypatch, model, tiers):
    sent, page_bytes = {"a": 0, "b": 0}, set()

    def read_page(original, worker, page):
        words = original(worker, page)
        sent[page.request] += words.nbytes
        page_bytes.add(sum(pool.words[:, 0].nbytes for pool in worker.cache.kinds[0].pools.values()))
        return words

    wrap(monkeypatch, PrefillWorker, "read_page", read_page)
    run = play(make_v4_case(*WARM, *tiers, submit("b", 43), **HICACHE), model, "pd")
    assert [event.promised for event in events_of(run, Reserved)] == [0, 32]
    assert sent["a"] - sent["b"] == 32 // 8 * page_bytes.pop()
    assert run.outcomes["a"].tokens == run.outcomes["b"].tokens == run.oracle.output("b")


@pytest.mark.parametrize(("length", "has_ring"), [(40, False), (41, True)])
def test_the_c128_ring_is_sent_only_if_its_group_is_unfinished(length, has_ring):
    kinds = {event.page_kind for event in events_of(play(make_v4_case(submit("a", length)), mode="pd"), Moved)}
    assert kinds == {"kv", "swa"} | ({"c128_ring"} if has_ring else set())


def test_only_what_can_be_restored_is_promised():
    def promised(*steps):
        run = play(make_v4_case(*WARM, *COLD_TIERS, *steps, submit("b", 43), **HICACHE), mode="pd")
        return events_of(run, Reserved)[-1].promised

    assert promised() == promised({"lose_storage": "window"}) == 32
    assert promised({"lose_storage": "c128"}) == 0


@pytest.mark.parametrize("upset", [{"evict": "storage"}, {"lose_storage": "c4"}, {"damage_storage": 77}])
def test_a_page_that_vanishes_after_the_promise_is_recomputed(upset):
    case = make_v4_case(*WARM, *COLD_TIERS, submit("b", 43, delay={"prefetch": [3]}), {"step": 1}, upset, **HICACHE)
    run = play(case, mode="pd")
    assert events_of(run, Reserved)[-1].promised == 32
    assert [(event.worker, event.request) for event in events_of(run, Paused)] == [("decode", "b")]
    assert run.outcomes["b"].tokens == run.oracle.output("b")
    assert not check(case, mode="pd").findings


@pytest.mark.parametrize("model", ["witness", "real"])
def test_the_triton_kernels_run_a_whole_case(model):
    steps = [submit("a", 19, max_new_tokens=2), "drain", {"evict": "device"}, submit("b", 19, max_new_tokens=1)]
    result = check(make_v4_case(*steps, host_pages=4), model, target=Bundled(DEVICE, KERNELS))
    assert not result.findings
    assert result.answers[1].hits == Hits(host=16)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("page_size: 100", "make page_size a multiple of both compress_ratios (4 and 128)"),
        ("compress_ratios: [128, 4]", "give the smaller one first"),
        ("window_tokens: 512", "set window_tokens to 768 or more"),
        ("hicache_storage_backend: file", "set host_pages above 0"),
        ("enable_disk_cache: true", "enable_disk_cache"),
    ],
)
def test_an_impossible_config_is_refused(cli, tmp_path, config, message):
    steps = "[{submit: {id: a, prompt: [[A, 9]], max_new_tokens: 1}}]"
    (tmp_path / "a.yaml").write_text(f"{{format: 1, family: deepseek_v4, config: {{{config}}}, steps: {steps}}}")
    status, output = cli("verify", "a.yaml")
    assert (status, message in output) == (2, True)
