"""The witness on an adapter's memory: all that it knows of earlier tokens, it reads through the adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.adapter import Adapter, Bytes, CacheAdapter, V4Adapter
from hybridcheck.targets.toolkit.witness import Components, PoolWitness, Recurrent, cells
from hybridcheck_engine.memory import Hardware, snapshot
from hybridcheck_engine.models import RowStep
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_kernels import load_ops
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import Config, DeepseekV4Config
from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT


class AdapterWitness(ABC):
    @abstractmethod
    def forward(self, request: str, tokens: list[int], start: int) -> tuple[int, Components]:
        """Runs `tokens` from position `start` on. Returns the next token, and the output word as "logits"."""

    @abstractmethod
    def cells(self, request: str, start: int, end: int) -> Components:
        """What tokens [start, end) left that the next could read."""


class KVAdapterWitness(AdapterWitness):
    _attended: Tensor

    def __init__(self, cache: CacheAdapter, config: Config) -> None:
        self.cache, self.witness = cache, PoolWitness(config)
        layout = self.witness.layout
        self._window_words = layout.linear_layers * layout.conv_columns * layout.conv_words
        self._state_words = self._window_words + layout.linear_layers * layout.ssm_words
        cache.reset(config, 4 * layout.kv_layers * layout.kv_words, 4 * self._state_words)

    def forward(self, request: str, tokens: list[int], start: int) -> tuple[int, Components]:
        kv, recurrent = self._read(request, start)
        self._attended = kv
        kv = torch.cat([kv, kv.new_empty(len(kv), len(tokens), kv.shape[2])], dim=1)
        output = self.witness.forward(torch.tensor(tokens), torch.arange(kv.shape[1]), kv, recurrent)
        self.cache.write(request, start, _bytes(kv[:, start:].transpose(0, 1).flatten(1)))
        if recurrent:
            self.cache.write_state(request, _bytes(torch.cat([part.flatten() for part in recurrent])))
        return output

    def cells(self, request: str, start: int, end: int) -> Components:
        """With the earlier rows too, if they are no longer what the forward pass has just read."""
        kv, recurrent = self._read(request, end)
        is_same = not start or torch.equal(kv[:, :start], self._attended)
        return cells(torch.arange(start * is_same, end), kv, recurrent)

    def _read(self, request: str, end: int) -> tuple[Tensor, Recurrent]:
        layout = self.witness.layout
        content = self.cache.read(request, end) if end else np.empty(0, np.uint8)
        kv = _words(content, "read", end, layout.kv_layers, layout.kv_words).transpose(0, 1)
        if not self._state_words:
            return kv, None
        state = _words(self.cache.read_state(request), "read_state", self._state_words)
        window, ssm = state.tensor_split([self._window_words])
        return kv, (window.view(layout.linear_layers, layout.conv_columns, -1), ssm.view(layout.linear_layers, -1))


class V4AdapterWitness(AdapterWitness):
    def __init__(self, cache: V4Adapter, config: DeepseekV4Config) -> None:
        self.cache, self.config = cache, config
        self.witness = PagedV4Witness(config, Hardware(torch.device("cpu"), load_ops("torch")))
        cache.reset(config, {name: (rows.layers, 4 * rows.words) for name, rows in V4_WITNESS_LAYOUT.items()})

    def forward(self, request: str, tokens: list[int], start: int) -> tuple[int, Components]:
        output = self.witness.forward(RowStep(torch.tensor(tokens), start, _Rows(self.cache, request), 1))
        return output.tokens[0], {"logits": snapshot(output.logits)[:, None]}

    def cells(self, request: str, start: int, end: int) -> Components:
        rows, config = _Rows(self.cache, request), self.config
        spans = {component.name: config.live_rows(component, start, end) for component in config.family.components}
        return {
            name: rows.read_words(name, span.start, span.stop).swapaxes(0, 1) for name, span in spans.items() if span
        }


def witness_on(cache: Adapter, config: Config) -> AdapterWitness:
    """Resets the cache."""
    if config.windowed:
        return V4AdapterWitness(cast(V4Adapter, cache), cast(DeepseekV4Config, config))
    return KVAdapterWitness(cast(CacheAdapter, cache), config)


@dataclass
class _Rows:
    cache: V4Adapter
    request: str

    def read_words(self, name: str, start: int, end: int) -> Words:
        content = self.cache.read(self.request, name, start, end) if start < end else np.empty(0, np.uint8)
        layout = V4_WITNESS_LAYOUT[name]
        return _words(content, "read", end - start, layout.layers, layout.words).numpy().swapaxes(0, 1)

    def write_words(self, name: str, start: int, rows: Words) -> None:
        self.cache.write(self.request, name, start, np.ascontiguousarray(rows.swapaxes(0, 1)).view(np.uint8))


def _bytes(words: Tensor) -> Bytes:
    return words.contiguous().numpy().view(np.uint8)


def _words(content: Bytes, method: str, *shape: int) -> Tensor:
    try:
        flat, due = np.array(content, order="C").reshape(-1), 4 * int(np.prod(shape))
    except (TypeError, ValueError):
        flat = np.array([None])
    if flat.dtype.hasobject:
        raise TargetFault(f"{method}-type", f"the adapter's `{method}` gave a {type(content).__name__}, not an array")
    if flat.nbytes != due:
        raise TargetFault(f"{method}-size", f"the adapter's `{method}` gave {flat.nbytes} bytes, and {due} are due")
    return torch.from_numpy(flat.view(np.int32).reshape(shape))
