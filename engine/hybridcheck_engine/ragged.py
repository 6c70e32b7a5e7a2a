"""A forward pass over several requests as flat index tensors, which is the form that the kernels take."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.memory import Hardware, Slots
from hybridcheck_engine.sequence import Sequence


class Work(NamedTuple):
    """One request's share. Its last slots have been allocated for these tokens."""

    sequence: Sequence
    tokens: NDArray[np.int64]
    num_candidates: int  # how many of the last positions need logits and a state


class Sizes(NamedTuple):
    requests: int
    tokens: int
    positions: int  # of the longest request


class Ragged(NamedTuple):
    # By token
    tokens: Tensor
    positions: Tensor
    new_slots: Tensor
    ssm_write_rows: Tensor  # -1 where the state is not kept
    # By request
    starts: Tensor  # and the last one's end
    lengths: Tensor
    table: Tensor  # [request, position]
    ssm_read_rows: Tensor
    conv_rows: Tensor
    conv_offsets: Tensor
    conv_sources: Tensor  # [request, column]: its next conv row, from all of the old rows and then all new tokens


def lay_out(works: list[Work], sizes: Sizes, spare_slot: int, live: LinearState | None) -> list[Slots]:
    """The fields of a `Ragged`. What `sizes` adds is padding: empty requests, and tokens that go to the spare slot."""
    width, spare_row = (live.conv_width, live.spare_row) if live else (0, 0)
    tokens, positions, new_slots, write_rows = (np.full(sizes.tokens, fill) for fill in (0, 0, spare_slot, -1))
    lengths, read_rows, conv_rows, offsets = (np.full(sizes.requests, fill) for fill in (0, 0, spare_row, 0))
    table, sources = np.full((sizes.requests, sizes.positions), spare_slot), np.zeros((sizes.requests, width), np.int64)
    starts = np.cumsum([0, *(len(work.tokens) for work in works), *[0] * (sizes.requests - len(works))])
    for index, (sequence, new, num_candidates) in enumerate(works):
        start, end, length = starts[index], starts[index + 1], len(sequence.slots)
        tokens[start:end], positions[start:end] = new, np.arange(length - len(new), length)
        new_slots[start:end], table[index, :length], lengths[index] = (
            sequence.slots[-len(new) :],
            sequence.slots,
            length,
        )
        if live:
            conv_rows[index], offsets[index], read_rows[index], first_row = live.place(sequence)
            write_rows[end - num_candidates : end] = first_row + np.arange(num_candidates)
            old = index * width + offsets[index] + np.arange(live.layout.conv_columns)
            kept = np.append(old, sizes.requests * width + np.arange(start, end))[1 - num_candidates - len(old) :]
            sources[index, : len(kept)] = kept
    return [tokens, positions, new_slots, write_rows, starts, lengths, table, read_rows, conv_rows, offsets, sources]


@contextmanager
def _no_collection() -> Iterator[None]:
    """A collection might destroy an old graph, and doing that during a capture spoils the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StaticBatch:
    """Buffers that stay where they are, and on CUDA the graph that was captured over them.

    Only the capture needs a GPU. The padding and the reuse of the buffers, where the bugs live, are the same on a CPU.
    """

    def __init__(self, padding: list[Slots], forward: Callable[[Ragged], Tensor], hardware: Hardware) -> None:
        self._forward = forward
        self._buffer = hardware.index(np.concatenate(padding, axis=None))
        parts = self._buffer.split_with_sizes([field.size for field in padding])
        self._batch = Ragged(*(part.view(field.shape) for part, field in zip(parts, padding, strict=True)))
        self._graph: torch.cuda.CUDAGraph | None = None
        if hardware.backend == "triton":  # the twins wait for the device, which a graph cannot
            with hardware.on_side_stream():  # compiles the kernels. The batch is all padding, so no state changes
                forward(self._batch)
            self._graph = torch.cuda.CUDAGraph()
            with _no_collection(), torch.cuda.graph(self._graph):
                self._logits = forward(self._batch)

    def run(self, fields: list[Slots]) -> Tensor:
        """Every element is written, so nothing is left of the last batch. The next run overwrites the result."""
        self._buffer.copy_(torch.from_numpy(np.concatenate(fields, axis=None)))
        if not self._graph:
            return self._forward(self._batch)
        self._graph.replay()
        return self._logits
