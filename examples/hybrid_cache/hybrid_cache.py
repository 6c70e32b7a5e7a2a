"""A small prefix cache for a hybrid model. It stands for your code, and knows nothing of hybridcheck.

KV lies in blocks that are shared by their hash. A prefix can be resumed only where a checkpoint, a copy of the
recurrent state, was taken too: after every second block, and after the prompt's last whole one.
"""

import hashlib
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

BLOCKS_PER_CHECKPOINT = 2


class Pool:
    """Slots that are filed under a hash. One that nobody uses stays findable until it is the oldest and is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.users: Counter[int] = Counter()
        self.unused: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self.by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def take(self, slot: int | None = None) -> int:
        if slot is None:
            self._forget(slot := next(iter(self.unused)))
        self.unused.pop(slot, None)
        self.users[slot] += 1
        return slot

    def give_back(self, slot: int) -> None:
        self.users[slot] -= 1
        if not self.users[slot]:
            self.unused[slot] = None

    def file(self, slot: int, key: bytes) -> None:
        if key not in self.by_hash:
            self.by_hash[key], self._hash_of[slot] = slot, key

    def clear(self) -> None:
        for slot in self.unused:
            self._forget(slot)

    def _forget(self, slot: int) -> None:
        if slot in self._hash_of:
            del self.by_hash[self._hash_of.pop(slot)]


@dataclass
class Sequence:
    salt: str
    last_block_end: int  # of the prompt, less its last token, which is always computed
    state: NDArray[np.uint8]
    blocks: list[int] = field(default_factory=list)


class HybridCache:
    def __init__(self, num_blocks: int, block_size: int, num_checkpoints: int, state_bytes: int) -> None:
        self.block_size, self.interval = block_size, BLOCKS_PER_CHECKPOINT * block_size
        self.blocks, self.checkpoints = Pool(num_blocks), Pool(num_checkpoints)
        self.states = np.zeros((num_checkpoints, state_bytes), np.uint8)
        self.sequences: dict[str, Sequence] = {}

    def admit(self, name: str, tokens: list[int], salt: str) -> int:
        """Resumes from the longest prefix that has all of its blocks and a checkpoint. Returns its length."""
        keys = self._hashes(tokens[:-1], salt)
        sequence = Sequence(salt, len(keys) * self.block_size, np.zeros(self.states.shape[1], np.uint8))
        self.sequences[name] = sequence
        keys = keys[: next((i for i, key in enumerate(keys) if key not in self.blocks.by_hash), len(keys))]
        while keys and self.find_checkpoint(keys[-1]) is None:
            keys.pop()
        if keys:
            sequence.blocks = [self.blocks.take(self.blocks.by_hash[key]) for key in keys]
            sequence.state = self.states[self.find_checkpoint(keys[-1])].copy()
        return len(keys) * self.block_size

    def find_checkpoint(self, key: bytes) -> int | None:
        return self.checkpoints.by_hash.get(key)

    def next_stop(self, name: str, position: int) -> int:
        """The next position at which a checkpoint is taken."""
        stop, last = (position // self.interval + 1) * self.interval, self.sequences[name].last_block_end
        return last if position < last < stop else stop

    def grow(self, name: str, num_tokens: int) -> bool:
        blocks = self.sequences[name].blocks
        num_new = -(-num_tokens // self.block_size) - len(blocks)
        if num_new > len(self.blocks.unused):
            return False
        blocks += [self.blocks.take() for _ in range(num_new)]
        return True

    def slots(self, name: str, start: int, end: int) -> list[int]:
        blocks, size = self.sequences[name].blocks, self.block_size
        return [blocks[position // size] * size + position % size for position in range(start, end)]

    def publish(self, name: str, tokens: list[int]) -> None:
        """`tokens` have been computed, and the sequence's state is that after the last of them."""
        sequence = self.sequences[name]
        keys = self._hashes(tokens, sequence.salt)
        for block, key in zip(sequence.blocks, keys, strict=False):
            self.blocks.file(block, key)
        is_stop = self.next_stop(name, len(tokens) - 1) == len(tokens)
        if is_stop and self.checkpoints.unused and keys[-1] not in self.checkpoints.by_hash:
            slot = self.checkpoints.take()
            self.states[slot] = sequence.state
            self.checkpoints.file(slot, keys[-1])
            self.checkpoints.give_back(slot)

    def finish(self, name: str) -> None:
        for block in reversed(self.sequences.pop(name).blocks):  # so that the end of a prefix is reused first
            self.blocks.give_back(block)

    def reset_prefix_cache(self) -> None:
        self.blocks.clear()
        self.checkpoints.clear()

    def _hashes(self, tokens: list[int], salt: str) -> list[bytes]:
        keys = [salt.encode()]
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            keys.append(hashlib.sha256(repr((keys[-1], tokens[end - self.block_size : end])).encode()).digest())
        return keys[1:]
