"""The device tier: token slots and the tree, kept in step with every kind of state."""

import operator
from collections.abc import Collection
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hybridcheck_engine.kinds.base import Copying, StateKind
from hybridcheck_engine.memory import NO_SLOTS, SlotAllocator, Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode, PageTree
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Entry, Pool

Amounts = NDArray[np.int64]  # token slots, and then each kind's own pool


class Coordinator:
    """As it stands it follows LightLLM: a request's work enters the tree when the request is released."""

    def __init__(self, config: Config, big_page_tokens: int, kinds: list[StateKind], unit_tokens: int = 1) -> None:
        """Slots are handed out in aligned runs of `unit_tokens`."""
        self.config, self.kinds, self.unit_tokens = config, kinds, unit_tokens
        self.tree = PageTree(config.page_tokens, big_page_tokens, unit_tokens)
        self.allocator = SlotAllocator(
            "KV slots" if unit_tokens == 1 else "Full pages", self._units(config.device_tokens)
        )

    @property
    def num_available_tokens(self) -> int:
        return self.allocator.num_free * self.unit_tokens + self.tree.num_tokens - self.tree.num_held_tokens

    def room(self) -> Amounts:
        return np.array([self.num_available_tokens, *(kind.supply() for kind in self.kinds)])

    def demand(self, sequence: Sequence, end: int) -> Amounts:
        return np.array([self._missing_tokens(sequence, end), *(kind.demand(sequence, end) for kind in self.kinds)])

    def peak_demand(self, sequence: Sequence) -> Amounts:
        tokens = self._missing_tokens(sequence, sequence.num_tokens)
        return np.array([tokens, *(kind.peak_demand(sequence) for kind in self.kinds)])

    def can_resume(self, node: PageNode) -> bool:
        return all(kind.can_resume(node) for kind in self.kinds)

    def match(self, sequence: Sequence) -> None:
        """Resumes the sequence from the deepest node that every kind accepts."""
        path = self.tree.walk(sequence, sequence.num_tokens - 1)
        while path and not self.can_resume(path[-1]):
            path.pop()
        self.tree.hold(path)

        # A request that may outgrow its small pages into a big one cannot share their slots with that big node.
        has_big_pages = self.tree.big_page_tokens <= self.config.max_request_tokens
        tail = [node for node in path if has_big_pages and not self.tree.is_big(node)]
        sequence.path = path[: len(path) - len(tail)]
        sequence.slots = slots_of(sequence.path)
        source = slots_of(tail)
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

    def match_for_handoff(self, sequence: Sequence) -> None:
        """The match of a request whose prompt another worker will compute."""
        self.match(sequence)

    def reserve(self, sequence: Sequence) -> None:
        """Allocates what that worker's pages will land in."""
        self.extend(sequence, sequence.num_prompt_tokens - sequence.position)

    def chunk_end(self, sequence: Sequence) -> int:
        end = min(sequence.num_tokens, sequence.position + self.config.chunk_tokens)
        return min(kind.cut(sequence, end) for kind in self.kinds)

    def extend(self, sequence: Sequence, num_tokens: int) -> None:
        """Gives the sequence more slots, evicting if need be."""
        slots, unit = sequence.slots, self.unit_tokens
        num_units = self._units(len(slots) + num_tokens) - self._units(len(slots))
        while self.allocator.num_free < num_units:
            self._evict_one()
        new = self.allocator.allocate(num_units)
        if unit > 1:
            rest_of_last = slots[-1:] + np.arange(1, 1 + -len(slots) % unit) if len(slots) else NO_SLOTS
            new = np.concatenate([rest_of_last, (new[:, None] * unit + np.arange(unit)).ravel()])[:num_tokens]
        sequence.slots = np.concatenate([slots, new])
        for kind in self.kinds:
            kind.extend(sequence)

    def advance(self, sequence: Sequence, position: int, num_accepted: int) -> None:
        """Commits a forward pass up to `position`, and frees the slots of rejected drafts."""
        self._free(sequence.slots[self._units(position) * self.unit_tokens :])
        sequence.slots, sequence.position = sequence.slots[:position], position
        for kind in self.kinds:
            kind.accept(sequence, num_accepted)

    def after_prefill(self, sequence: Sequence) -> Literal["big", "small"] | None:
        """Says which checkpoint was taken, if any."""
        return next(filter(None, [kind.after_prefill(sequence) for kind in self.kinds]), None)

    def after_decode(self, sequence: Sequence, start: int) -> None:
        return

    def rewind(self, sequence: Sequence, position: int) -> bool:
        """False if the tokens from there on are shared, or what they read is gone."""
        if position < sequence.num_shared_tokens or not all(kind.can_rewind(sequence, position) for kind in self.kinds):
            return False
        self.advance(sequence, position, 1)
        return True

    def after_handoff(self, sequence: Sequence) -> None:
        return

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        for kind in self.kinds:
            kind.release(sequence)
        self.tree.let_go(sequence.path)
        sequence.path, sequence.slots, sequence.position = [], NO_SLOTS, 0

    def flush(self) -> None:
        while self.tree.num_tokens > self.tree.num_held_tokens:
            self._evict_one()

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        return {name: cells for kind in self.kinds for name, cells in kind.cells(sequence, start).items()}

    def ledgers(self, sequences: Collection[Sequence], copying: Copying) -> list[Pool]:
        owners: dict[str, ArrayLike] = {node.owner(node.num_holders): node.units for node in self.tree.nodes.values()}
        readers: dict[str, ArrayLike] = {
            name: self._units_of(slots_of([node for _, node in parts])) for name, parts in copying.items()
        }
        for sequence in sequences:
            readers[name := f"request {sequence.id}"] = units = self._units_of(sequence.slots).copy()
            owners[name] = units[sequence.num_shared_tokens // self.unit_tokens :]
        return [
            self.allocator.ledger(owners, readers),
            *(pool for kind in self.kinds for pool in kind.ledgers(copying)),
        ]

    def entries(self) -> list[Entry]:
        nodes = self.tree.nodes.values()
        entries = [Entry("device", node.origin.id, node.start, node.end, self.can_resume(node)) for node in nodes]
        return entries + [entry for kind in self.kinds for entry in kind.entries()]

    def _publish(self, sequence: Sequence) -> None:
        """Inserts the longest prefix that every kind can publish, and frees the rest."""
        ends = (end for end in reversed(sequence.keys) if sequence.num_shared_tokens < end <= sequence.position)
        end = next((end for end in ends if all(kind.can_publish(sequence, end) for kind in self.kinds)), 0)
        self._insert(sequence, end)
        self._free(sequence.slots[max(end, sequence.num_shared_tokens) :])

    def _insert(self, sequence: Sequence, end: int, node: PageNode | None = None) -> None:
        """Big pages while they fit, then small ones. Where a node exists it wins, and the newcomer's slots go."""
        start = node.end if node else 0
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
        node = self.tree.pop_leaf(self._is_useful)
        for kind in self.kinds:
            kind.evict(node)
        self._free(node.slots)

    def _is_useful(self, node: PageNode) -> bool:
        return self.can_resume(node)

    def _free(self, slots: Slots) -> None:
        if len(slots):
            for kind in self.kinds:
                kind.poison(slots)
            self.allocator.free(self._units_of(slots))

    def _units(self, num_tokens: int) -> int:
        return -(-num_tokens // self.unit_tokens)

    def _units_of(self, slots: Slots) -> Slots:
        return slots if self.unit_tokens == 1 else slots[:: self.unit_tokens] // self.unit_tokens

    def _missing_tokens(self, sequence: Sequence, end: int) -> int:
        return (self._units(end) - self._units(len(sequence.slots))) * self.unit_tokens


def fits(demand: Amounts, room: Amounts) -> bool:
    return all(map(operator.le, demand.tolist(), room.tolist()))


def slots_of(nodes: list[PageNode]) -> Slots:
    return np.concatenate([NO_SLOTS, *(node.slots for node in nodes)])
