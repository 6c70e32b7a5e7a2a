"""Recurrent state, which can be resumed only from a checkpoint: when one is taken, and who owns it."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hybridcheck_engine.kinds.base import StateKind
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.memory import SlotAllocator
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import Node
from hybridcheck_reference.config import FREED, LinearFullConfig
from hybridcheck_reference.events import Pool


class CheckpointPool:
    def __init__(self, name: str, capacity: int, live: LinearState) -> None:
        self.allocator = SlotAllocator(name, capacity)
        self.records = live.hardware.host_words(capacity, live.record_words)
        self.in_tree: dict[Node, int] = {}
        self.private: dict[tuple[Sequence, int], int] = {}  # by owner and position, until the owner is released

    def allocate(self, sequence: Sequence, position: int) -> int:
        slot = self.private[sequence, position] = self.allocator.allocate_one()
        return slot

    def free(self, slot: int) -> None:
        self.records[slot].fill_(FREED)
        self.allocator.free(slot)

    def ledger(self) -> Pool:
        owners: dict[str, ArrayLike] = {node.name: [slot] for node, slot in self.in_tree.items()}
        owners |= {f"request {owner.id} at {position}": [slot] for (owner, position), slot in self.private.items()}
        return self.allocator.ledger(owners)


class Recurrent(StateKind):
    page_kind = "linear_att_state"
    per_token = False

    def __init__(self, config: LinearFullConfig, big_page_tokens: int, live: LinearState) -> None:
        self.config, self.big_page_tokens, self.live = config, big_page_tokens, live
        # Every big checkpoint comes with a big page of KV, so this many can never run out.
        self.big = CheckpointPool("big checkpoints", config.device_tokens // big_page_tokens, live)
        self.small = CheckpointPool("small checkpoints", config.linear_att_cache_size, live)

    def can_resume(self, node: Node) -> bool:
        return node in self._pool(node.end).in_tree

    def resume(self, sequence: Sequence, node: Node | None) -> None:
        self.live.initialise(sequence)
        if node:
            pool = self._pool(node.end)
            with self.live.hardware.on_side_stream():
                self.live.restore(sequence, pool.records, pool.in_tree[node])

    def can_publish(self, sequence: Sequence, end: int) -> bool:
        # A request that stops short of its last big page publishes nothing, as upstream.
        is_last = sequence.num_cacheable_tokens - end < self.big_page_tokens
        return is_last and (sequence, end) in self._pool(end).private

    def publish(self, sequence: Sequence, node: Node) -> None:
        pool = self._pool(node.end)
        if node not in pool.in_tree and (sequence, node.end) in pool.private:
            pool.in_tree[node] = pool.private.pop((sequence, node.end))

    def release(self, sequence: Sequence) -> None:
        self.live.release(sequence)
        for pool in (self.big, self.small):
            for key in [key for key in pool.private if key[0] is sequence]:
                pool.free(pool.private.pop(key))

    def evict(self, node: Node) -> None:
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

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        self.live.select(sequence, num_accepted - 1)

    def page_words(self, num_tokens: int) -> int:
        return self.live.record_words

    def can_pack(self, sequence: Sequence, end: int) -> bool:
        if self._pool(end) is self.big:
            return True
        return (sequence, end) in self.small.private and not self.config.disable_linear_att_small_page_cpu_cache

    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        if end == sequence.position:
            self.live.save(sequence, page[None], 0)
            return
        pool = self._pool(end)
        if end <= sequence.num_shared_tokens:
            slot = pool.in_tree[sequence.path[end // self.big_page_tokens - 1]]
        else:
            slot = pool.private[sequence, end]
        page.copy_(pool.records[slot])

    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        self.live.restore(sequence, page[None], 0)
        if self._is_big_checkpoint(sequence, end):
            self.big.records[self.big.allocate(sequence, end)].copy_(page)

    def last_pages(self, num_tokens: int) -> list[tuple[int, int]]:
        return [(num_tokens, num_tokens)]

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        return self.live.cells(sequence)

    def contents(self, nodes: Iterable[Node]) -> Iterator[tuple[str, int, int, Tensor]]:
        for pool in (self.big, self.small):
            yield from ((node.origin.id, node.end, node.end, pool.records[slot]) for node, slot in pool.in_tree.items())
            yield from ((owner.id, end, end, pool.records[slot]) for (owner, end), slot in pool.private.items())

    def ledgers(self) -> list[Pool]:
        return [self.live.ledger(), self.big.ledger(), self.small.ledger()]

    def _pool(self, position: int) -> CheckpointPool:
        return self.small if position % self.big_page_tokens else self.big

    def _is_big_checkpoint(self, sequence: Sequence, position: int) -> bool:
        return position % self.big_page_tokens == 0 and position <= sequence.num_cacheable_tokens

    def _snapshot(self, sequence: Sequence, pool: CheckpointPool) -> None:
        with self.live.hardware.on_side_stream():  # the pool is in host memory, which the host reads and poisons
            self.live.save(sequence, pool.records, pool.allocate(sequence, sequence.position))

    def _find_small_slot(self) -> bool:
        """Steals from the least recently used node if need be. Its holders have already copied the checkpoint."""
        if not self.small.allocator.num_free and self.small.in_tree:
            self.evict(min(self.small.in_tree, key=lambda node: node.last_used))
        return self.small.allocator.num_free > 0
