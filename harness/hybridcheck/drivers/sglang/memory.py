"""Where the witness's words lie in the pools that SGLang's model runner has made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.session import Row, State, TargetFault, Words, current_rank
from hybridcheck_reference.config import FREED, TORN, UNWRITTEN
from hybridcheck_reference.weights.witness import V4_WITNESS_LAYOUT, witness_layout

from .v4_pools import RealPool, Slots

FREE = "the free list"
PAGE_KINDS = {"FULL": "kv", "MAMBA": "linear_att_state", "C128": "c128"}


def page_kind_of(component: Any) -> str:
    """Of one of the tree's. In a unified pool, a window's has the name of its sub-pool."""
    return PAGE_KINDS.get(component.name, "swa")


class Paged:
    """A token's words are shared out between the buffers. Where those have room for more, the words are repeated."""

    def __init__(self, buffers: Sequence[torch.Tensor], shape: tuple[int, int], has_heads: bool = True) -> None:
        """`shape` is the layers and the words of a token."""
        # Each rank has all the words. Where ranks share out heads, no copy may take another's for its own.
        # So a later rank inverts its words, which leaves a flipped bit as one flipped bit.
        self._mask = ~0 if has_heads and current_rank() else 0
        self.words = [buffer.flatten(1).view(torch.int32).numpy() for buffer in buffers]
        self.shape, self._share = shape, shape[0] * shape[1] // len(buffers)
        self._num_repeats = self.words[0].shape[1] // self._share

    def read(self, slots: Slots) -> Words:
        repeats = np.stack([each[slots] for each in self.words], 1).reshape(
            len(slots), len(self.words), self._num_repeats, self._share
        )
        rows = np.where(
            (repeats == repeats[:, :, :1]).all((1, 2, 3))[:, None, None], repeats[:, :, 0] ^ self._mask, TORN
        )
        return rows.reshape(-1, *self.shape).swapaxes(0, 1)

    def write(self, slots: Slots, rows: Words) -> None:
        shares = rows.swapaxes(0, 1).reshape(len(slots), len(self.words), -1)
        for index, each in enumerate(self.words):
            each[slots] = np.tile(shares[:, index] ^ self._mask, self._num_repeats)

    def fill(self, slots: Slots | slice, filler: int) -> None:
        for each in self.words:
            each[slots] = filler ^ self._mask


def plain_pool(pool: Any, shape: tuple[int, int]) -> Paged:
    latents = getattr(pool, "kv_buffer", None)
    paged = Paged(latents or [*pool.k_buffer, *pool.v_buffer], shape, has_heads=not latents)
    paged.fill(slice(None), UNWRITTEN)
    return paged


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
        self.table, layout = self.rows.req_to_token.numpy(), witness_layout(config)
        self._shape = layout.kv_layers, layout.kv_words
        self._allocator = runner.token_to_kv_pool_allocator
        self.num_slots = self._allocator.size_full + config.page_size
        self.paged: dict[str, Paged] = {}
        self.v4 = self.states = None
        self.draft_kv: Paged | None = None  # in the same slots as "kv"
        if config.family.is_compressed:
            shapes = {name: (rows.layers, 4 * rows.words) for name, rows in V4_WITNESS_LAYOUT.items()}
            self.v4 = RealPool(config, shapes, self.pool)
        else:
            self.paged["kv"] = self._paged("kv")
            if config.windowed:
                self.paged["window"] = self._paged("window")
        if config.recurrent:
            self.cache = self._state_cache()
            self.states = States(self.cache.conv[0], self.cache.temporal)

    def checked(self, slots: NDArray[Any]) -> Slots:
        if len(slots) and not 0 <= slots.min() <= slots.max() < self.num_slots:
            raise TargetFault("slot-out-of-range", f"a batch has a slot outside the pool of {self.num_slots}")
        return slots.astype(np.int64)

    def places(self, component: str, slots: Slots) -> Slots:
        """Where the slots that a table names lie in that component's buffers."""
        if component != "window":
            return slots
        return np.asarray(self.pool.translate_loc_from_full_to_swa(torch.from_numpy(slots)).numpy(), np.int64)

    def new_places(self, component: str, batch: Any) -> Slots:
        """Where a batch writes."""
        return self.places(component, self.checked(batch.out_cache_loc.numpy()))

    def state_place(self, slot: int) -> int:
        return slot

    def pages_at(self, address: int, size: int) -> Sequence[int]:
        """Those of the first layer of full attention that the bytes lie in."""
        rows = self.v4.views["c4"][0][0] if self.v4 else self.paged["kv"].words[0]
        first, page_bytes = rows.ctypes.data, rows.strides[0] * (1 if self.v4 else self.config.page_size)
        if not first <= address < first + len(rows) * rows.strides[0]:
            return range(0)
        return range((address - first) // page_bytes, -((first - address - size) // page_bytes))

    def allocator_of(self, kind: str) -> Any:
        if kind == "state":
            return self.rows.mamba_allocator
        if kind == "window":
            return self._allocator.swa_attn_allocator
        return getattr(self._allocator, "full_attn_allocator", self._allocator)

    def num_taken(self, kind: str) -> int:
        """In tokens, or in states."""
        allocator = self.allocator_of(kind)
        return int(allocator.size - allocator.available_size())

    def pool_of(self, kind: str) -> tuple[int, dict[str, Slots]]:
        """Its capacity in pages or states, and the owners of those that are not in use. Page 0 is counted as -1."""
        allocator = self.allocator_of(kind)
        if kind == "state":
            return allocator.size, {FREE: allocator.free_slots.numpy() - 1}
        return allocator.size // self.config.page_size, {FREE: allocator.get_all_free_pages().numpy() - 1}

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

    def _paged(self, component: str) -> Paged:
        pool = self.pool.swa_kv_pool if component == "window" else getattr(self.pool, "full_kv_pool", self.pool)
        return plain_pool(pool, self._shape)

    def _state_cache(self) -> Any:
        return self.rows.mamba_pool.mamba_cache


class BatchRow(Row):
    def __init__(self, memory: Memory, row: int, state_slot: int, start: int = 0, *batch: Any) -> None:
        """One that runs is also given its new places by component, its inputs and the number of its candidates."""
        super().__init__(memory.config, start, *batch[1:])
        self.memory, self.row, self.state_slot, self._new_places = memory, row, state_slot, batch[0] if batch else None

    def read(self, component: str, positions: Slots) -> Words:
        places = self._places(component, self.memory.checked(self.memory.table[self.row, positions]), positions)
        if v4 := self.memory.v4:
            return v4.read(component, places).view(np.int32).swapaxes(0, 1)
        return self.memory.paged[component].read(places)

    def write(self, component: str, positions: Slots, rows: Words) -> None:
        assert self._new_places is not None
        if v4 := self.memory.v4:
            places = self._places(component, self._new_places["kv"][positions - self.start], positions)
            v4.write(component, places, np.ascontiguousarray(rows.swapaxes(0, 1)).view(np.uint8))
        else:
            self.memory.paged[component].write(self._new_places[component][positions - self.start], rows)

    def slots(self, end: int) -> bytes:
        return bytes(self.memory.table[self.row, :end])

    def state(self) -> State | None:
        return self.memory.states.read(self.state_slot) if self.memory.states else None

    def _places(self, name: str, slots: Slots, positions: Slots) -> Slots:
        if self.memory.v4:
            return self.memory.v4.locate(name, slots, positions, self.row)
        return self.memory.places(name, slots)
