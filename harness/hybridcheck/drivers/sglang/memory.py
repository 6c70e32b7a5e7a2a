"""Where the witness's words lie in the pools that SGLang's model runner has made."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.session import Row, State, TargetFault, Words
from hybridcheck_reference.config import FREED, UNWRITTEN
from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT, witness_layout

from .v4_pools import RealPool, Slots, as_bytes


class Paged:
    """A token's words are shared out between the buffers, which they fill exactly."""

    def __init__(self, pool: Any, num_layers: int) -> None:
        buffers = getattr(pool, "kv_buffer", None) or [*pool.k_buffer, *pool.v_buffer]
        self.words = [as_bytes(buffer).view(np.int32) for buffer in buffers]
        self._num_layers, self.width = num_layers, len(buffers) * self.words[0].shape[1] // num_layers
        self.fill(slice(None), UNWRITTEN)

    def read(self, slots: Slots) -> Words:
        rows = np.concatenate([each.take(slots, 0) for each in self.words], 1)
        return rows.reshape(-1, self._num_layers, self.width).swapaxes(0, 1)

    def write(self, slots: Slots, rows: Words) -> None:
        shares = rows.swapaxes(0, 1).reshape(len(slots), len(self.words), -1)
        for index, each in enumerate(self.words):
            each[slots] = shares[:, index]

    def fill(self, slots: Slots | slice, filler: int) -> None:
        for each in self.words:
            each[slots] = filler


class States:
    """Views of recurrent states. The first index is the layer, and the middle ones are the pool's own."""

    def __init__(self, conv: torch.Tensor, ssm: torch.Tensor) -> None:
        self.conv: Any = conv.view(torch.int16).numpy().swapaxes(-1, -2)  # [layer, ..., column, half a word]
        self.ssm: Any = ssm.flatten(-3).view(torch.int32).numpy()

    def read(self, *place: int) -> tuple[Words, Words]:
        return self.conv[:, *place].copy().view(np.int32), self.ssm[:, *place].copy()

    def write(self, place: tuple[int, ...], conv: Words, ssm: Words) -> None:
        self.conv[:, *place], self.ssm[:, *place] = np.ascontiguousarray(conv).view(np.int16), ssm

    def fill(self, slots: Slots, filler: int) -> None:
        self.conv[:, slots] = np.full(self.conv.shape[-1] // 2, filler, np.int32).view(np.int16)
        self.ssm[:, slots] = filler


class Memory:
    def __init__(self, runner: Any, config: Any) -> None:
        self.config, self.pool, self.rows = config, runner.token_to_kv_pool, runner.req_to_token_pool
        self.table, num_layers = self.rows.req_to_token.numpy(), witness_layout(config).kv_layers
        self.num_slots = runner.token_to_kv_pool_allocator.size_full + config.page_size
        self.paged: dict[str, Paged] = {}
        self.v4 = self.states = None
        self.draft_kv: Paged | None = None  # in the same slots as "kv"
        if config.family.is_compressed:
            shapes = {name: (rows.layers, 4 * rows.words) for name, rows in V4_WITNESS_LAYOUT.items()}
            self.v4 = RealPool(config, shapes, self.pool)
        else:
            self.paged["kv"] = Paged(getattr(self.pool, "full_kv_pool", self.pool), num_layers)
            if config.windowed:
                self.paged["window"] = Paged(self.pool.swa_kv_pool, num_layers)
        if config.recurrent:
            self.cache = self.rows.mamba_pool.mamba_cache
            self.states = States(self.cache.conv[0], self.cache.temporal)

    def checked(self, slots: NDArray[Any]) -> Slots:
        if len(slots) and not 0 <= slots.min() <= slots.max() < self.num_slots:
            raise TargetFault("slot-out-of-range", f"a batch has a slot outside the pool of {self.num_slots}")
        return slots.astype(np.int64)

    def window_slots(self, slots: Slots) -> Slots:
        return np.asarray(self.pool.translate_loc_from_full_to_swa(torch.from_numpy(slots)).numpy(), np.int64)

    def pages_at(self, address: int, size: int) -> range:
        """Those of the first layer of full attention that the bytes lie in."""
        rows = self.v4.views["c4"][0][0] if self.v4 else self.paged["kv"].words[0]
        first, page_bytes = rows.ctypes.data, rows.strides[0] * (1 if self.v4 else self.config.page_size)
        if not first <= address < first + len(rows) * rows.strides[0]:
            return range(0)
        return range((address - first) // page_bytes, -((first - address - size) // page_bytes))

    def poison(self, kind: str, pages: Slots) -> None:
        """Or stale bytes could pass for restored ones."""
        slots = (pages[:, None] * self.config.page_size + np.arange(self.config.page_size)).ravel()
        if kind == "state" and self.states:
            self.states.fill(pages, FREED)
        elif self.v4:
            self.v4.poison(*((pages, pages[:0]) if kind == "kv" else (pages[:0], pages)))
        else:
            self.paged[kind].fill(slots, FREED)
        if kind == "kv" and self.draft_kv:
            self.draft_kv.fill(slots, FREED)


class BatchRow(Row):
    def __init__(self, memory: Memory, row: int, state_slot: int, start: int = 0, *batch: Any) -> None:
        """One that runs is also given its new slots, its inputs and the number of its candidates."""
        super().__init__(memory.config, start, *batch[1:])
        self.memory, self.row, self.state_slot, self._new_slots = memory, row, state_slot, batch[0] if batch else None

    def read(self, component: str, positions: Slots) -> Words:
        places = self._places(component, self.memory.checked(self.memory.table[self.row, positions]), positions)
        if v4 := self.memory.v4:
            return v4.read(component, places).view(np.int32).swapaxes(0, 1)
        return self.memory.paged[component].read(places)

    def write(self, component: str, positions: Slots, rows: Words) -> None:
        assert self._new_slots is not None
        places = self._places(component, self._new_slots[positions - self.start], positions)
        if v4 := self.memory.v4:
            v4.write(component, places, np.ascontiguousarray(rows.swapaxes(0, 1)).view(np.uint8))
        else:
            self.memory.paged[component].write(places, rows)

    def slots(self, end: int) -> bytes:
        return bytes(self.memory.table[self.row, :end])

    def state(self) -> State | None:
        return self.memory.states.read(self.state_slot) if self.memory.states else None

    def _places(self, name: str, slots: Slots, positions: Slots) -> Slots:
        if self.memory.v4:
            return self.memory.v4.locate(name, slots, positions, self.row)
        return self.memory.window_slots(slots) if name == "window" else slots
