"""SGLang's checkpoints: one for each prefill chunk and at an interval in decode, evicted apart from their KV."""

from collections import Counter

from torch import Tensor

from hybridcheck_engine.kinds.checkpointed import Checkpointed, CheckpointPool
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Entry


class Tracked(Checkpointed):
    """A request keeps only its newest checkpoint, until an insert hands that to the tree."""

    host_pool_name = "host checkpoints"

    def __init__(self, config: Config, live: LinearState, *, is_cached: bool) -> None:
        self.config, self.is_cached = config, is_cached
        self.page_tokens, self.interval_tokens = config.page_tokens, config.checkpoint_interval_tokens
        self.pool = CheckpointPool("checkpoints", config.checkpoint_slots, live)  # `in_tree` has the oldest first
        super().__init__(live, self.pool)
        self._pins: Counter[PageNode] = Counter()

    # The tree

    def has(self, node: PageNode) -> bool:
        return node in self.pool.in_tree

    def can_resume(self, node: PageNode) -> bool:
        return self.has(node)

    def first_needed(self, end: int) -> int:
        return max(0, end - self.page_tokens)

    def resume(self, sequence: Sequence, node: PageNode | None) -> None:
        self.live.initialise(sequence)
        self.skip_to(sequence, node.end if node else 0)

    def skip_to(self, sequence: Sequence, position: int) -> None:
        for node in sequence.path[-1:]:
            if node.end == position and self.has(node):
                self._refresh(node)
                self._restore(sequence, self.pool, node)

    def publish(self, sequence: Sequence, node: PageNode) -> None:
        if (slot := self.pool.private.pop((sequence, node.end), None)) is not None:
            if self.pool.in_tree.setdefault(node, slot) != slot:
                self.pool.free(slot)
            self._refresh(node)

    def evict(self, node: PageNode) -> None:
        if self.has(node):
            self.before_eviction(self, node)
            self.pool.free(self.pool.in_tree.pop(node))

    def pin(self, node: PageNode) -> None:
        self._pins[node] += 1

    def unpin(self, node: PageNode) -> None:
        self._pins -= Counter([node])

    def entries(self) -> list[Entry]:
        return [
            Entry("device", node.origin.id, node.start, node.end, True, self.page_kind) for node in self.pool.in_tree
        ]

    # Steps

    def cut(self, sequence: Sequence, end: int) -> int:
        """At a branch point, at the last page that the same prompt could hit, and else at some page's end."""
        last = sequence.num_tokens - 1
        stops = [
            sequence.branch_point,
            last - last % self.page_tokens,
            end - end % self.page_tokens if end <= last else end,
        ]
        return min([end, *(stop for stop in stops if stop > sequence.position and self.is_cached)])

    def after_prefill(self, sequence: Sequence) -> None:
        if sequence.position % self.page_tokens == 0 and self._find_slot(sequence):
            self._snapshot(sequence, self.pool)

    def after_decode(self, sequence: Sequence, start: int) -> None:
        """Accepted drafts may have carried the request past the boundary, whose state is then an earlier candidate."""
        back = sequence.position % self.interval_tokens
        if sequence.position - back > start and self._find_slot(sequence):
            self._snapshot(sequence, self.pool, back)

    def resume_point(self, sequence: Sequence) -> int:
        return next((end for owner, end in self.pool.private if owner is sequence), sequence.position)

    # The host

    def to_host(self, node: PageNode, tensors: list[Tensor]) -> None:
        tensors[0].copy_(self.pool.records[self.pool.in_tree[node]])

    def from_host(self, sequence: Sequence, start: int, end: int, tensors: list[Tensor]) -> None:
        super().from_host(sequence, start, end, tensors)
        if self._find_slot(sequence):
            self.pool.records[self.pool.allocate(sequence, end)].copy_(tensors[0])

    def _refresh(self, node: PageNode) -> None:
        self.pool.in_tree[node] = self.pool.in_tree.pop(node)

    def _find_slot(self, sequence: Sequence) -> bool:
        if not self.is_cached:
            return False
        if (own := self.pool.private.pop((sequence, self.resume_point(sequence)), None)) is not None:
            self.pool.free(own)
        if not self.pool.allocator.num_free and (unpinned := [n for n in self.pool.in_tree if n not in self._pins]):
            self.evict(self._victim(unpinned))
        return self.pool.allocator.num_free > 0

    def _victim(self, unpinned: list[PageNode]) -> PageNode:
        """Thins out the oldest one's chain where it is densest, so that an early fork still finds a checkpoint."""
        above = {node: self._above(node) for node in self.pool.in_tree}
        inner, gaps = set(above.values()), {}
        for node in unpinned:
            ancestor: PageNode | None = node
            while ancestor and ancestor is not unpinned[0]:
                ancestor = above[ancestor]
            if ancestor and node in inner:
                gaps[node] = node.end - (nearest.end if (nearest := above[node]) else 0)
        return min(gaps, key=gaps.__getitem__, default=unpinned[0])

    def _above(self, node: PageNode) -> PageNode | None:
        ancestor = node.parent
        while ancestor and not self.has(ancestor):
            ancestor = ancestor.parent
        return ancestor
