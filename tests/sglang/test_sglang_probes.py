"""What the probes see in SGLang beyond tokens and hits."""

import pytest
from scheduler_cases import MAMBA, MARKS, ONCE, TIERS, make, shared

from engines import behaviour, differing_aspects
from hybridcheck_reference.events import Announced, Audit
from support import COLD_TIERS, events_of, play, signatures, submit

pytestmark = MARKS


@shared
def test_a_request_is_held_to_the_states_that_its_pool_is_sized_for(python_core, changed):
    steps = submit("a", 41), "drain", submit("b", 61)
    case = make("linear_full", *steps, **MAMBA, chunked_prefill_size=16, overlap_schedule=True)
    assert signatures(case, target=python_core) == []
    with changed("mem_cache/kv_cache_configurator.py", "return base + additional_ratio", "return base") as mutant:
        assert signatures(case, target=mutant) == ["accounting.over-limit.states"]


@shared
@pytest.mark.parametrize(("family", "length"), [("full", 41), ("deepseek_v4", 300)])
def test_the_host_is_counted_once_all_is_evicted(sglang, family, length):
    sizes = {"page_size": 256, "device_tokens": 2048} if family == "deepseek_v4" else {}
    run = play(make(family, submit("a", length), "drain", *COLD_TIERS, **TIERS | sizes), target=sglang)
    tallies = [tally for audit in events_of(run, Audit) for tally in audit.tallies if "host" in tally.name]
    assert tallies and all(tally.recorded == tally.counted > 0 for tally in tallies)


@shared
@pytest.mark.parametrize("delay", range(5, 11))
def test_the_slots_of_a_prefetch_that_outlasts_its_request_are_no_leak(sglang, delay):
    """The flush has the request prefetch again, and the policy lets it go on without the result."""
    slow = submit("b", 33, delay={"prefetch": [delay]}, max_new_tokens=2)
    flushed = slow, {"until": {"id": "b", "tokens": 33}}, {"flush": "device"}, "drain"
    config = TIERS | {"hicache_storage_prefetch_policy": "best_effort", "chunked_prefill_size": 8}
    run = play(make("full", submit("a", 35), "drain", *flushed, *COLD_TIERS, **config), target=sglang)
    tallies = [tally for audit in events_of(run, Audit) for tally in audit.tallies if "host" in tally.name]
    assert tallies and all(tally.recorded == tally.counted for tally in tallies)


ANNOUNCING = make(
    "full", submit("a", 17), submit("b", 17, lora="x"), "drain", {"evict": "device"}, submit("c", 9, "C"),
    page_size=8, enable_kv_cache_events=True,
)  # fmt: skip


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
