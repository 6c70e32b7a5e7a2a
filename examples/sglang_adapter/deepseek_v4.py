"""DeepSeek-V4 on SGLang's Full and SWA tree."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.kv.plan import TREE_WINDOW, TreeSlot
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

from hybridcheck import Bytes, Config, DeepseekV4Config, Pool, Retains, Reuse, Tally, V4Adapter
from hybridcheck.drivers.sglang.v4_pools import LAYER_RATIOS, RealPool
from hybridcheck_reference.events import StoredComponent

from .hicache import PREFETCH_POLICY, HiCache
from .plain_pool import ON_CPU, PlainPool
from .tree import SGLangTree, Slots


class SGLangV4(SGLangTree, V4Adapter):
    features = frozenset({"host", "storage"})
    follows_until_eviction = True
    tiers: HiCache | None = None

    def reset(self, config: DeepseekV4Config, row_shapes: dict[str, tuple[int, int]]) -> None:
        size, page, window = config.device_tokens, config.page_size, config.sliding_window
        fine, coarse = config.compress_ratios
        self._ratios = {"c4": fine, "key": fine, "c128": coarse}
        # After a branch point SGLang retires no more until the next insert, so a request can hold a chunk more.
        window_tokens = config.num_window_pages * page + -(-min(size, config.chunk_tokens) // page) * page
        self.tiers = HiCache(config) if config.host_pages else None
        self.configure(page, **(self.tiers.options if self.tiers else {}))
        self.memory = (
            RealPool(config, row_shapes, _real_pool(config, window_tokens))
            if (page, fine, coarse) == (256, 4, 128)
            else PlainPool(config, row_shapes, window_tokens)
        )
        pool = self.memory.pool
        allocator = SWATokenToKVPoolAllocator(size, window_tokens, page, pool.dtype, "cpu", pool, need_sort=False)
        rows = ReqToTokenPool(config.running_max_req_size, size, **ON_CPU)
        self.build(rows, allocator, TreeSlot(component="SWA", family=TREE_WINDOW, window=window), window_tokens=window)
        self._poisoned = [np.empty(0, np.int64)] * 2
        if self.tiers:
            self.tiers.attach(self.cache, self.args, self.params)

    def retains(self, config: Config) -> list[Retains]:
        return super().retains(replace(config, hicache_storage_prefetch_policy=PREFETCH_POLICY))

    def find(self, req: Req) -> Reuse:
        return self.tiers.restore(req) if self.tiers else super().find(req)

    def write(self, request: str, component: str, start: int, rows: Bytes) -> None:
        self.memory.write(component, self._places(request, component, start, start + len(rows)), rows)

    def read(self, request: str, component: str, start: int, end: int) -> Bytes:
        return self.memory.read(component, self._places(request, component, start, end))

    def commit(self, request: str, tokens: list[int]) -> None:
        super().commit(request, tokens)
        self._settle()

    def release(self, request: str) -> None:
        super().release(request)
        self._settle()

    def flush(self) -> None:
        super().flush()
        self._settle()

    def flush_host(self) -> None:
        if self.tiers:
            self.tiers.flush_host()

    def flush_storage(self) -> None:
        self.cache.clear_storage_backend()

    def storage_files(self, component: StoredComponent | None = None) -> list[Path]:
        return self.tiers.files(component) if self.tiers else []

    def audit(self) -> list[Pool | Tally]:
        """A tombstone or a retired row that still maps to a window slot shows as a second owner of that slot."""
        owners, num_shifted = {}, 0
        for owner, slots in self.owned_slots().items():
            mapped = self.memory.window_slots(slots)
            owners[owner] = mapped[mapped > 0]
            num_shifted += int(((mapped - slots)[mapped > 0] % self.page_tokens > 0).sum())
        recorded = self.cache.window_evictable_size("swa") + self.cache.window_protected_size("swa")
        return [
            *super().audit(),
            self.ledger("window pages", self.allocator.swa_attn_allocator, owners),
            Tally("window tokens in the tree", recorded, len(owners["the tree"])),
            Tally("window slots at another offset than their Full slot", 0, num_shifted),
            *([] if self.requests else [Tally("locked window tokens", self.cache.window_protected_size("swa"), 0)]),
        ]

    def close(self) -> None:
        if self.tiers:
            self.tiers.close()

    def _places(self, request: str, component: str, start: int, end: int) -> Slots:
        """An entry goes by its group's last token."""
        ratio = self._ratios.get(component, 1)
        positions = np.arange(start + 1, end + 1) * ratio - 1
        row = self.requests[request].kv.req_pool_idx
        return self.memory.locate(component, self.slots(request)[positions], positions, row)

    def _settle(self) -> None:
        """Ends all copies, and poisons the pages just freed, or stale bytes could pass for restored ones."""
        if self.tiers:
            self.tiers.settle()
        allocators = (self.allocator.full_attn_allocator, self.allocator.swa_attn_allocator)
        free = [allocator.get_all_free_pages().numpy().copy() for allocator in allocators]
        self.memory.poison(*(np.setdiff1d(now, before) for now, before in zip(free, self._poisoned, strict=True)))
        self._poisoned = free


def _real_pool(config: DeepseekV4Config, window_tokens: int) -> DeepSeekV4TokenToKVPool:
    size, num_rows = config.device_tokens, config.running_max_req_size
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=num_rows,
        swa_size=window_tokens,
        c4_size=size // 4,
        c128_size=size // 128,
        c4_state_pool_size=window_tokens // 256 * 8,
        c128_state_pool_size=(num_rows + 1) * 128,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(LAYER_RATIOS),
        compression_ratios=LAYER_RATIOS,
        sliding_window=config.sliding_window,
        **ON_CPU,
    )
