"""Full attention's keys and values: one row per token and layer, addressed by the token's slot."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.memory import Hardware, Slots, snapshot
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_kernels.witness import Words, rows_at
from hybridcheck_reference.config import FREED, Layout


class FullKV(StateKind):
    page_kind = "kv"
    per_token = True

    def __init__(self, layout: Layout, num_slots: int, hardware: Hardware) -> None:
        self.layout, self.hardware = layout, hardware
        self.spare_slot = num_slots  # where a padded batch writes
        self.rows = hardware.device_words(layout.kv_layers, num_slots + 1, layout.kv_words)

    @cached_property
    def words(self) -> Words:
        return self.hardware.words(self.rows)

    def duplicate(self, source: Slots, target: Slots) -> None:
        self.rows.index_copy_(1, self.hardware.index(target), self.rows.index_select(1, self.hardware.index(source)))

    def poison(self, slots: Slots) -> None:
        self.words[:, self.hardware.words(slots)] = FREED

    def page_words(self, num_tokens: int) -> int:
        return num_tokens * self.layout.kv_layers * self.layout.kv_words

    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        slots = self.hardware.index(sequence.slots[start:end])
        self.hardware.ops.pack_page(self.rows, slots, self._by_token(page)[: end - start])

    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        first = max(start, sequence.position)  # earlier slots may be shared
        slots = self.hardware.index(sequence.slots[first:end])
        self.hardware.ops.unpack_page(self.rows, slots, self._by_token(page)[first - start : end - start])

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        slots = self.hardware.words(sequence.slots[start : sequence.position])
        return {"kv": snapshot(rows_at(self.words, slots)).swapaxes(0, 1)}

    def contents(self, nodes: Iterable[PageNode]) -> Iterator[tuple[str, int, int, Tensor]]:
        return ((node.origin.id, node.start, node.end, self.rows[:, self.hardware.index(node.slots)]) for node in nodes)

    def _by_token(self, page: Tensor) -> Tensor:
        return page.view(-1, self.layout.kv_layers, self.layout.kv_words)
