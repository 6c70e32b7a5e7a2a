"""The live state of linear-attention layers. Only this file knows that it is conv windows and an SSM matrix."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.memory import Hardware, SlotAllocator, snapshot
from hybridcheck_engine.sequence import Sequence
from hybridcheck_kernels.witness import Words, namespace
from hybridcheck_reference.config import FREED, Config, Layout
from hybridcheck_reference.events import Pool


class Place(NamedTuple):
    """Where a forward pass finds a state, and where it leaves its candidates."""

    conv_row: int
    first_column: int
    ssm_row: int
    first_candidate_row: int


class LinearState:
    """One row per running request.

    Verifying s drafts leaves s + 1 candidate states, so a request has s + 1 SSM rows and a conv row that is s columns
    wider than the window. Candidate i is SSM row i with the window that starts at column i.

    A record, the form in which state is saved, is each array in turn, with all of its layers.
    """

    def __init__(self, config: Config, layout: Layout, hardware: Hardware) -> None:
        self.layout, self.hardware = layout, hardware
        self._num_candidates = config.mtp_step + 1
        layers, num_rows, width = (
            layout.linear_layers,
            config.running_max_req_size,
            layout.conv_columns + config.mtp_step,
        )
        self.conv_width, self.spare_row = width, num_rows  # where a padded batch writes
        sizes = layout.conv_arrays or (layout.conv_words,)
        self.convs = [hardware.device_words(layers, num_rows + 1, width, words) for words in sizes]
        self.ssm = hardware.device_words(layers, (num_rows + 1) * self._num_candidates, layout.ssm_words)
        self._conv_words, self._ssm_words = [*map(hardware.words, self.convs)], hardware.words(self.ssm)
        self._lanes = [slice(*span) for span in pairwise([0, *accumulate(sizes)])]  # of each array, in a column
        self._allocator = SlotAllocator("request rows", num_rows)
        self._row: dict[Sequence, int] = {}
        self._candidate: dict[Sequence, int] = {}
        self._record_sizes = [*(layers * layout.conv_columns * words for words in sizes), layers * layout.ssm_words]
        self.record_words = sum(self._record_sizes)

    def initialise(self, sequence: Sequence) -> None:
        """Gives the sequence a row that holds the state before any token."""
        self._row[sequence] = self._allocator.allocate_one()
        self._candidate[sequence] = 0
        self._fill(sequence, 0)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._row:
            self._fill(sequence, FREED)
            self._allocator.free(self._row.pop(sequence))
            del self._candidate[sequence]

    def place(self, sequence: Sequence | None, back: int = 0) -> Place:
        """Of the state `back` accepted drafts ago. None is a padding row."""
        row, candidate = (self._row[sequence], self._candidate[sequence] - back) if sequence else (self.spare_row, 0)
        return Place(row, candidate, row * self._num_candidates + candidate, row * self._num_candidates)

    def read(self, sequence: Sequence) -> list[Tensor]:
        """Views of each window, [layer, column, word], and then of the SSM matrix, [layer, word]."""
        return [*map(torch.as_tensor, self._arrays(self.place(sequence)))]

    def read_words(self, place: Place) -> tuple[Words, Words]:
        """The windows side by side, and the SSM matrix."""
        *windows, ssm = self._arrays(place)
        return namespace(ssm).concatenate(windows, 2), ssm

    def write(self, place: Place, columns: Words, states: Words) -> None:
        """`states` is [layer, candidate, word], and `columns` ends with the last candidate's."""
        count, first = states.shape[1], place.first_candidate_row
        width = self.layout.conv_columns + count - 1
        for words, lanes in zip(self._conv_words, self._lanes, strict=True):
            words[:, place.conv_row, :width] = columns[:, -width:, lanes]
        self._ssm_words[:, first : first + count] = states

    def select(self, sequence: Sequence, candidate: int) -> None:
        self._candidate[sequence] = candidate

    def save(self, sequence: Sequence, records: Tensor, slot: int, back: int = 0) -> None:
        for live, rows, pool in self._parts(self.place(sequence, back), records):
            self.hardware.ops.save_checkpoints(live, rows, pool, self.hardware.index([slot]))

    def restore(self, sequence: Sequence, records: Tensor, slot: int) -> None:
        self.select(sequence, 0)
        for live, rows, pool in self._parts(self.place(sequence), records):
            self.hardware.ops.restore_checkpoints(live, rows, pool, self.hardware.index([slot]))

    def cells(self, sequence: Sequence) -> dict[str, NDArray[np.int32]]:
        window, ssm = self.read_words(self.place(sequence))
        return {"conv": snapshot(window).swapaxes(0, 1), "ssm": snapshot(ssm)[None]}

    def ledger(self) -> Pool:
        return self._allocator.ledger({f"request {sequence.id}": [row] for sequence, row in self._row.items()})

    def _arrays(self, place: Place) -> list[Words]:
        columns = slice(place.first_column, place.first_column + self.layout.conv_columns)
        return [*(words[:, place.conv_row, columns] for words in self._conv_words), self._ssm_words[:, place.ssm_row]]

    def _parts(self, place: Place, records: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each array: all requests' rows, the one that is meant, and the array's part of every record."""
        index, shape = self.hardware.index, (len(records), self.layout.linear_layers, -1)
        *windows, ssm = (part.view(shape) for part in records.split_with_sizes(self._record_sizes, dim=1))
        live = (conv.narrow(2, place.first_column, self.layout.conv_columns).flatten(2) for conv in self.convs)
        parts = [(rows, index([place.conv_row]), saved) for rows, saved in zip(live, windows, strict=True)]
        return [*parts, (self.ssm, index([place.ssm_row]), ssm)]

    def _fill(self, sequence: Sequence, word: int) -> None:
        row = self._row[sequence]
        for words in self._conv_words:
            words[:, row] = word
        self._ssm_words[:, row * self._num_candidates : (row + 1) * self._num_candidates] = word
