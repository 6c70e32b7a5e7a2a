"""State in pages of rows: one component or several, whose pages are allocated, moved and freed together."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.memory import Hardware, Slots, snapshot
from hybridcheck_engine.paged_rows import PagedRows
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_kernels import Ops
from hybridcheck_kernels.fp8 import Format
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import FREED, Config, RowShape


class RowKind(StateKind):
    def __init__(
        self,
        config: Config,
        layout: dict[str, RowShape],
        rows_per_page: dict[str, int],
        num_pages: int,
        hardware: Hardware,
    ) -> None:
        self.page_tokens, self.hardware = config.page_tokens, hardware
        self.pools = {name: PagedRows(layout[name], rows, num_pages, hardware) for name, rows in rows_per_page.items()}
        self._views = {
            name: (hardware.words(pool.data), hardware.words(pool.scales)) for name, pool in self.pools.items()
        }
        self._whole_pages = [hardware.words(pool.words) for pool in self.pools.values()]
        self._page_words = [len(pool.words) * pool.page_words for pool in self.pools.values()]

    @abstractmethod
    def locate(self, name: str, sequence: Sequence, start: int, end: int) -> tuple[Slots, Slots]:
        """The page and the offset of each of the component's rows [start, end)."""

    @abstractmethod
    def pages(self, sequence: Sequence, start: int, end: int) -> ArrayLike:
        """The pages that hold tokens [start, end)."""

    @abstractmethod
    def live_rows(self, name: str, sequence: Sequence, start: int) -> tuple[int, int]:
        """The rows that tokens [start, sequence.position) made, less those that are gone again."""

    def page_of(self, node: PageNode) -> int:
        raise NotImplementedError

    def read(self, name: str, sequence: Sequence, start: int, end: int, layers: slice = slice(None)) -> Words:
        (data, scales), places = self._views[name], map(self.hardware.words, self.locate(name, sequence, start, end))
        return self.hardware.ops.gather_rows(data[layers], scales[layers], *places)

    def write(self, name: str, sequence: Sequence, start: int, rows: Words, layers: slice = slice(None)) -> None:
        (data, scales), words, size = self._views[name], self.hardware.words, self.pools[name].rows_per_page
        pages, offsets = self.locate(name, sequence, start, start + rows.shape[1])
        if len(pages) > size and name.endswith("_ring"):  # the last write to each place wins
            kept = np.fromiter(
                {place: i for i, place in enumerate((pages * size + offsets).tolist())}.values(), np.int64
            )
            pages, offsets, rows = pages[kept], offsets[kept], rows[:, words(kept)]
        self.hardware.ops.scatter_rows(data[layers], scales[layers], words(pages), words(offsets), rows)

    def page_words(self, num_tokens: int) -> int:
        return max(1, -(-num_tokens // self.page_tokens)) * sum(self._page_words)

    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        for arguments in self._copies(self.pages(sequence, start, end), page):
            self.hardware.ops.pack_page(*arguments)

    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        for arguments in self._copies(self.pages(sequence, start, end), page):
            self.hardware.ops.unpack_page(*arguments)

    def to_host(self, node: PageNode, tensors: list[Tensor]) -> None:
        for arguments in self._copies([self.page_of(node)], *tensors):
            self.hardware.ops.pack_page(*arguments)

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        spans = {name: self.live_rows(name, sequence, start) for name in self.pools}
        return {
            name: snapshot(self.read(name, sequence, first, last)).swapaxes(0, 1)
            for name, (first, last) in spans.items()
            if first < last
        }

    def contents(self, nodes: Iterable[PageNode]) -> Iterator[tuple[str, int, int, Tensor]]:
        if not self.is_cached:
            return
        for node in filter(self.has, nodes):
            words = [pool.words[:, self.page_of(node)].flatten() for pool in self.pools.values()]
            yield node.origin.id, node.start, node.end, torch.cat(words)

    def poison_pages(self, pages: ArrayLike) -> None:
        index = self.hardware.words(np.asarray(pages))
        for words in self._whole_pages:
            words[:, index] = FREED

    def _copies(self, pages: ArrayLike, record: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """A record is [page, component, layer, word]."""
        index = self.hardware.index(pages)
        parts = record.view(len(index), -1).split_with_sizes(self._page_words, dim=1)
        return [
            (pool.words, index, part.view(len(index), -1, pool.page_words))
            for pool, part in zip(self.pools.values(), parts, strict=True)
        ]


class SequenceRows:
    """One request's rows of every component, as a model sees them."""

    def __init__(self, kind_of: dict[str, RowKind], sequence: Sequence) -> None:
        self._kind_of, self._sequence = kind_of, sequence

    @property
    def ops(self) -> Ops:
        return self._kind_of["window"].hardware.ops

    def read(self, name: str, start: int, end: int, layers: slice = slice(None)) -> Tensor:
        rows = torch.as_tensor(self._kind_of[name].read(name, self._sequence, start, end, layers))
        return rows.clone(memory_format=torch.contiguous_format)  # an empty array has no strides to view it by

    def read_words(self, name: str, start: int, end: int) -> Words:
        return self._kind_of[name].read(name, self._sequence, start, end)

    def write_words(self, name: str, start: int, rows: Words) -> None:
        self._kind_of[name].write(name, self._sequence, start, rows)

    def write(self, name: str, start: int, rows: Tensor, layers: slice = slice(None)) -> None:
        kind = self._kind_of[name]
        kind.write(name, self._sequence, start, kind.hardware.words(rows), layers)

    def load(self, name: str, layer: int, start: int, end: int, form: Format) -> Tensor:
        return self._kind_of[name].hardware.ops.load_fp8(*self._place(name, layer, start, end), form)

    def store(self, name: str, layer: int, start: int, form: Format, values: Tensor) -> None:
        place = self._place(name, layer, start, start + len(values))
        self._kind_of[name].hardware.ops.store_fp8(*place, form, values.float())

    def _place(self, name: str, layer: int, start: int, end: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        kind = self._kind_of[name]
        pages, offsets = map(kind.hardware.index, kind.locate(name, self._sequence, start, end))
        return kind.pools[name].data[layer], kind.pools[name].scales[layer], pages, offsets
