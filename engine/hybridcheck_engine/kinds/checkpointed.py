"""Recurrent state, which can be resumed only from a checkpoint. Each policy says when one is taken and when it goes."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hybridcheck_engine.kinds.base import Copying, StateKind
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.memory import SlotAllocator
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.config import FREED
from hybridcheck_reference.events import Pool


class CheckpointPool:
    def __init__(self, name: str, capacity: int, live: LinearState) -> None:
        self.allocator = SlotAllocator(name, capacity)
        self.records = live.hardware.host_words(capacity, live.record_words)
        self.in_tree: dict[PageNode, int] = {}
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


class Checkpointed(StateKind):
    page_kind = "linear_att_state"
    per_token = False

    def __init__(self, live: LinearState, *pools: CheckpointPool) -> None:
        self.live, self._pools = live, pools

    def release(self, sequence: Sequence) -> None:
        self.live.release(sequence)
        for pool in self._pools:
            for key in [key for key in pool.private if key[0] is sequence]:
                pool.free(pool.private.pop(key))

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        return False

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        self.live.select(sequence, num_accepted - 1)

    def page_words(self, num_tokens: int) -> int:
        return self.live.record_words

    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        self.live.save(sequence, page[None], 0)

    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        self.live.restore(sequence, page[None], 0)

    def last_pages(self, num_tokens: int) -> list[tuple[int, int]]:
        return [(num_tokens, num_tokens)]

    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        return self.live.cells(sequence)

    def contents(self, nodes: Iterable[PageNode]) -> Iterator[tuple[str, int, int, Tensor]]:
        for pool in self._pools:
            yield from ((node.origin.id, node.end, node.end, pool.records[slot]) for node, slot in pool.in_tree.items())
            yield from ((owner.id, end, end, pool.records[slot]) for (owner, end), slot in pool.private.items())

    def ledgers(self, copying: Copying) -> list[Pool]:
        return [self.live.ledger(), *(pool.ledger() for pool in self._pools)]

    def _restore(self, sequence: Sequence, pool: CheckpointPool, node: PageNode) -> None:
        with self.live.hardware.on_side_stream():
            self.live.restore(sequence, pool.records, pool.in_tree[node])

    def _snapshot(self, sequence: Sequence, pool: CheckpointPool, back: int = 0) -> None:
        with self.live.hardware.on_side_stream():  # the pool is in host memory, which the host reads and poisons
            self.live.save(sequence, pool.records, pool.allocate(sequence, sequence.position - back), back)
