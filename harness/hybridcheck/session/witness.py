"""The witness as the model of an outside engine, on memory that the engine owns."""

import json
import tempfile
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import RowStep, Step
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_kernels import load_ops
from hybridcheck_reference.config import UNWRITTEN
from hybridcheck_reference.events import Request
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import model_inputs, witness_layout

Words = NDArray[np.int32]
Components = dict[str, Words]
State = tuple[Words, Words]  # [layer, column, word] of the convolution, and [layer, word] of the SSM
LEAD = 20.0  # of the chosen token's logit


class Row(ABC):
    """One request's part of a forward pass. It reads through the engine's tables, and writes where the batch says."""

    is_tainted = False  # by `driver test`
    # What the witness made of it. There is a token and a word of output for each candidate.
    tokens: list[int]
    logits: Words
    columns: Words  # of the convolution: those that it began with, and one for each input
    matrices: Words  # [layer, position, word] of the SSM, for as many of the last positions as were asked for
    num_kept = 1  # of the candidates, which are not rejected drafts

    def __init__(self, config: Any, start: int, inputs: Any = (), num_candidates: int = 1) -> None:
        """All of the candidates but the first are drafts."""
        self.config, self.start, self.num_candidates = config, start, num_candidates
        self.inputs = np.array(inputs, np.int64)

    @abstractmethod
    def read(self, component: str, positions: NDArray[np.int64]) -> Words:
        """[layer, row, word]. A compressed entry goes by the position of its last token."""

    @abstractmethod
    def write(self, component: str, positions: NDArray[np.int64], rows: Words) -> None: ...

    @property
    def end(self) -> int:
        """Of what is kept."""
        return self.start + len(self.inputs) - self.num_candidates + self.num_kept

    def read_words(self, name: str, start: int, end: int) -> Words:
        return self.read(name, self._positions(name, start, end))

    def write_words(self, name: str, start: int, rows: Any) -> None:
        self.write(name, self._positions(name, start, start + rows.shape[1]), rows ^ 1 if self.is_tainted else rows)

    def apply_adapter_and_media(self, request: Request) -> None:
        """They change what the model makes of some of the prompt's tokens."""
        if request.lora or request.media:
            changes = (model_inputs(request) - request.prompt)[self.start :][: len(self.inputs)]
            self.inputs[: len(changes)] += changes

    def cells(self, start: int, end: int, state: State | None) -> Components:
        """What tokens [start, end) left that the next could read."""
        cells = {}
        for each in self.config.family.components:
            if each.kind != "recurrent" and (span := self.config.live_rows(each, start, end)):
                cells[each.name] = self.read_words(each.name, span.start, span.stop).swapaxes(0, 1)
        if state:
            cells |= {"conv": state[0].swapaxes(0, 1), "ssm": state[1][None]}
        return cells

    def written_cells(self, state: State | None) -> Components:
        return self.cells(self.start, self.end, state) | {"logits": self.logits[: self.num_kept, None]}

    def state_after(self, num_inputs: int) -> State:
        width = self.columns.shape[1] - len(self.inputs)
        return self.columns[:, num_inputs : num_inputs + width], self.matrices[:, num_inputs - len(self.inputs) - 1]

    def _positions(self, name: str, start: int, end: int) -> NDArray[np.int64]:
        stride = stride_of(self.config, name)
        return np.arange((start + 1) * stride - 1, end * stride, stride)


class Witness:
    def __init__(self, config: Any) -> None:
        hardware, self.layout = Hardware(torch.device("cpu"), load_ops("torch")), witness_layout(config)
        is_v4 = config.family.is_compressed
        self._model: Any = PagedV4Witness(config, hardware) if is_v4 else PagedWitness(self.layout, hardware)

    def run(self, row: Row, state: State | None = None, num_states: int = 1) -> None:
        """Writes the row's KV. Where its recurrent states go is the driver's to say."""
        count, num_candidates = len(row.inputs), row.num_candidates
        if row.config.family.is_compressed:
            output = self._model.forward(RowStep(row.inputs, row.start, row, num_candidates))
        else:
            blank = np.full((self.layout.kv_layers, count, self.layout.kv_words), UNWRITTEN, np.int32)
            kv, window = np.concatenate([row.read_words("kv", 0, row.start), blank], 1), row.config.windowed
            wanted, slots = max(num_candidates, num_states), np.arange(kv.shape[1])
            output = self._model.forward(Step(row.inputs, slots, kv, state, wanted, row if window else None))
            row.write_words("kv", row.start, kv[:, row.start :])
            if state:
                row.columns, row.matrices = map(np.asarray, output.recurrent)
        row.tokens, row.logits = output.tokens[-num_candidates:], output.logits[-num_candidates:]
        drafts = row.inputs[count - num_candidates + 1 :].tolist()
        row.num_kept = 1 + next((at for at, draft in enumerate(drafts) if draft != row.tokens[at]), len(drafts))


def stride_of(config: Any, name: str) -> int:
    """The tokens that one row of a component stands for."""
    component = next(each for each in config.family.components if each.name == name)
    return int(config.compress_ratios[component.level]) if component.kind == "compressed" else 1


def one_hot_logits(tokens: Any, vocab_size: int = VOCAB_SIZE) -> torch.Tensor:
    logits = np.zeros((len(tokens), vocab_size), np.float32)
    logits[np.arange(len(tokens)), tokens] = LEAD
    return torch.from_numpy(logits)


def model_folder(config_json: dict[str, Any]) -> str:
    return _folder(json.dumps(config_json))


@cache
def _folder(text: str) -> str:
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(text)
    return folder
