"""The device tier: token slots and the tree, kept in step with every kind of state."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.memory import NO_SLOTS, SlotAllocator, Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import Node, PageTree
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Entry, Pool


class Coordinator:
    def __init__(self, config: Config, big_page_tokens: int, kinds: list[StateKind]) -> None:
        self.config, self.kinds = config, kinds
        self.tree = PageTree(config.page_tokens, big_page_tokens)
        self.allocator = SlotAllocator("KV slots", config.device_tokens)

    @property
    def num_available_tokens(self) -> int:
        return self.allocator.num_free + self.tree.num_tokens - self.tree.num_held_tokens

    def can_resume(self, node: Node) -> bool:
        return all(kind.can_resume(node) for kind in self.kinds)

    def match(self, sequence: Sequence) -> None:
        """Resumes the sequence from the deepest node that every kind accepts."""
        path = self.tree.walk(sequence)
        while path and not self.can_resume(path[-1]):
            path.pop()
        self.tree.hold(path)

        # A request that may outgrow its small pages into a big one cannot share their slots with that big node.
        has_big_pages = self.tree.big_page_tokens <= self.config.max_request_tokens
        tail = [node for node in path if has_big_pages and not self.tree.is_big(node)]
        sequence.path = path[: len(path) - len(tail)]
        sequence.slots = _slots_of(sequence.path)
        source = _slots_of(tail)
        if tail and self.num_available_tokens > len(source):
            self.extend(sequence, len(source))
            for kind in self.kinds:
                kind.duplicate(source, sequence.slots[-len(source) :])
        else:
            path = sequence.path

        for kind in self.kinds:
            kind.resume(sequence, path[-1] if path else None)
        self.tree.let_go(tail)
        sequence.position = len(sequence.slots)

    def chunk_end(self, sequence: Sequence) -> int:
        end = min(sequence.num_tokens, sequence.position + self.config.chunked_prefill_size)
        return min(kind.cut(sequence, end) for kind in self.kinds)

    def extend(self, sequence: Sequence, num_tokens: int) -> None:
        """Gives the sequence more slots, evicting if need be."""
        while self.allocator.num_free < num_tokens:
            self._evict_one()
        sequence.slots = np.concatenate([sequence.slots, self.allocator.allocate(num_tokens)])

    def advance(self, sequence: Sequence, position: int, num_accepted: int) -> None:
        """Commits a forward pass up to `position`, and frees the slots of rejected drafts."""
        self._free(sequence.slots[position:])
        sequence.slots, sequence.position = sequence.slots[:position], position
        for kind in self.kinds:
            kind.accept(sequence, num_accepted)

    def release(self, sequence: Sequence) -> None:
        """Inserts the longest prefix that every kind can publish, and frees the rest."""
        ends = (end for end in reversed(sequence.keys) if sequence.num_shared_tokens < end <= sequence.position)
        end = next((end for end in ends if all(kind.can_publish(sequence, end) for kind in self.kinds)), 0)
        self._insert(sequence, end)
        self._free(sequence.slots[max(end, sequence.num_shared_tokens) :])
        for kind in self.kinds:
            kind.release(sequence)
        self.tree.let_go(sequence.path)
        sequence.path, sequence.slots, sequence.position = [], NO_SLOTS, 0

    def flush(self) -> None:
        while self.tree.num_tokens > self.tree.num_held_tokens:
            self._evict_one()

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        return {name: cells for kind in self.kinds for name, cells in kind.cells(sequence, start).items()}

    def ledgers(self, sequences: Collection[Sequence]) -> list[Pool]:
        owners: dict[str, ArrayLike] = {node.name: node.slots for node in self.tree.nodes.values()}
        owners |= {f"request {sequence.id}": sequence.slots[sequence.num_shared_tokens :] for sequence in sequences}
        return [self.allocator.ledger(owners), *(pool for kind in self.kinds for pool in kind.ledgers())]

    def entries(self) -> list[Entry]:
        nodes = self.tree.nodes.values()
        return [Entry("device", node.origin, node.start, node.end, self.can_resume(node)) for node in nodes]

    def _insert(self, sequence: Sequence, end: int) -> None:
        """Big pages while they fit, then small ones. Where a node exists it wins, and the newcomer's slots go."""
        node: Node | None = None
        start = 0
        while start < end:
            is_big = start % self.tree.big_page_tokens == 0 and end - start >= self.tree.big_page_tokens
            stop = start + (self.tree.big_page_tokens if is_big else self.tree.page_tokens)
            existing = self.tree.nodes.get(sequence.keys[stop])
            if existing and start >= sequence.num_shared_tokens:
                self._free(sequence.slots[start:stop])
            node = existing or self.tree.add(sequence, node, stop)
            self.tree.touch(node)
            for kind in self.kinds:
                kind.publish(sequence, node)
            start = stop

    def _evict_one(self) -> None:
        node = self.tree.pop_leaf(self.can_resume)
        self._free(node.slots)
        for kind in self.kinds:
            kind.evict(node)

    def _free(self, slots: Slots) -> None:
        if len(slots):
            for kind in self.kinds:
                kind.poison(slots)
            self.allocator.free(slots)


def _slots_of(nodes: list[Node]) -> Slots:
    return np.concatenate([NO_SLOTS, *(node.slots for node in nodes)])
