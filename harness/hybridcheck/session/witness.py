"""The witness as the model of an outside engine, on memory that the engine owns."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.memory import Hardware, snapshot
from hybridcheck_engine.models import Output, Step
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_kernels import load_ops
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import Config
from hybridcheck_reference.weights.witness import witness_layout

Components = dict[str, NDArray[np.int32]]
Recurrent = tuple[Tensor, Tensor] | None


class PoolWitness:
    """All tensors are views of 32-bit words: `kv` is [layer, slot, word], and `recurrent` the window and SSM matrix."""

    def __init__(self, config: Config) -> None:
        self.layout = witness_layout(config)
        self._model = PagedWitness(self.layout, Hardware(torch.device("cpu"), load_ops("torch")))

    def forward(self, tokens: Tensor, slots: Tensor, kv: Tensor, recurrent: Recurrent) -> tuple[int, Components]:
        """Writes the new rows and the state in place. Returns the next token, and the output word as "logits"."""
        output = self._model.forward(Step(tokens, slots, kv, recurrent, 1))
        if recurrent and output.recurrent:
            recurrent[0].copy_(torch.as_tensor(output.recurrent[0][:, -self.layout.conv_columns :]))
            recurrent[1].copy_(torch.as_tensor(output.recurrent[1][:, 0]))
        return output.tokens[0], {"logits": snapshot(output.logits)[:, None]}

    def run(self, tokens: Words, kv: Words, recurrent: tuple[Words, Words], num_candidates: int) -> Output:
        """For an engine whose rows must be gathered first: `kv` has one for each position, and gains the new ones."""
        return self._model.forward(Step(tokens, np.arange(kv.shape[1]), kv, recurrent, num_candidates))


def cells(slots: Tensor, kv: Tensor, recurrent: Recurrent) -> Components:
    components = {"kv": snapshot(kv.index_select(1, slots)).swapaxes(0, 1)}
    if recurrent:
        components |= {"conv": snapshot(recurrent[0]).swapaxes(0, 1), "ssm": snapshot(recurrent[1])[None]}
    return components
