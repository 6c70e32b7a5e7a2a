"""The Posix stage: one file for each block, which appears whole or not at all.

A file is its shards in order. A shard is its tensors end to end, zeros, and a checksum that ends on a multiple of
4 KiB. The checksum covers the block's id and the shard's number too, so a file under another name fails it. Nothing is
synced to the disk: a file that a power cut has torn fails its checksum, and the block is computed again.
"""

import errno
import mmap
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import xxhash

from hybridcheck_engine.store.copies import gather, scatter
from hybridcheck_engine.store.pipeline import Shards

ALIGNMENT_BYTES = 4096
CHECKSUM_BYTES = 16


@dataclass
class Draft:
    """A block's file until its last shard has come. No other writer knows its name."""

    path: str
    numbers: set[int] = field(default_factory=set)


class PosixStage:
    has_slots = False
    before_copy: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, folder: Path, tensor_size_list: Sequence[int], num_shards: int, io_direct: bool) -> None:
        self.folder, self.tensor_size_list, self.num_shards = folder, tuple(tensor_size_list), num_shards
        self.payload_bytes = sum(tensor_size_list)
        self.shard_bytes = -(-(self.payload_bytes + CHECKSUM_BYTES) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        self._zeros = bytes(self.shard_bytes - self.payload_bytes - CHECKSUM_BYTES)
        self._direct = os.O_DIRECT if io_direct else 0
        self._drafts: dict[bytes, Draft] = {}
        self._writer, self._draft_numbers = secrets.token_hex(8), count()
        self._lock = threading.Lock()  # for `_drafts` alone
        self._own = threading.local()
        folder.mkdir(parents=True, exist_ok=True)
        if io_direct:
            self._probe()

    def path(self, block_id: bytes) -> str:
        return f"{self.folder}/{block_id.hex()}.block"

    def has(self, block_id: bytes) -> bool:
        try:
            return os.stat(self.path(block_id)).st_size == self.num_shards * self.shard_bytes
        except OSError:
            return False

    def write(self, block_id: bytes, shards: Shards) -> None:
        draft = self._new_draft()
        with self._lock:
            if len(shards) < self.num_shards:
                draft = self._drafts.setdefault(block_id, draft)
            elif overtaken := self._drafts.pop(block_id, None):  # its old shards must not meet later ones
                _remove(overtaken.path)
        try:
            descriptor = os.open(draft.path, os.O_WRONLY | os.O_CREAT | self._direct, 0o666)
            try:
                for number, tensors in shards.items():
                    self._write_shard(descriptor, block_id, number, tensors)
            finally:
                os.close(descriptor)
            if len(shards) == self.num_shards or self._completes(block_id, draft, shards):
                os.replace(draft.path, self.path(block_id))
        except BaseException:
            with self._lock:
                if self._drafts.get(block_id) is draft:
                    del self._drafts[block_id]
            _remove(draft.path)
            raise

    def read(self, block_id: bytes, shards: Shards) -> None:
        """One descriptor serves all the shards, so they come from one dump even if another replaces it meanwhile."""
        descriptor = os.open(path := self.path(block_id), os.O_RDONLY | self._direct)
        try:
            is_intact = all(
                self._read_shard(descriptor, block_id, number, tensors) for number, tensors in shards.items()
            )
        finally:
            os.close(descriptor)
        if not is_intact:
            _remove(path)  # or it would stay a hit, and nobody dumps a hit again
            raise OSError(errno.EBADMSG, "the block fails its checksum", path)

    def close(self) -> None:
        while self._drafts:
            _remove(self._drafts.popitem()[1].path)

    def _write_shard(self, descriptor: int, block_id: bytes, number: int, tensors: Sequence[memoryview]) -> None:
        self.before_copy()
        parts = [*tensors, memoryview(self._tail(block_id, number, tensors))]
        if self._direct:
            gather(self._aligned(), parts)
            parts = [self._aligned()]
        if os.pwritev(descriptor, parts, number * self.shard_bytes) != self.shard_bytes:
            raise OSError(errno.ENOSPC, "the disk took only part of a shard")

    def _read_shard(self, descriptor: int, block_id: bytes, number: int, tensors: Sequence[memoryview]) -> bool:
        self.before_copy()
        tail = bytearray(self.shard_bytes - self.payload_bytes)
        parts = [*tensors, memoryview(tail)]
        num_bytes = os.preadv(descriptor, [self._aligned()] if self._direct else parts, number * self.shard_bytes)
        if self._direct:
            scatter(self._aligned(), parts)
        return num_bytes == self.shard_bytes and tail == self._tail(block_id, number, tensors)

    def _tail(self, block_id: bytes, number: int, tensors: Sequence[memoryview]) -> bytes:
        checksum = xxhash.xxh3_128(block_id + number.to_bytes(8))
        for tensor in tensors:
            checksum.update(tensor)
        return self._zeros + checksum.digest()

    def _completes(self, block_id: bytes, draft: Draft, shards: Shards) -> bool:
        with self._lock:
            draft.numbers.update(shards)
            is_last = len(draft.numbers) == self.num_shards and self._drafts.get(block_id) is draft
            return is_last and self._drafts.pop(block_id) is draft

    def _new_draft(self) -> Draft:
        return Draft(f"{self.folder}/{self._writer}-{next(self._draft_numbers)}.partial")

    def _aligned(self) -> memoryview:
        """This thread's buffer for direct I/O, so that callers' tensors may lie anywhere."""
        if not hasattr(self._own, "buffer"):
            self._own.buffer = memoryview(mmap.mmap(-1, self.shard_bytes))
        buffer: memoryview = self._own.buffer
        return buffer

    def _probe(self) -> None:
        """Some file systems refuse direct I/O, and a store that found out at each dump would just stay empty."""
        path = self._new_draft().path
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | self._direct))
        except OSError as error:
            raise ValueError(f"io_direct does not work in {self.folder}: {error.strerror}") from None
        finally:
            _remove(path)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
