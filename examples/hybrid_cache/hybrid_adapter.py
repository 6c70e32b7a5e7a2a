"""The adapter for `hybrid_cache`. From this folder: hybridcheck fuzz --target hybrid_adapter:HybridAdapter"""

from collections import Counter

import numpy as np
from hybrid_cache import BLOCKS_PER_CHECKPOINT, HybridCache

from hybridcheck import Bytes, CacheAdapter, Config, Pool, Retains, Tally


class HybridAdapter(CacheAdapter):
    family = "linear_full"

    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        page = config.page_tokens
        self.cache = HybridCache(config.device_tokens // page, page, config.checkpoint_slots, state_bytes)
        self.kv = np.zeros((config.device_tokens, row_bytes), np.uint8)

    def retains(self, config: Config) -> Retains:
        """What the cache is meant to keep. Asking the cache would let a broken one promise nothing."""
        return Retains(
            page_tokens=config.page_tokens,
            every_tokens=BLOCKS_PER_CHECKPOINT * config.page_tokens,
            at_prompt_end=True,
            in_output=True,
            capacity_points=config.checkpoint_slots,
        )

    def match(self, request: str, tokens: list[int], namespace: str) -> int:
        return self.cache.admit(request, tokens, salt=namespace)

    def cut(self, request: str, start: int, end: int) -> int:
        return min(end, self.cache.next_stop(request, start))

    def allocate(self, request: str, end: int) -> bool:
        return self.cache.grow(request, end)

    def write(self, request: str, start: int, rows: Bytes) -> None:
        self.kv[self.cache.slots(request, start, start + len(rows))] = rows

    def read(self, request: str, end: int) -> Bytes:
        return self.kv[self.cache.slots(request, 0, end)]

    def read_state(self, request: str) -> Bytes:
        return self.cache.sequences[request].state

    def write_state(self, request: str, state: Bytes) -> None:
        self.cache.sequences[request].state = state

    def commit(self, request: str, tokens: list[int]) -> None:
        self.cache.publish(request, tokens)

    def release(self, request: str) -> None:
        self.cache.finish(request)

    def flush(self) -> None:
        self.cache.reset_prefix_cache()

    def audit(self) -> list[Pool | Tally]:
        blocks, checkpoints = self.cache.blocks, self.cache.checkpoints
        users = Counter(block for sequence in self.cache.sequences.values() for block in sequence.blocks)
        return [
            Pool("blocks", blocks.size, {"the unused": list(blocks.unused), "requests": list(users)}),
            Pool("checkpoints", checkpoints.size, {"the unused": list(checkpoints.unused)}),
            *(Tally(f"users of block ({block})", blocks.users[block], users[block]) for block in blocks.users | users),
        ]
