"""The live state of linear-attention layers. Only this file knows that it is a conv window and an SSM matrix."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.memory import Hardware, SlotAllocator, snapshot
from hybridcheck_engine.sequence import Sequence
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import FREED, Config, Layout
from hybridcheck_reference.events import Pool


class LinearState:
    """One row per running request.

    Verifying s drafts leaves s + 1 candidate states, so a request has s + 1 SSM rows and a conv row that is s columns
    wider than the window. Candidate i is SSM row i with the window that starts at column i.

    A record, the form in which state is saved, is every layer's window and then every layer's SSM matrix.
    """

    def __init__(self, config: Config, layout: Layout, hardware: Hardware) -> None:
        self.layout, self.hardware = layout, hardware
        self._num_candidates = config.mtp_step + 1
        num_rows, width = config.running_max_req_size, layout.conv_columns + config.mtp_step
        self.conv_width, self.spare_row = width, num_rows  # where a padded batch writes
        self.conv = hardware.device_words(layout.linear_layers, num_rows + 1, width, layout.conv_words)
        self.ssm = hardware.device_words(layout.linear_layers, num_rows * self._num_candidates, layout.ssm_words)
        self._conv_words, self._ssm_words = hardware.words(self.conv), hardware.words(self.ssm)
        self._allocator = SlotAllocator("request rows", num_rows)
        self._row: dict[Sequence, int] = {}
        self._candidate: dict[Sequence, int] = {}
        self._window_words = layout.linear_layers * layout.conv_columns * layout.conv_words
        self.record_words = self._window_words + layout.linear_layers * layout.ssm_words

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

    def read(self, sequence: Sequence) -> tuple[Tensor, Tensor]:
        """Views of the window, [layer, column, word], and of the SSM matrix, [layer, word]."""
        window, ssm = self.read_words(sequence)
        return torch.as_tensor(window), torch.as_tensor(ssm)

    def read_words(self, sequence: Sequence) -> tuple[Words, Words]:
        row, first = self._row[sequence], self._candidate[sequence]
        window = self._conv_words[:, row, first : first + self.layout.conv_columns]
        return window, self._ssm_words[:, self._ssm_row(sequence)]

    def write(self, sequence: Sequence, columns: Words, states: Words) -> None:
        """`states` is [layer, candidate, word], and `columns` ends with the last candidate's."""
        row, count = self._row[sequence], states.shape[1]
        width, first = self.layout.conv_columns + count - 1, row * self._num_candidates
        self._conv_words[:, row, :width] = columns[:, -width:]
        self._ssm_words[:, first : first + count] = states

    def place(self, sequence: Sequence) -> tuple[int, int, int, int]:
        """For kernels: its conv row and its window's first column, then its SSM row and its first candidate's."""
        row = self._row[sequence]
        return row, self._candidate[sequence], self._ssm_row(sequence), row * self._num_candidates

    def select(self, sequence: Sequence, candidate: int) -> None:
        self._candidate[sequence] = candidate

    def save(self, sequence: Sequence, records: Tensor, slot: int) -> None:
        for live, rows, pool in self._parts(sequence, records):
            self.hardware.ops.save_checkpoints(live, rows, pool, self.hardware.index([slot]))

    def restore(self, sequence: Sequence, records: Tensor, slot: int) -> None:
        self.select(sequence, 0)
        for live, rows, pool in self._parts(sequence, records):
            self.hardware.ops.restore_checkpoints(live, rows, pool, self.hardware.index([slot]))

    def cells(self, sequence: Sequence) -> dict[str, NDArray[np.int32]]:
        window, ssm = self.read_words(sequence)
        return {"conv": snapshot(window).swapaxes(0, 1), "ssm": snapshot(ssm)[None]}

    def ledger(self) -> Pool:
        return self._allocator.ledger({f"request {sequence.id}": [row] for sequence, row in self._row.items()})

    def _parts(self, sequence: Sequence, records: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        layers, split, index = self.layout.linear_layers, self._window_words, self.hardware.index
        conv, ssm = (part.view(len(records), layers, -1) for part in records.tensor_split([split], dim=1))
        return [
            (self._windows(sequence).flatten(2), index([self._row[sequence]]), conv),
            (self.ssm, index([self._ssm_row(sequence)]), ssm),
        ]

    def _windows(self, sequence: Sequence) -> Tensor:
        return self.conv.narrow(2, self._candidate[sequence], self.layout.conv_columns)

    def _ssm_row(self, sequence: Sequence) -> int:
        return self._row[sequence] * self._num_candidates + self._candidate[sequence]

    def _fill(self, sequence: Sequence, word: int) -> None:
        row = self._row[sequence]
        self._conv_words[:, row] = word
        self._ssm_words[:, row * self._num_candidates : (row + 1) * self._num_candidates] = word
