"""The Cache stage: recent blocks in host memory, and the buffers in which shards are put together."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hybridcheck_engine.store.copies import copy_on_device, copy_on_host, gather, scatter
from hybridcheck_engine.store.options import StoreOptions
from hybridcheck_engine.store.pipeline import Shards
from hybridcheck_engine.store.posix import PosixStage


@dataclass(eq=False)
class Slot:
    shards: list[memoryview]
    num_references: int = 0  # each copy that uses it, and the table of resident blocks

    def parts(self, numbers: Shards) -> Shards:
        return {number: [self.shards[number]] for number in numbers}


class CacheStage:
    """A block becomes resident only once it is whole and its file has been written or read, so a hit is never a hope.

    A copy never waits for a slot: there is one for each resident block and one more for each worker.
    """

    has_slots = True
    before_copy: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, backend: PosixStage, options: StoreOptions) -> None:
        self.backend, self._capacity = backend, options.cache_buffer_blocks
        self.tensor_size_list, self.num_shards = backend.tensor_size_list, backend.num_shards
        self._copy = copy_on_host if options.cache_use_host_buffer else copy_on_device
        self._resident: dict[bytes, Slot] = {}  # least recently used first
        self._spare = [
            Slot([memoryview(bytearray(backend.payload_bytes)) for _ in range(self.num_shards)])
            for _ in range(self._capacity + options.cache_h2h_worker_number)
        ]
        self._lock = threading.Lock()  # never held during a copy or I/O

    def has(self, block_id: bytes) -> bool:
        return block_id in self._resident or self.backend.has(block_id)

    def write(self, block_id: bytes, shards: Shards) -> None:
        with self._holding(None) as (slot, _):
            for number, tensors in shards.items():
                self.before_copy()
                gather(slot.shards[number], tensors, self._copy)
            self.backend.write(block_id, slot.parts(shards))
            self._set_resident(block_id, slot if len(shards) == self.num_shards else None)

    def read(self, block_id: bytes, shards: Shards) -> None:
        # A host pool is about to hold the block, so a second copy is not worth an eviction, or the detour.
        if self._copy is copy_on_host and block_id not in self._resident and len(self._resident) >= self._capacity:
            self.before_copy()
            self.backend.read(block_id, shards)
            return
        with self._holding(block_id) as (slot, is_resident):
            if not is_resident:
                self.backend.read(block_id, slot.parts(shards))
            for number, tensors in shards.items():
                self.before_copy()
                scatter(slot.shards[number], tensors, self._copy)
            if is_resident or len(shards) == self.num_shards:
                self._set_resident(block_id, slot)

    def close(self) -> None:
        self.backend.close()

    @contextmanager
    def _holding(self, block_id: bytes | None) -> Iterator[tuple[Slot, bool]]:
        """The block's slot, or else an unused one, and which of the two it is."""
        with self._lock:
            resident = self._resident.get(block_id) if block_id else None
            slot = resident or self._spare.pop()
            slot.num_references += 1
        try:
            yield slot, resident is not None
        finally:
            with self._lock:
                self._let_go(slot)

    def _set_resident(self, block_id: bytes, slot: Slot | None) -> None:
        with self._lock:
            if old := self._resident.pop(block_id, None):
                self._let_go(old)
            if slot:
                slot.num_references += 1
                self._resident[block_id] = slot
            if len(self._resident) > self._capacity:
                self._let_go(self._resident.pop(next(iter(self._resident))))

    def _let_go(self, slot: Slot) -> None:
        slot.num_references -= 1
        if not slot.num_references:
            self._spare.append(slot)
