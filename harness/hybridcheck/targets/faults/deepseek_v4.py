"""Faults of the `deepseek_v4` family."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.kinds.compressed import Compressed
from hybridcheck_engine.kinds.request_ring import RequestRing
from hybridcheck_engine.kinds.rows import RowKind
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.pd.workers import PrefillWorker
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.tiers.hicache import HiCache
from hybridcheck_engine.tiers.host_pool import HostPage
from hybridcheck_engine.tree import PageNode
from hybridcheck_engine.worker import Worker

WINDOW = "window c4_ring key_ring"
SIDECARS = "c4 key c128"


def _shorten_ring(plant: Plant, owner: type[RowKind], num_rows: Callable[[Any], int]) -> None:
    """Drafts beyond the ring's length overwrite its oldest rows."""

    @plant(owner)
    def locate(original: Original, kind: RowKind, name: str, sequence: Sequence, start: int, end: int) -> Any:
        pages, offsets = original(kind, name, sequence, start, end)
        if not name.endswith("_ring") or kind.pools[name].rows_per_page <= num_rows(kind):
            return pages, offsets
        plant.fires(end > sequence.num_tokens)
        return pages, (start + np.arange(end - start)) % kind.page_tokens % num_rows(kind)


@fault("admission_stall_or_exhaustion", "sgl-project/sglang#32379")
def window_charged_twice(plant: Plant) -> None:
    """A hit is charged a window of headroom on top of the one that its prefix has already paid for."""

    @plant(Window)
    def demand(original: Original, kind: Window, sequence: Sequence, end: int) -> Any:
        is_resuming = sequence.anchor and sequence.position == sequence.anchor.end >= kind._kept_tokens
        return original(kind, sequence, end) + kind._kept_pages * plant.fires(is_resuming)


@fault("admission_stall_or_exhaustion", "sgl-project/sglang#31205")
def chunk_exceeds_the_window_pool(plant: Plant) -> None:
    """The prefill worker neither shortens nor rejects a chunk that the window pool cannot hold."""

    @plant(PrefillWorker)
    def __init__(original: Original, worker: Any, options: Any) -> None:
        original(worker, options)
        right, config = worker.cache.chunk_end, options.config

        def chunk_end(sequence: Sequence) -> Any:
            end = min(sequence.num_tokens, sequence.position + config.chunked_prefill_size)
            return (
                end
                if plant.fires(end - sequence.position > config.num_window_pages * config.page_size)
                else right(sequence)
            )

        worker.cache.chunk_end = chunk_end


@fault("aliased_state_or_stale_mapping", "sgl-project/sglang#25889", WINDOW)
def window_mapping_memoised(plant: Plant) -> None:
    """A host load on top of a device hit writes its window through the mapping that the device hit had."""

    @plant(Window)
    def from_host(original: Original, kind: Window, sequence: Sequence, start: int, end: int, tensors: Any) -> None:
        table, number = kind._tables[sequence], start // kind.page_tokens
        right = table[number]
        if sequence.anchor and plant.fires(kind.has(sequence.anchor)):
            table[number] = kind.page_of(sequence.anchor)
        original(kind, sequence, start, end, tensors)
        table[number] = right


@fault("aliased_state_or_stale_mapping", "sgl-project/sglang#27586")
def tombstone_frees_its_old_page(plant: Plant) -> None:
    """Reviving a tombstone frees the window page that it once had, although another node has it now."""
    had: dict[PageNode, int] = {}

    @plant(Window)
    def publish(original: Original, kind: Window, sequence: Sequence, node: PageNode) -> None:
        was_tombstone, old = not kind.has(node), had.get(node)
        original(kind, sequence, node)
        if kind.has(node):
            had[node] = kind.page_of(node)
            if old is not None and plant.fires(was_tombstone and old in kind._owned and old != had[node]):
                kind._free(old)


@fault("batch_row_crosstalk", "ggml-org/llama.cpp#26790", SIDECARS)
def restore_clears_the_others(plant: Plant) -> None:
    """Restoring one request from the host clears the unshared compressed entries of those that are decoding."""

    @plant(Worker)
    def _start(original: Original, worker: Any, sequence: Sequence) -> None:
        kind = worker.cache.kinds[0]
        if sequence.stage is Stage.WAITING and sequence.hits.host:
            for other in worker._in_stage(Stage.RUNNING):
                if plant.fires(other.num_output_tokens):
                    kind.poison(other.slots[other.num_shared_tokens :])
        original(worker, sequence)


@fault("checkpoint_unreachable", "vllm-project/vllm#44082")
def drafts_lose_the_last_window(plant: Plant) -> None:
    """With speculation and a page longer than the window, the prompt's last window page is not inserted."""
    configs: list[Any] = []

    @plant(Window)
    def __init__(original: Original, kind: Window, config: Any, *rest: Any, **keywords: Any) -> None:
        configs.append(config)
        original(kind, config, *rest, **keywords)

    @plant(Window)
    def publish(original: Original, kind: Window, sequence: Sequence, node: PageNode) -> None:
        is_last = 0 <= sequence.num_prompt_tokens - node.end < kind.page_tokens
        if not plant.fires(is_last and configs[0].mtp_step and configs[0].sliding_window < kind.page_tokens):
            original(kind, sequence, node)


@fault("checkpoint_unreachable", "sgl-project/sglang#27291")
def prefetch_for_n_tokens(plant: Plant) -> None:
    """For a prompt of whole pages, the prefetch brings the window of N tokens, and the match wants that of N - 1."""

    @plant(HiCache)
    def _prefetch(original: Original, tiers: HiCache, sequence: Sequence, limit: int, policy: str) -> Any:
        is_whole = tiers.role != "decode" and sequence.num_tokens % tiers.config.page_size == 0
        return original(tiers, sequence, limit + plant.fires(is_whole), policy)


@fault("component_omitted", "sgl-project/sglang#24878", "c128_ring")
def handoff_skips_the_ring(plant: Plant) -> None:
    """PD reports success for the C128 compressor's unfinished group without having sent it."""

    @plant(RequestRing)
    def unpack(original: Original, *arguments: Any) -> None:
        plant.fires()


@fault("component_omitted", "sgl-project/sglang#39893", "key")
def index_keys_not_offloaded(plant: Plant) -> None:
    """The indexer's keys lie outside the main pool, so a load from the host leaves whatever their pages held."""

    @plant(Compressed)
    def from_host(original: Original, kind: Compressed, *rest: Any) -> None:
        keys = kind.pools["key"].words
        before = keys.clone()
        original(kind, *rest)
        plant.fires(not keys.equal(before))
        keys.copy_(before)


@fault("component_omitted", "sgl-project/sglang#35888", "window")
def window_scales_dropped(plant: Plant) -> None:
    """A request that is paused while it decodes gets its window's values back, and not their block scales."""

    @plant(Window)
    def resume(original: Original, kind: Window, sequence: Sequence, node: PageNode | None) -> None:
        original(kind, sequence, node)
        if plant.fires(sequence.num_output_tokens and kind._tables[sequence]):
            kind.pools["window"].scales[:, [*kind._tables[sequence].values()]] = 0


@fault("cross_group_hit_disagreement", "NVIDIA/TensorRT-LLM#10875")
def each_pool_sets_its_own_hit(plant: Plant) -> None:
    """The hit is the Full pool's, even where the window pool has matched less."""

    @plant(EagerCoordinator)
    def match(original: Original, cache: EagerCoordinator, sequence: Sequence) -> None:
        path = cache.tree.walk(sequence, sequence.num_tokens - 1)
        if plant.fires(path and not cache.can_resume(path[-1]) and any(map(cache.can_resume, path))):
            cache._admit(sequence, path)
        else:
            original(cache, sequence)


@fault("cross_group_hit_disagreement", "sgl-project/sglang#39147")
def least_of_each_pools_longest(plant: Plant) -> None:
    """A storage lookup takes the least of each pool's longest prefix, where a window is valid only here and there."""

    @plant(HiCache)
    def _reach(original: Original, tiers: HiCache, sequence: Sequence, limit: int, with_storage: bool = False) -> Any:
        right, window = original(tiers, sequence, limit, with_storage), tiers.cache.kinds[1]
        if not (with_storage and window.is_cached):
            return right
        ends = [end for end in tiers._page_ends(0, limit) if tiers._has(window, sequence.keys[end], True)]
        least = min(tiers._full_reach(sequence, limit, True), max(ends, default=0))
        return least if plant.fires(least > right) else right


@fault("eviction_policy_hit_loss", "sgl-project/sglang#26615")
def old_windows_refreshed(plant: Plant) -> None:
    """A match refreshes the window pages of ancestors that it will never read."""

    @plant(Window)
    def resume(original: Original, kind: Window, sequence: Sequence, node: PageNode | None) -> None:
        for ancestor in sequence.path[: -kind._kept_pages]:
            if plant.fires(kind.has(ancestor)):
                kind._in_tree[ancestor] = kind._in_tree.pop(ancestor)
        original(kind, sequence, node)


@fault("eviction_policy_hit_loss", "sgl-project/sglang#40712")
def inner_window_not_written_back(plant: Plant) -> None:
    """Under `write_back`, an inner node's window page is dropped without a copy on the host."""

    @plant(HiCache)
    def _write_back(original: Original, tiers: HiCache, kind: StateKind, node: PageNode) -> None:
        if not plant.fires(node.num_children):
            original(tiers, kind, node)


@fault("failed_load_treated_as_valid", "vllm-project/vllm#45474", WINDOW)
def recovery_knows_one_pool(plant: Plant) -> None:
    """After a failed prefetch the Full pages are dropped, and the window pages are kept as if they had come."""

    @plant(HiCache)
    def _move(original: Original, tiers: HiCache, request: Any, link: str, pages: list[HostPage], *rest: Any) -> None:
        def finish(ok: bool) -> None:
            for page in pages:
                page.ready |= plant.fires(link == "prefetch" and not ok and page.pool.page_kind == "swa")
            rest[1](ok)

        original(tiers, request, link, pages, rest[0], finish)


@fault("speculative_rollback", "sgl-project/sglang#34189", "c4_ring key_ring")
def c4_ring_has_room_for_one_draft(plant: Plant) -> None:
    """The C4 rings keep a fixed number of rows, so several rejected drafts overwrite some that are still needed."""
    _shorten_ring(plant, Window, lambda kind: 2 * kind._ratio + 1)


@fault("speculative_rollback", "Luce-Org/lucebox#713", "c128_ring")
def c128_ring_not_rolled_back(plant: Plant) -> None:
    """Drafts that cross the end of a C128 group overwrite its first rows, and a rejection does not bring them back."""
    _shorten_ring(plant, RequestRing, lambda kind: kind._ratio)


@fault("speculative_rollback", "vllm-project/vllm#47728")
def window_freed_on_the_optimistic_count(plant: Plant) -> None:
    """Window pages are retired as if every draft had been accepted."""

    @plant(Worker)
    def _commit(
        original: Original, worker: Worker, sequence: Sequence, output: Any, end: int, proposed: list[int]
    ) -> Any:
        accepted = original(worker, sequence, output, end, proposed)
        if plant.fires(len(accepted) <= len(proposed)):
            worker.cache.kinds[1].slide(sequence, end + len(proposed) - 1)
        return accepted


@fault("stale_slot_reuse", "ggml-org/llama.cpp#25588", SIDECARS)
def old_tail_stays_compressed(plant: Plant) -> None:
    """A request that forks just after its hit keeps the first compressed entries of the branch that it left."""
    trees: list[Any] = []

    @plant(EagerCoordinator)
    def _admit(original: Original, cache: EagerCoordinator, *rest: Any) -> None:
        trees.append(cache.tree)
        original(cache, *rest)

    @plant(Compressed)
    def write(original: Original, kind: Compressed, name: str, sequence: Sequence, start: int, *rest: Any) -> None:
        original(kind, name, sequence, start, *rest)
        if (anchor := sequence.anchor) and anchor.num_children and start * kind._ratios[name] == anchor.end:
            old = next(node for tree in {*trees} for node in tree.nodes.values() if node.parent is anchor)
            data, page = kind.pools[name].data, int(sequence.slots[anchor.end]) // kind.page_tokens
            plant.fires()
            data[:, page, 0] = data[:, kind.page_of(old), 0].clone()


@fault("window_not_resident", "sgl-project/sglang#30339", WINDOW)
def hit_reads_a_private_window(plant: Plant) -> None:
    """A hit with a suffix shorter than a page reads a window of its own, which nobody has filled."""

    @plant(Window)
    def resume(original: Original, kind: Window, sequence: Sequence, node: PageNode | None) -> None:
        original(kind, sequence, node)
        is_short = node and kind.has(node) and sequence.num_tokens - node.end < kind.page_tokens
        if node and plant.fires(is_short and kind._allocator.num_free):
            table, number = kind._tables[sequence], node.start // kind.page_tokens
            kind._let_go(table[number])
            table[number] = kind._allocator.allocate_one()
            kind._references[table[number]] += 1


@fault("window_not_resident", "sgl-project/sglang#31486", WINDOW)
def retired_window_inserted(plant: Plant) -> None:
    """A request that has decoded past its window inserts pages that it had already given up."""

    @plant(Window)
    def publish(original: Original, kind: Window, sequence: Sequence, node: PageNode) -> None:
        original(kind, sequence, node)
        is_retired = kind.is_cached and not kind.has(node) and node.end > sequence.num_prompt_tokens
        if plant.fires(is_retired and sequence.reason == "length" and kind._allocator.num_free):
            kind._owned.add(kind._in_tree.setdefault(node, kind._allocator.allocate_one()))


@fault("window_not_resident", "sgl-project/sglang#17061")
def live_count_survives_a_tombstone(plant: Plant) -> None:
    """Live window pages on both sides of a tombstone are added up, as if they made one window."""

    @plant(Window)
    def can_resume(original: Original, kind: Window, node: PageNode) -> bool:
        num_live, ancestor = 0, node if kind.has(node) else None
        while ancestor:
            num_live, ancestor = num_live + kind.has(ancestor), ancestor.parent
        return original(kind, node) or plant.fires(num_live >= kind._kept_pages)
