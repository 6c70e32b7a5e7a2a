"""Fixed-size records in host memory, pinned while in use and otherwise replaced in least-recently-used order."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from hybridcheck_engine.memory import SlotAllocator
from hybridcheck_engine.sequence import Sequence
from hybridcheck_reference.config import FREED, UNWRITTEN
from hybridcheck_reference.events import Entry, Pool, Tally


@dataclass(eq=False)
class HostPage:
    key: bytes
    slot: int
    start: int
    end: int
    origin: str
    ready: bool = False
    num_pins: int = 0

    @property
    def name(self) -> str:
        return f"host page [{self.start}, {self.end}) of {self.origin}"


class HostPool:
    def __init__(self, records: Tensor) -> None:
        self.records = records
        self.allocator = SlotAllocator("host pages", len(records))
        self.pages: dict[bytes, HostPage] = {}
        self._unpinned: dict[HostPage, None] = {}  # oldest first

    def is_ready(self, key: bytes) -> bool:
        return key in self.pages and self.pages[key].ready

    def pin(self, sequence: Sequence, spans: Iterable[tuple[int, int]]) -> list[HostPage]:
        """The sequence's pages for as many leading spans as fit. New ones are not ready."""
        pinned = []
        for start, end in spans:
            key = sequence.keys[end]
            if key not in self.pages:
                if not self.allocator.num_free:
                    if not self._unpinned:
                        break
                    self._drop(next(iter(self._unpinned)))
                self.pages[key] = HostPage(key, self.allocator.allocate_one(), start, end, sequence.id)
                self.records[self.pages[key].slot].fill_(UNWRITTEN)  # or a tail's padding would depend on its slot
            page = self.pages[key]
            page.num_pins += 1
            self._unpinned.pop(page, None)
            pinned.append(page)
        return pinned

    def unpin(self, pages: list[HostPage]) -> None:
        for page in pages:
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

    def tallies(self, pins: Iterable[HostPage]) -> list[Tally]:
        counted = Counter(pins)
        return [Tally(f"references to {page.name}", page.num_pins, counted[page]) for page in self.pages.values()]

    def entries(self) -> list[Entry]:
        return [Entry("host", page.origin, page.start, page.end, page.ready) for page in self.pages.values()]

    def _drop(self, page: HostPage) -> None:
        del self.pages[page.key], self._unpinned[page]
        self.records[page.slot].fill_(FREED)
        self.allocator.free(page.slot)
