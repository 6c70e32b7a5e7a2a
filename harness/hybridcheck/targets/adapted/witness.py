"""The witness on an adapter's memory: all that it knows of earlier tokens, it reads through the adapter."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.adapter import Adapter, Bytes, CacheAdapter, V4Adapter
from hybridcheck.session.witness import Components
from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, RowStep, Step
from hybridcheck_engine.models.v4_witness import PagedV4Witness
from hybridcheck_engine.models.witness import PagedWitness
from hybridcheck_kernels import load_ops
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import Config, DeepseekV4Config, Layout
from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT, witness_layout

Array = NDArray[np.int32]


class AdapterWitness(ABC):
    @abstractmethod
    def forward(self, request: str, inputs: NDArray[np.int64], start: int, num_drafts: int) -> Output:
        """Runs `inputs` from position `start` on. The last `num_drafts` of them may yet be rejected."""

    @abstractmethod
    def cells(self, request: str, start: int, end: int) -> Components:
        """What tokens [start, end) left that the next could read."""


class KVAdapterWitness(AdapterWitness):
    def __init__(self, cache: CacheAdapter, config: Config) -> None:
        self.cache, self.config, self.layout = cache, config, witness_layout(config)
        self.model = PagedWitness(self.layout, _cpu())
        self._shapes = config.state_shapes
        self._attended = np.empty(0, np.int32)
        cache.reset(config, 4 * self.layout.kv_layers * self.layout.kv_words, 4 * sum(map(prod, self._shapes)))

    def forward(self, request: str, inputs: NDArray[np.int64], start: int, num_drafts: int) -> Output:
        self._attended, recurrent = self._read(request, start)
        kv = np.pad(self._attended, ((0, 0), (0, len(inputs)), (0, 0)))
        window = _WindowRows(self.cache, request, self.layout) if self.config.windowed else None
        output = self.model.forward(Step(inputs, np.arange(kv.shape[1]), kv, recurrent, 1 + num_drafts, window))
        self.cache.write(request, start, _bytes(kv[:, start:]).reshape(len(inputs), -1))
        if output.recurrent:
            states = np.stack([self._state(*output.recurrent, back) for back in range(num_drafts, -1, -1)])
            if num_drafts:
                self.cache.write_draft_states(request, states)
            else:
                self.cache.write_state(request, states[0])
        return output

    def cells(self, request: str, start: int, end: int) -> Components:
        """With the earlier rows too, if they are no longer what the forward pass has just read."""
        kv, recurrent = self._read(request, end)
        is_same = not start or np.array_equal(kv[:, :start], self._attended)
        cells = {"kv": (kv[:, start:] if is_same else kv).swapaxes(0, 1)}
        if recurrent:
            cells |= {"conv": recurrent[0].swapaxes(0, 1), "ssm": recurrent[1][None]}
        if (first := max(start, end - self.layout.sliding_window + 1)) < end:  # never without a window
            rows = _WindowRows(self.cache, request, self.layout)
            cells["window"] = rows.read_words("window", first, end).swapaxes(0, 1)
        return cells

    def _read(self, request: str, end: int) -> tuple[Array, tuple[Array, Array] | None]:
        content = self.cache.read(request, end) if end else np.empty(0, np.uint8)
        kv = _words(content, "read", end, self.layout.kv_layers, self.layout.kv_words).swapaxes(0, 1)
        if not self._shapes:
            return kv, None
        *ends, size = accumulate(map(prod, self._shapes))
        arrays = np.split(_words(self.cache.read_state(request), "read_state", size), ends)
        *windows, ssm = map(np.reshape, arrays, self._shapes)
        return kv, (np.concatenate(windows, 2), ssm)

    def _state(self, columns: Words, states: Words, back: int) -> Bytes:
        """As it was `back` positions before the last: each array of `config.state_shapes` in turn."""
        window = np.asarray(columns)[:, : -back or None][:, -self.layout.conv_columns :]
        windows = np.split(window, [*accumulate(self.config.conv_words[:-1])], 2)
        return np.concatenate([*windows, np.asarray(states)[:, -1 - back]], None).view(np.uint8)


class V4AdapterWitness(AdapterWitness):
    def __init__(self, cache: V4Adapter, config: DeepseekV4Config) -> None:
        self.cache, self.config = cache, config
        self.model = PagedV4Witness(config, _cpu())
        cache.reset(config, {name: (rows.layers, 4 * rows.words) for name, rows in V4_WITNESS_LAYOUT.items()})

    def forward(self, request: str, inputs: NDArray[np.int64], start: int, num_drafts: int) -> Output:
        return self.model.forward(RowStep(inputs, start, _Rows(self.cache, request), 1 + num_drafts))

    def cells(self, request: str, start: int, end: int) -> Components:
        rows, config = _Rows(self.cache, request), self.config
        spans = {component.name: config.live_rows(component, start, end) for component in config.family.components}
        return {
            name: rows.read_words(name, span.start, span.stop).swapaxes(0, 1) for name, span in spans.items() if span
        }


def witness_on(cache: Adapter, config: Config) -> AdapterWitness:
    """Resets the cache."""
    if config.family.is_compressed:
        return V4AdapterWitness(cast(V4Adapter, cache), cast(DeepseekV4Config, config))
    return KVAdapterWitness(cast(CacheAdapter, cache), config)


@dataclass
class _Rows:
    cache: V4Adapter
    request: str

    def read_words(self, name: str, start: int, end: int) -> Array:
        content = self.cache.read(self.request, name, start, end) if start < end else np.empty(0, np.uint8)
        layout = V4_WITNESS_LAYOUT[name]
        return _words(content, "read", end - start, layout.layers, layout.words).swapaxes(0, 1)

    def write_words(self, name: str, start: int, rows: Words) -> None:
        self.cache.write(self.request, name, start, _bytes(rows))


@dataclass
class _WindowRows:
    cache: CacheAdapter
    request: str
    layout: Layout

    def read_words(self, name: str, start: int, end: int) -> Array:
        content = self.cache.read_window(self.request, start, end)
        return _words(content, "read_window", end - start, self.layout.kv_layers, self.layout.kv_words).swapaxes(0, 1)

    def write_words(self, name: str, start: int, rows: Words) -> None:
        self.cache.write_window(self.request, start, _bytes(rows).reshape(rows.shape[1], -1))


def _cpu() -> Hardware:
    return Hardware(torch.device("cpu"), load_ops("torch"))


def _bytes(words: Words) -> Bytes:
    """[row, layer, byte] from [layer, row, word]."""
    return np.ascontiguousarray(words.swapaxes(0, 1)).view(np.uint8)


def _words(content: Bytes, method: str, *shape: int) -> Array:
    try:
        flat, expected = np.array(content, order="C").reshape(-1), 4 * prod(shape)
    except (TypeError, ValueError):
        flat = np.array([None])
    if flat.dtype.hasobject:
        raise TargetFault(f"{method}-type", f"the adapter's `{method}` gave a {type(content).__name__}, not an array")
    if flat.nbytes != expected:
        raise TargetFault(f"{method}-size", f"the adapter's `{method}` gave {flat.nbytes} bytes instead of {expected}")
    return flat.view(np.int32).reshape(shape)
