"""Faults in the rows of a batch that belong to no request, and in the buffers that outlive a step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybridcheck.targets.faults.planting import STATE, Original, Plant, fault
from hybridcheck_engine.kinds.checkpointed import CheckpointPool
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.models import Step
from hybridcheck_engine.padded import PaddedBatches
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.sequence import Sequence


def _skip_saves(plant: Plant, is_skipped: Callable[[PaddedBatches, Sequence], object]) -> None:
    """Such a checkpoint has its slot, and goes to the tree unwritten."""
    runners: dict[LinearState | None, PaddedBatches] = {}

    @plant(PaddedBatches)
    def begin(original: Original, batches: PaddedBatches, *rest: Any) -> None:
        runners[batches.live] = batches
        original(batches, *rest)

    @plant(Tracked)
    def _snapshot(original: Original, kind: Tracked, sequence: Sequence, pool: CheckpointPool, back: int = 0) -> None:
        if kind.live in runners and plant.fires(is_skipped(runners[kind.live], sequence)):
            pool.allocate(sequence, sequence.position - back)
        else:
            original(kind, sequence, pool, back)


@fault("batch_row_crosstalk", "vllm-project/vllm#41873", family="linear_full")
def padding_rows_keep_prefill_flags(plant: Plant) -> None:
    """A padding row still says that it is a prefill, so a graph is replayed with the states of its last batch."""

    @plant(PaddedBatches)
    def _clear_padding(original: Original, batches: PaddedBatches, num_requests: int, size: int) -> None:
        if not plant.fires(len(batches.places) >= size and any(batches.is_prefill[num_requests:size])):
            original(batches, num_requests, size)


@fault("batch_row_crosstalk", "ml-explore/mlx-lm#1746", STATE, "linear_window_full")
def checkpoint_has_right_padding(plant: Plant) -> None:
    """The shorter of two chunks is checkpointed in the middle of its prompt with its padding still in it."""
    padded: dict[Sequence, tuple[PaddedBatches, Any]] = {}

    @plant(PaddedBatches)
    def _run(original: Original, batches: PaddedBatches, work: Work, place: Any, padding: Any = ()) -> Any:
        padded[work.sequence] = batches, np.array(padding)
        return original(batches, work, place, padding)

    @plant(Tracked)
    def after_prefill(original: Original, kind: Tracked, sequence: Sequence) -> None:
        original(kind, sequence)
        slot = kind.pool.private.get((sequence, sequence.position))
        if slot is None or sequence.position >= sequence.num_prompt_tokens or sequence not in padded:
            return
        (batches, padding), right = padded[sequence], [part.clone() for part in kind.live.read(sequence)]
        if plant.fires(len(padding)):
            slots = np.append(sequence.slots, [batches.kv.spare_slot] * len(padding))
            batches._forward(Step(padding, slots, batches.kv.words, None, 1), kind.live.place(sequence))
            kind.live.save(sequence, kind.pool.records, slot)
            for part, old in zip(kind.live.read(sequence), right, strict=True):
                part.copy_(old)


@fault("batch_row_crosstalk", "sgl-project/sglang#32555", STATE, "linear_window_full")
def graph_misses_the_checkpoint_slot(plant: Plant) -> None:
    """A graph reads its checkpoints' destinations from the wrong end of their buffer, so none is written."""
    _skip_saves(plant, lambda batches, sequence: batches.num_graph_rows)


@fault("unwritten_state_published", "sgl-project/sglang#39342", STATE, "linear_window_full")
def mixed_batch_drops_the_checkpoints(plant: Plant) -> None:
    """A prefill that is merged with running decodes loses its plan of checkpoints, and keeps their slots."""
    _skip_saves(plant, lambda batches, sequence: not (batches.is_prefill[0] or sequence.num_output_tokens))
