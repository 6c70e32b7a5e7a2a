"""Faults in when a checkpoint is taken, where it is filed and which one goes."""

from typing import Any

from hybridcheck.targets.faults.planting import STATE, Original, Plant, fault
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.checkpointed import CheckpointPool
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_engine.worker import Worker


@fault("checkpoint_position_mismatch", "sgl-project/sglang#35412", STATE, "linear_window_full")
def decode_checkpoint_off_the_page(plant: Plant) -> None:
    """The interval is not rounded to whole pages, so a checkpoint from inside a page is filed at the page's start."""

    @plant(Tracked)
    def after_decode(original: Original, kind: Any, sequence: Sequence, start: int) -> None:
        back = sequence.position % kind.config.mamba_track_interval
        end, private = sequence.position - back, kind.pool.private
        if not (end > max(start, kind.page_tokens) and end % kind.page_tokens):
            original(kind, sequence, start)
        elif plant.fires(kind._find_slot(sequence)):
            kind._snapshot(sequence, kind.pool, back)
            private[sequence, end - end % kind.page_tokens] = private.pop((sequence, end))


@fault("checkpoint_unreachable", "sgl-project/sglang#34729", family="linear_window_full")
def window_slides_past_the_checkpoint(plant: Plant) -> None:
    """Decoding keeps the window behind its last token, and not the one behind its last checkpoint."""

    @plant(EagerCoordinator)
    def after_decode(original: Original, cache: Any, sequence: Sequence, start: int) -> None:
        original(cache, sequence, start)
        right = cache.kinds[1]._first[sequence]
        if not sequence.has_all_output:
            cache._slide(sequence, sequence.position)
        plant.fires(cache.kinds[1]._first[sequence] > right)


@fault("eviction_policy_hit_loss", "sgl-project/sglang#38000", family="linear_window_full")
def shallow_checkpoints_go_first(plant: Plant) -> None:
    """The oldest checkpoint is evicted, which is the shallow one that an early fork needs."""

    @plant(Tracked)
    def _victim(original: Original, kind: Tracked, unpinned: list[PageNode]) -> PageNode:
        plant.fires(original(kind, unpinned) is not unpinned[0])
        return unpinned[0]


@fault("speculative_rollback", "vllm-project/vllm#57128", STATE, "linear_window_full")
def checkpoint_keeps_rejected_drafts(plant: Plant) -> None:
    """When drafts cross a checkpoint's boundary and one is rejected, the checkpoint has the state after it."""
    rejected: set[Sequence] = set()

    @plant(Worker)
    def _commit(
        original: Original, worker: Worker, sequence: Sequence, output: Any, end: int, proposed: list[int]
    ) -> Any:
        accepted = original(worker, sequence, output, end, proposed)
        (rejected.add if len(accepted) <= len(proposed) else rejected.discard)(sequence)
        return accepted

    @plant(LinearState)
    def save(original: Original, live: LinearState, sequence: Sequence, records: Any, slot: int, back: int = 0) -> None:
        original(live, sequence, records, slot, -1 if plant.fires(sequence in rejected) else back)


@fault("aliased_state_or_stale_mapping", "Luce-Org/lucebox#371", STATE, "linear_full")
def abort_advances_the_cursor(plant: Plant) -> None:
    """An abort before a small checkpoint skips a slot, so later ones are also written to the slot after their own."""
    skewed: set[CheckpointPool] = set()

    @plant(Recurrent)
    def release(original: Original, kind: Recurrent, sequence: Sequence) -> None:
        end = sequence.num_cacheable_tokens
        if sequence.reason == "abort" and 0 < sequence.position < end and kind._pool(end) is kind.small:
            skewed.add(kind.small)
        original(kind, sequence)

    @plant(Recurrent)
    def _snapshot(original: Original, kind: Recurrent, sequence: Sequence, pool: CheckpointPool) -> None:
        original(kind, sequence, pool)
        following = (pool.private[sequence, sequence.position] + 1) % pool.allocator.capacity
        if plant.fires(pool in skewed and following in pool.in_tree.values()):
            kind.live.save(sequence, pool.records, following)
