"""Checkpoints of the recurrent state on the device: which nodes have one, and which goes when the pool is full."""

from collections.abc import Callable, Iterator, Set

from hybridcheck_reference.rules.prompts import Prefix

STATE = "linear_att_state"


class States:
    def __init__(self, num_slots: int, parent_of: Callable[[Prefix], Prefix | None]) -> None:
        self.num_slots, self._parent_of = num_slots, parent_of
        self.in_tree: dict[Prefix, None] = {}  # least recently used first
        self.own: dict[str, int] = {}  # a request has at most one that is not the tree's: after how many pages

    @property
    def is_full(self) -> bool:
        return len(self.in_tree) + len(self.own) == self.num_slots

    def use(self, prefix: Prefix) -> None:
        self.in_tree.pop(prefix, None)
        self.in_tree[prefix] = None

    def victim(self, held: Set[Prefix]) -> Prefix | None:
        """The oldest one's chain is thinned out: of those with another below them, the nearest to the one above."""
        free = [prefix for prefix in self.in_tree if prefix not in held]
        above = {prefix: [*self._ancestors(prefix)] for prefix in self.in_tree}
        inner = {ancestor for ancestors in above.values() for ancestor in ancestors}
        chain = [prefix for prefix in free if prefix in inner and free[0] in (prefix, *above[prefix])]

        def gap(prefix: Prefix) -> int:
            return [*(ancestor in self.in_tree for ancestor in above[prefix]), True].index(True)

        return min(chain, key=gap, default=next(iter(free), None))

    def _ancestors(self, prefix: Prefix) -> Iterator[Prefix]:
        while (parent := self._parent_of(prefix)) is not None:
            yield (prefix := parent)
