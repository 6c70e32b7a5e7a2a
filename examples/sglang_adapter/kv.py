"""The witness's rows in SGLang's plain KV pool, and its recurrent state in the Mamba pool."""

import numpy as np
import torch
from msgspec.structs import replace
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.kv.plan import TREE_STATE, TreeSlot
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, HybridReqToTokenPool, MHATokenToKVPool, ReqToTokenPool

from hybridcheck import Bytes, CacheAdapter, Config, Pool, Retains, Reuse, Tally
from hybridcheck.drivers.sglang.v4_pools import as_bytes

from .plain_pool import ON_CPU
from .tree import MAMBA_CHUNK_TOKENS, SGLangTree


class SGLangFull(SGLangTree, CacheAdapter):
    """Half of a row is the key and half the value, of one head in one layer."""

    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        size, page = config.device_tokens, config.page_tokens
        self.configure(page)
        pool = MHATokenToKVPool(size, page, torch.float32, 1, row_bytes // 8, 1, **ON_CPU)
        allocator = (
            TokenToKVPoolAllocator(size, torch.float32, "cpu", pool, False)
            if page == 1
            else PagedTokenToKVPoolAllocator(size, page, torch.float32, "cpu", pool, False)
        )
        self.build(ReqToTokenPool(config.running_max_req_size, size, **ON_CPU), allocator)
        self.halves = [as_bytes(half) for half in pool.get_kv_buffer(0)]

    def write(self, request: str, start: int, rows: Bytes) -> None:
        for buffer, half in zip(self.halves, np.split(rows, 2, axis=1), strict=True):
            buffer[self.slots(request)[start:]] = half

    def read(self, request: str, end: int) -> Bytes:
        return np.concatenate([buffer[self.slots(request)[:end]] for buffer in self.halves], axis=1)


class SGLangMamba(SGLangFull):
    """Pages are single tokens, since larger ones need snapshots that SGLang takes inside its kernels."""

    family = "linear_full"

    def retains(self, config: Config) -> list[Retains]:
        return [replace(each, page_tokens=1) for each in super().retains(config)]

    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        size, num_rows = config.device_tokens, config.running_max_req_size
        self.configure(1)
        # The state is split between the two buffers: 3 columns of 3 channels, and 1 x 1 x n of the SSM's.
        shape = Mamba2StateShape(conv=[(3, 3)], temporal=(1, 1, state_bytes // 4 - 9), **_NO_KERNEL_SIZES)
        dtype = Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
        rows = HybridReqToTokenPool(
            size=num_rows,
            mamba_size=config.checkpoint_slots + 3 * num_rows,  # its own, one that it locks, and one to insert
            mamba_spec_state_size=num_rows,
            row_width=size,
            cache_params=Mamba2CacheParams(shape=shape, layers=[1], dtype=dtype),
            mamba_layer_ids=[1],
            enable_mamba_extra_buffer=False,
            **ON_CPU,
        )
        pool = HybridLinearKVPool(size, torch.float32, 1, 1, row_bytes // 8, [0], mamba_pool=rows.mamba_pool, **ON_CPU)
        allocator = TokenToKVPoolAllocator(size, torch.float32, "cpu", pool, False)
        allocator.state = rows.state
        self.build(
            rows, allocator, TreeSlot(component="MAMBA", family=TREE_STATE, checkpoint_interval=MAMBA_CHUNK_TOKENS)
        )
        self.halves = [as_bytes(half) for half in pool.get_kv_buffer(0)]
        states = rows.mamba_pool.mamba_cache
        self.parts = [as_bytes(states.conv[0][0]), as_bytes(states.temporal[0])]

    def match(self, request: str, tokens: list[int], namespace: str) -> Reuse:
        """SGLang leaves the copy from the tree's state, or the clearing, to the forward pass."""
        reuse = super().match(request, tokens, namespace)
        kv = self.requests[request].kv
        if kv.mamba_cow_src_index is not None:
            self.rows.mamba_pool.copy_from(kv.mamba_cow_src_index.view(1), kv.mamba_pool_idx.view(1))
        elif kv.mamba_needs_clear:
            self.rows.mamba_pool.clear_slots(kv.mamba_pool_idx.view(1))
        kv.mamba_cow_src_index, kv.mamba_needs_clear = None, False
        return reuse

    def read_state(self, request: str) -> Bytes:
        return np.concatenate([part[self._state_slot(request)] for part in self.parts])

    def write_state(self, request: str, state: Bytes) -> None:
        for part, content in zip(self.parts, np.split(state, [self.parts[0].shape[1]]), strict=True):
            part[self._state_slot(request)] = content

    def audit(self) -> list[Pool | Tally]:
        allocator = self.rows.mamba_allocator
        owners = {"the free list": allocator.free_slots, "the tree": self.cache.all_mamba_values_flatten()}
        slots = {owner: held.long().numpy() - 1 for owner, held in owners.items()}
        slots |= {f"request {name}": np.array([self._state_slot(name) - 1]) for name in self.requests}
        return [*super().audit(), Pool("state slots", allocator.size, slots)]

    def _state_slot(self, request: str) -> int:
        return int(self.requests[request].kv.mamba_pool_idx)


_NO_KERNEL_SIZES = dict.fromkeys(
    ("intermediate_size", "conv_dim", "ssm_state_size", "num_heads", "head_dim", "state_size", "conv_kernel"), 1
)
