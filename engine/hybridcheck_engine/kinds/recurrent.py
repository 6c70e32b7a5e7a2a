"""LightLLM's checkpoints: one for each big page of a prompt, and a small one for its end."""

from typing import Literal

from torch import Tensor

from hybridcheck_engine.kinds.checkpointed import Checkpointed, CheckpointPool
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import LinearFullConfig


class Recurrent(Checkpointed):
    def __init__(self, config: LinearFullConfig, big_page_tokens: int, live: LinearState) -> None:
        self.config, self.big_page_tokens = config, big_page_tokens
        # Every big checkpoint comes with a big page of KV, so this many can never run out.
        self.big = CheckpointPool("big checkpoints", config.device_tokens // big_page_tokens, live)
        self.small = CheckpointPool("small checkpoints", config.linear_att_cache_size, live)
        super().__init__(live, self.big, self.small)

    def can_resume(self, node: PageNode) -> bool:
        return node in self._pool(node.end).in_tree

    def resume(self, sequence: Sequence, node: PageNode | None) -> None:
        self.live.initialise(sequence)
        if node:
            self._restore(sequence, self._pool(node.end), node)

    def can_publish(self, sequence: Sequence, end: int) -> bool:
        # A request that stops short of its last big page publishes nothing, as upstream.
        is_last = sequence.num_cacheable_tokens - end < self.big_page_tokens
        return is_last and (sequence, end) in self._pool(end).private

    def publish(self, sequence: Sequence, node: PageNode) -> None:
        pool = self._pool(node.end)
        if node not in pool.in_tree and (sequence, node.end) in pool.private:
            pool.in_tree[node] = pool.private.pop((sequence, node.end))

    def evict(self, node: PageNode) -> None:
        pool = self._pool(node.end)
        if node in pool.in_tree:
            pool.free(pool.in_tree.pop(node))

    def cut(self, sequence: Sequence, end: int) -> int:
        next_big = sequence.position - sequence.position % self.big_page_tokens + self.big_page_tokens
        return min(stop for stop in (end, next_big, sequence.num_cacheable_tokens) if stop > sequence.position)

    def after_prefill(self, sequence: Sequence) -> Literal["big", "small"] | None:
        if self._is_big_checkpoint(sequence, sequence.position):
            self._snapshot(sequence, self.big)
            return "big"
        if sequence.position == sequence.num_cacheable_tokens and self._find_small_slot():
            self._snapshot(sequence, self.small)
            return "small"
        return None

    def can_pack(self, sequence: Sequence, end: int) -> bool:
        if self._pool(end) is self.big:
            return True
        return (sequence, end) in self.small.private and not self.config.disable_linear_att_small_page_cpu_cache

    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        if end == sequence.position:
            super().pack(sequence, start, end, page)
            return
        pool = self._pool(end)
        if end <= sequence.num_shared_tokens:
            slot = pool.in_tree[sequence.path[end // self.big_page_tokens - 1]]
        else:
            slot = pool.private[sequence, end]
        page.copy_(pool.records[slot])

    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        super().unpack(sequence, start, end, page)
        if self._is_big_checkpoint(sequence, end):
            self.big.records[self.big.allocate(sequence, end)].copy_(page)

    def _pool(self, position: int) -> CheckpointPool:
        return self.small if position % self.big_page_tokens else self.big

    def _is_big_checkpoint(self, sequence: Sequence, position: int) -> bool:
        return position % self.big_page_tokens == 0 and position <= sequence.num_cacheable_tokens

    def _find_small_slot(self) -> bool:
        """Steals from the least recently used node if need be. Its holders have already copied the checkpoint."""
        if not self.small.allocator.num_free and self.small.in_tree:
            self.evict(min(self.small.in_tree, key=lambda node: node.last_used))
        return self.small.allocator.num_free > 0
