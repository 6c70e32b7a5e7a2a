"""The adapter for `block_cache`. From this folder: hybridcheck fuzz --target block_adapter:BlockAdapter"""

from collections import Counter

import numpy as np
from block_cache import BlockManager

from hybridcheck.adapter import Bytes, CacheAdapter, Config, Pool, Tally


class BlockAdapter(CacheAdapter):
    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        self.manager = BlockManager(config.device_tokens // config.page_tokens, config.page_tokens)
        self.kv = np.zeros((config.device_tokens, row_bytes), np.uint8)

    def match(self, request: str, tokens: list[int], namespace: str) -> int:
        return self.manager.admit(request, tokens, salt=namespace)

    def allocate(self, request: str, end: int) -> bool:
        return self.manager.grow(request, end)

    def write(self, request: str, start: int, rows: Bytes) -> None:
        self.kv[[self.manager.slot(request, start + i) for i in range(len(rows))]] = rows

    def read(self, request: str, end: int) -> Bytes:
        return self.kv[[self.manager.slot(request, i) for i in range(end)]]

    def commit(self, request: str, tokens: list[int]) -> None:
        self.manager.cache_full_blocks(request, tokens)

    def release(self, request: str) -> None:
        self.manager.finish(request)

    def flush(self) -> None:
        self.manager.reset_prefix_cache()

    def audit(self) -> list[Pool | Tally]:
        blocks = self.manager.blocks
        holders = Counter(block.id for table in self.manager.tables.values() for block in table.blocks)
        owners = {"the free queue": [block.id for block in self.manager.free], "requests": list(holders)}
        counts = [Tally(f"references to block ({block.id})", block.ref_count, holders[block.id]) for block in blocks]
        return [Pool("blocks", len(blocks), owners), *counts]
