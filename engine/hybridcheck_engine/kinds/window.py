"""Sliding-window pages. A node that has none is a tombstone. In DeepSeek-V4 each has two C4 rings too."""

from collections import Counter
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from hybridcheck_engine.kinds.base import Copying
from hybridcheck_engine.kinds.rows import RowKind
from hybridcheck_engine.memory import Hardware, SlotAllocator, Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import RowShape, WindowConfig
from hybridcheck_reference.events import Entry, Pool, Tally


class Window(RowKind):
    """A page lives while a node owns it or someone refers to it, and can be evicted while only a node does."""

    page_kind = "swa"
    per_token = False
    has_own_pool = True
    host_pool_name = "host window pages"

    def __init__(
        self, config: WindowConfig, layout: dict[str, RowShape], hardware: Hardware, *, is_cached: bool, ratio: int = 0
    ) -> None:
        """`ratio` is that of the rings' compressor, if there are rings."""
        self._ratio, page = ratio, config.page_tokens
        ring_rows = 2 * ratio + config.mtp_step  # or a rejected draft could overwrite a row still needed
        rows = {"window": page} | dict.fromkeys(("c4_ring", "key_ring") if ratio else (), ring_rows)
        super().__init__(config, layout, rows, config.num_window_pages, hardware)
        self.is_cached = is_cached
        self._kept_tokens = max(config.sliding_window, page)
        self._kept_pages = self._pages_for(self._kept_tokens)
        self._peak_pages = self._kept_pages + 1 + self._pages_for(config.chunk_tokens)
        self._allocator = SlotAllocator("window pages", config.num_window_pages)
        self._in_tree: dict[PageNode, int] = {}  # least recently used first
        self._owned: set[int] = set()  # the same pages
        self._references: Counter[int] = Counter()
        self._tables: dict[Sequence, dict[int, int]] = {}  # by the page's number in the sequence
        self._first: dict[Sequence, int] = {}  # the first page that is not retired
        self._pinned: list[int] = []

    # The tree

    def has(self, node: PageNode) -> bool:
        return node in self._in_tree

    def first_needed(self, end: int) -> int:
        return max(0, end - self._kept_pages * self.page_tokens)

    def can_resume(self, node: PageNode) -> bool:
        first = self.first_needed(node.end)
        while self.has(node) and node.parent and node.start > first:
            node = node.parent
        return self.has(node)

    def resume(self, sequence: Sequence, node: PageNode | None) -> None:
        self._tables[sequence] = {}
        self.skip_to(sequence, node.end if node else 0)

    def skip_to(self, sequence: Sequence, position: int) -> None:
        self._retire(sequence, self._tail_page(position))
        for node in sequence.path[self._first[sequence] :]:
            if self.has(node):
                self._use(sequence, node)

    def slide(self, sequence: Sequence, position: int) -> None:
        self._retire(sequence, max(self._first[sequence], position // self.page_tokens - self._kept_pages))

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        return self._tail_page(position) >= self._first[sequence]

    def publish(self, sequence: Sequence, node: PageNode) -> None:
        page = self._tables[sequence].get(node.start // self.page_tokens)
        if self.is_cached and page is not None:
            self._owned.add(self._in_tree.setdefault(node, page))
            self._use(sequence, node)

    def release(self, sequence: Sequence) -> None:
        self._first.pop(sequence, None)
        for page in self._tables.pop(sequence, {}).values():
            self._let_go(page)

    def evict(self, node: PageNode) -> None:
        if self.has(node):
            self.before_eviction(self, node)
            page = self._in_tree.pop(node)
            self._owned.remove(page)
            self._free(page)

    def pin(self, node: PageNode) -> None:
        self._pinned.append(self._in_tree[node])
        self._references[self._in_tree[node]] += 1

    def unpin(self, node: PageNode) -> None:
        self._pinned.remove(self._in_tree[node])
        self._let_go(self._in_tree[node])

    # The pool

    def supply(self) -> int:
        return self._allocator.capacity - len(self._references)

    def demand(self, sequence: Sequence, end: int) -> int:
        return self._pages_for(end) - self._pages_for(len(sequence.slots))

    def peak_demand(self, sequence: Sequence) -> int:
        most = min(self._peak_pages, self._pages_for(sequence.num_tokens))
        return max(0, most - len(self._tables.get(sequence, ())))

    def extend(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        for number in range(self._first[sequence], self._pages_for(len(sequence.slots))):
            if number not in table:
                if not self._allocator.num_free:
                    self.evict(next(node for node, page in self._in_tree.items() if page not in self._references))
                table[number] = self._allocator.allocate_one()
                self._references[table[number]] += 1

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        table = self._tables[sequence]
        for number in [number for number in table if number >= self._pages_for(sequence.position)]:
            self._let_go(table.pop(number))

    # Rows and pages

    def locate(self, name: str, sequence: Sequence, start: int, end: int) -> tuple[Slots, Slots]:
        first, offset = divmod(start, self.page_tokens)
        if 0 < end - start <= self.page_tokens - offset:  # as most are, and it is half the cost
            offsets = np.arange(offset, offset + end - start) % self.pools[name].rows_per_page
            return np.array([self._tables[sequence][first]] * (end - start)), offsets
        numbers, offsets = divmod(np.arange(start, end), self.page_tokens)
        pages = np.asarray(self.pages(sequence, start, end), np.int64)[numbers - first]
        return pages, offsets % self.pools[name].rows_per_page

    def pages(self, sequence: Sequence, start: int, end: int) -> ArrayLike:
        return [self._tables[sequence][number] for number in range(start // self.page_tokens, self._pages_for(end))]

    def live_rows(self, name: str, sequence: Sequence, start: int) -> tuple[int, int]:
        end = sequence.position
        first = self._first[sequence] * self.page_tokens if name == "window" else (end // self._ratio - 1) * self._ratio
        return max(start, first), end

    def page_of(self, node: PageNode) -> int:
        return self._in_tree[node]

    def last_pages(self, num_tokens: int) -> list[tuple[int, int]]:
        return [(self._tail_page(num_tokens - 1) * self.page_tokens, num_tokens)]

    # Inspection

    def ledgers(self, copying: Copying) -> list[Pool]:
        owners: dict[str, ArrayLike] = {
            node.owner(page in self._references): [page] for node, page in self._in_tree.items()
        }
        for sequence, table in self._tables.items():
            owners[f"request {sequence.id}"] = np.array([p for p in table.values() if p not in self._owned], np.int64)
        readers: dict[str, ArrayLike] = {
            f"request {each.id}": [*table.values()] for each, table in self._tables.items()
        }
        for name, parts in copying.items():
            readers[name] = [self._in_tree[node] for kind, node in parts if kind is self and self.has(node)]
        return [self._allocator.ledger(owners, readers)]

    def tallies(self) -> list[Tally]:
        counted = Counter(chain(self._pinned, *(table.values() for table in self._tables.values())))
        pages = counted | self._references
        return [Tally(f"references to window page [{page}]", self._references[page], counted[page]) for page in pages]

    def entries(self) -> list[Entry]:
        return [Entry("device", node.origin.id, node.start, node.end, True, self.page_kind) for node in self._in_tree]

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def _tail_page(self, position: int) -> int:
        return max(0, position - self._kept_tokens) // self.page_tokens

    def _retire(self, sequence: Sequence, first: int) -> None:
        table, self._first[sequence] = self._tables[sequence], first
        for number in [number for number in table if number < first]:
            self._let_go(table.pop(number))

    def _use(self, sequence: Sequence, node: PageNode) -> None:
        """Points the sequence at the node's page, in place of any copy of its own."""
        page = self._in_tree[node] = self._in_tree.pop(node)
        table, number = self._tables[sequence], node.start // self.page_tokens
        self._references[page] += 1
        if number in table:
            self._let_go(table[number])
        table[number] = page

    def _let_go(self, page: int) -> None:
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
            if page not in self._owned:
                self._free(page)

    def _free(self, page: int) -> None:
        self.poison_pages([page])
        self._allocator.free(page)
