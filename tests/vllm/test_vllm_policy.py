"""What vLLM caches, evicts, reports and announces."""

import pytest
from vllm_cases import MARKS, PYTHON, make, shared, sound_run

from engines import behaviour, differing_aspects, planted
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.events import Announced, Hits
from support import events_of, play, signatures, submit

pytestmark = MARKS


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
