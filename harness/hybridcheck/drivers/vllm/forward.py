"""The witness over one step's rows, at any depth. Which block and which state is vLLM's decision."""

from itertools import takewhile
from operator import eq
from typing import Any, Protocol

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.layout import Layout
from hybridcheck.drivers.vllm.memory import Row
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import RowStep, Step
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_kernels import load_ops


class Watcher(Protocol):
    def before_row(self, row: Row) -> None: ...

    def after_row(self, row: Row) -> None: ...

    def draft(self, rid: str, length: int) -> list[int]:
        """What follows that many tokens."""


class Forward:
    watcher: Watcher | None = None

    def __init__(self, layout: Layout) -> None:
        hardware, self._config = Hardware(torch.device("cpu"), load_ops("torch")), layout.config
        is_v4 = layout.config.family.is_compressed
        self._model: Any = PagedV4Witness(layout.config, hardware) if is_v4 else PagedWitness(layout.witness, hardware)

    def run(self, rows: list[Row]) -> None:
        """A real layer writes before it attends, so a request may hit what one that starts earlier writes now."""
        for row in sorted(rows, key=lambda row: row.start):
            try:
                if self.watcher:
                    self.watcher.before_row(row)
                self._run(row)
                if self.watcher:
                    self.watcher.after_row(row)
            except IndexError as error:
                raise TargetFault("block-out-of-range", "a step goes beyond a block table or the pool") from error

    def _run(self, row: Row) -> None:
        count, num_candidates = len(row.inputs), row.num_candidates
        if self._config.family.is_compressed:
            output = self._model.forward(RowStep(row.inputs, row.start, row, num_candidates))
        else:
            kv, wanted = row.read_words("kv", 0, row.start + count), num_candidates
            state = row.memory.read_state([plan.source for plan in row.states]) if row.states else None
            wanted = max([wanted, *(count + 1 - min(plan.keeps) for plan in row.states)])
            window = row if self._config.windowed else None
            output = self._model.forward(Step(row.inputs, np.arange(kv.shape[1]), kv, state, wanted, window))
            row.write_words("kv", row.start, kv[:, row.start :])
            for index, plan in enumerate(row.states):
                columns, matrices = output.recurrent
                for taken, place in plan.keeps.items():
                    conv = columns[:, taken : taken + columns.shape[1] - count]
                    row.memory.write_state(index, place, conv, matrices[:, taken - count - 1])
        row.tokens, row.logits = output.tokens[-num_candidates:], output.logits[-num_candidates:]
        drafts = row.inputs[count - num_candidates + 1 :].tolist()
        row.num_kept = 1 + len([*takewhile(bool, map(eq, drafts, row.tokens))])
