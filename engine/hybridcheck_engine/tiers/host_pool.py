"""Fixed-size pages in host memory, pinned while in use and otherwise replaced in least-recently-used order."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.memory import Hardware, SlotAllocator
from hybridcheck_reference.config import FREED, UNWRITTEN, Config
from hybridcheck_reference.events import Entry, Pool


@dataclass(eq=False)
class HostPage:
    pool: "HostPool"
    key: bytes
    slot: int
    start: int
    end: int
    origin: str
    ready: bool = False
    num_pins: int = 0

    @cached_property
    def name(self) -> str:
        return f"host page [{self.start}, {self.end}) of {self.origin}"

    @property
    def buffers(self) -> list[memoryview]:
        return [tensor.numpy().data.cast("B") for tensor in self.pool.tensors(self.slot)]

    def parts(self) -> list[tuple[StateKind, list[Tensor]]]:
        return [(kind, [buffer[self.slot] for buffer in buffers]) for kind, buffers in self.pool.buffers.items()]


class HostPool:
    """A page is a row of each of the kinds' buffers. Storage keeps the same bytes, end to end."""

    def __init__(self, kinds: list[StateKind], config: Config, hardware: Hardware) -> None:
        self.kinds, self.page_kind = kinds, kinds[0].page_kind
        self.buffers = {
            kind: [hardware.host_words(config.host_pages, words) for words in kind.host_words(config.big_page_tokens)]
            for kind in kinds
        }
        self.allocator = SlotAllocator(kinds[0].host_pool_name, config.host_pages)
        self.pages: dict[bytes, HostPage] = {}
        self._unpinned: dict[HostPage, None] = {}  # oldest first

    def tensors(self, slot: int) -> list[Tensor]:
        return [buffer[slot] for buffers in self.buffers.values() for buffer in buffers]

    def is_ready(self, key: bytes) -> bool:
        return key in self.pages and self.pages[key].ready

    def pin(self, key: bytes, start: int, end: int, origin: str) -> HostPage | None:
        """None if there is no room. A new page is not ready."""
        if key not in self.pages:
            if not self.allocator.num_free:
                if not self._unpinned:
                    return None
                self._drop(next(iter(self._unpinned)))
            self.pages[key] = HostPage(self, key, self.allocator.allocate_one(), start, end, origin)
            self._fill(self.pages[key], UNWRITTEN)  # or a tail's padding would depend on its slot
        page = self.pages[key]
        page.num_pins += 1
        self._unpinned.pop(page, None)
        return page

    def unpin(self, page: HostPage) -> None:
        page.num_pins -= 1
        if not page.num_pins:
            self._unpinned[page] = None
            if not page.ready:
                self._drop(page)

    def flush(self) -> None:
        for page in list(self._unpinned):
            self._drop(page)

    def ledger(self) -> Pool:
        return self.allocator.ledger({page.name: [page.slot] for page in self.pages.values()})

    def entries(self) -> Iterable[Entry]:
        return (Entry("host", p.origin, p.start, p.end, p.ready, self.page_kind) for p in self.pages.values())

    def _drop(self, page: HostPage) -> None:
        del self.pages[page.key], self._unpinned[page]
        self._fill(page, FREED)
        self.allocator.free(page.slot)

    def _fill(self, page: HostPage, word: int) -> None:
        for tensor in self.tensors(page.slot):
            tensor.fill_(word)
