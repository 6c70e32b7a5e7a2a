"""`hybrid_cache` with what a server adds: drafts, sessions, and a handoff to a decode worker."""

import numpy as np
from hybrid_cache import HybridCache, Pool
from numpy.typing import NDArray


class ServingCache(HybridCache):
    def __init__(self, num_blocks: int, block_size: int, num_checkpoints: int, state_bytes: int) -> None:
        super().__init__(num_blocks, block_size, num_checkpoints, state_bytes)
        self.draft_states: dict[str, NDArray[np.uint8]] = {}  # the state after each position of the last step
        self.sessions: dict[str, list[tuple[Pool, int]]] = {}

    def drop_drafts(self, name: str, count: int) -> None:
        self.draft_states[name] = self.draft_states[name][: -count or None]

    def publish(self, name: str, tokens: list[int]) -> None:
        """Position by position, since accepted drafts may have passed over a checkpoint's."""
        sequence = self.sequences[name]
        states = self.draft_states.pop(name, [sequence.state])
        for end, sequence.state in enumerate(states, len(tokens) + 1 - len(states)):
            super().publish(name, tokens[:end])
        while len(sequence.blocks) > -(-len(tokens) // self.block_size):
            self.blocks.give_back(sequence.blocks.pop())

    def keep(self, name: str, tokens: list[int], session: str) -> None:
        """Holds the deepest checkpoint of these tokens and the blocks before it."""
        keys = self._hashes(tokens, self.sequences[name].salt)
        keys = keys[: next((i for i, key in enumerate(keys) if key not in self.blocks.by_hash), len(keys))]
        while keys and keys[-1] not in self.checkpoints.by_hash:
            keys.pop()
        wanted = [*((self.blocks, key) for key in keys), *((self.checkpoints, key) for key in keys[-1:])]
        held = [(pool, pool.take(pool.by_hash[key])) for pool, key in wanted]
        self.let_go(session)
        self.sessions[session] = held

    def let_go(self, session: str) -> None:
        for pool, slot in self.sessions.pop(session, ()):
            pool.give_back(slot)
