"""The paged radix tree. Nodes are whole pages, big or small, and are never split or merged."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from hybridcheck_engine.memory import Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_reference.events import Request, Tally


@dataclass(eq=False)
class PageNode:
    key: bytes
    parent: "PageNode | None"
    start: int
    end: int
    slots: Slots
    units: Slots  # the same, as the allocator counts them
    origin: Request  # the request that computed it
    num_children: int = 0
    num_holders: int = 0
    num_hits: int = 0
    last_used: int = 0

    @cached_property
    def name(self) -> str:
        return f"node [{self.start}, {self.end}) of {self.origin.id}"

    def owner(self, is_held: object) -> str:
        """In an audit, which lets nobody read what could be evicted."""
        return self.name if is_held else f"unused {self.name}"


class PageTree:
    """A key names a whole prefix, so one flat table finds any child."""

    def __init__(self, page_tokens: int, big_page_tokens: int, unit_tokens: int = 1) -> None:
        self._unit_tokens = unit_tokens
        self.page_tokens, self.big_page_tokens = page_tokens, big_page_tokens
        self.nodes: dict[bytes, PageNode] = {}
        self.num_tokens = 0
        self.num_held_tokens = 0
        self._leaves: set[PageNode] = set()
        self.num_visits = 0  # of any node by any walk, which also serves as the clock

    def is_big(self, node: PageNode) -> bool:
        return node.end % self.big_page_tokens == 0

    def walk(self, sequence: Sequence, limit: int, anchor: PageNode | None = None) -> list[PageNode]:
        """The longest path from below `anchor` that spells the tokens, preferring big pages. Marks it as used."""
        path: list[PageNode] = []
        position = anchor.end if anchor else 0
        while (node := self._child(sequence, position)) and node.end <= limit:
            self.touch(node)
            path.append(node)
            position = node.end
        return path

    def add(self, sequence: Sequence, parent: PageNode | None, end: int) -> PageNode:
        """A new leaf, which takes over the sequence's slots."""
        start = parent.end if parent else 0
        slots, unit = sequence.slots[start:end].copy(), self._unit_tokens
        node = PageNode(sequence.keys[end], parent, start, end, slots, slots[::unit] // unit, sequence.request)
        self.nodes[node.key] = node
        self.num_tokens += end - start
        self._leaves.add(node)
        if parent:
            parent.num_children += 1
            self._leaves.discard(parent)
        return node

    def pop_leaf(self, is_useful: Callable[[PageNode], bool]) -> PageNode:
        """Removes an unheld leaf: a useless one if there is any, and the least recently used among equals."""
        unheld = [leaf for leaf in self._leaves if not leaf.num_holders]
        node = min(unheld, key=lambda leaf: (is_useful(leaf), leaf.last_used))
        del self.nodes[node.key]
        self.num_tokens -= len(node.slots)
        self._leaves.remove(node)
        if node.parent:
            node.parent.num_children -= 1
            if not node.parent.num_children:
                self._leaves.add(node.parent)
        return node

    def touch(self, node: PageNode) -> None:
        self.num_visits += 1
        node.last_used = self.num_visits

    def hold(self, nodes: list[PageNode]) -> None:
        for node in nodes:
            self.num_held_tokens += 0 if node.num_holders else len(node.slots)
            node.num_holders += 1

    def let_go(self, nodes: list[PageNode]) -> None:
        for node in nodes:
            node.num_holders -= 1
            self.num_held_tokens -= 0 if node.num_holders else len(node.slots)

    def tallies(self, held_paths: Iterable[list[PageNode]]) -> list[Tally]:
        holders = Counter(node for path in held_paths for node in path)
        nodes = self.nodes.values()
        miscounted = [node for node in nodes if node.num_holders != holders.get(node, 0)]  # the rest only cost time
        return [
            *(Tally(f"references to {node.name}", node.num_holders, holders[node]) for node in miscounted),
            Tally("tokens in the tree", self.num_tokens, sum(len(node.slots) for node in nodes)),
            Tally("referenced tokens", self.num_held_tokens, sum(len(node.slots) for node in holders)),
        ]

    def _child(self, sequence: Sequence, position: int) -> PageNode | None:
        for size in (self.big_page_tokens, self.page_tokens):
            node = self.nodes.get(sequence.keys.get(position + size, b""))
            if node and node.start == position:
                return node
        return None
