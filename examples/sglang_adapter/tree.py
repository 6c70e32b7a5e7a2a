"""A request's way through `UnifiedRadixCache`, by the calls that SGLang's scheduler makes."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.allocation import alloc_req_slots
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from hybridcheck import Config, Pool, Retains, Reuse, Tally
from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.declarations import declarations

Slots = NDArray[np.int64]
MAMBA_CHUNK_TOKENS = 64
EVERYTHING = 1 << 30


class SGLangTree(Adapter):
    case_policy = "sglang"

    def __init__(self, core: str) -> None:
        self.core = core
        self.requests: dict[str, Req] = {}

    def retains(self, config: Config) -> list[Retains]:
        return declarations(config, "main")

    def configure(self, page_tokens: int, **options: Any) -> None:
        """SGLang's settings are global, and its pools read them when they are made."""
        self.page_tokens = page_tokens
        self.args = ServerArgs(model_path="dummy", page_size=page_tokens, **options)
        self.args._mamba_cache_chunk_size = MAMBA_CHUNK_TOKENS
        set_global_server_args_for_scheduler(self.args)

    def build(self, rows: Any, allocator: Any, *slots: TreeSlot, window_tokens: int | None = None) -> None:
        self.rows, self.allocator, self.window_tokens = rows, allocator, window_tokens
        self.storage = kv_storage_of(rows, allocator)
        self.storage.bind_window_retention(window_tokens, None)
        self.params = CacheInitParams(
            disable=False,
            req_to_token_pool=rows,
            token_to_kv_pool_allocator=allocator,
            page_size=self.page_tokens,
            sliding_window_size=window_tokens,
            tree_core_backend=self.core,
            tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN), *slots),
        )
        self.cache = UnifiedRadixCache(self.params)
        self.cache._evict, self.cache.evict_host = map(self._counted, (self.cache._evict, self.cache.evict_host))
        self.requests, self._prompts, self._ends = {}, dict[str, int](), dict[str, int]()

    def match(self, request: str, tokens: list[int], namespace: str) -> Reuse:
        """A request that comes back after a pause has outputs, as one that SGLang has retracted does."""
        length = self._prompts.setdefault(request, len(tokens))
        req = Req(request, "", array("q", tokens[:length]), SamplingParams(), extra_key=namespace or None)
        req.output_ids.extend(tokens[length:])
        reuse = self.find(req)
        req.lock = self.cache.lock(req.last_node)
        alloc_req_slots(self.storage, getattr(self.allocator, "state", None), [req], self.cache)
        self.requests[request], self._ends[request] = req, len(tokens)
        self._write_row(req, 0, self.cache.prefix_device_indices(req))
        return reuse

    def find(self, req: Req) -> Reuse:
        req.init_next_round_input(self.cache)
        return Reuse(req.prefix_len)

    def allocate(self, request: str, end: int) -> bool:
        req, page = self.requests[request], self.page_tokens
        start, is_decoding = req.kv.kv_allocated_len, end > self._ends[request]
        if is_decoding and self.window_tokens:
            self.storage.advance(req, start - 1, window=self.window_tokens, shares_prefixes=True)
        needed = (-start // page - -end // page) * page
        common.evict_from_tree_cache(self.cache, needed)
        if self.allocator.available_size() < needed:  # as the scheduler checks; a failed allocation is fatal there
            self.num_evictions += 1
            return False
        before, after = torch.tensor([start]), torch.tensor([end])
        last = torch.tensor([self.slots(request)[-1] if start else -1])
        if page == 1:
            slots = self.allocator.alloc(end - start)
        elif is_decoding:
            slots = self.allocator.alloc_decode(after, after, last)
        else:
            slots = self.allocator.alloc_extend(before, before, after, after, last, end - start)
        self._write_row(req, start, slots)
        return True

    def commit(self, request: str, tokens: list[int]) -> None:
        req = self.requests[request]
        if len(tokens) <= self._ends[request]:
            req.extend_end = len(tokens)
            common.checkpoint_kv_cache(req, self.cache)
        else:
            req.output_ids.append(tokens[-1])

    def finish(self, request: str) -> None:
        req = self.requests[request]
        req.output_ids.append(0)  # the last output has no state, so its value is never looked at
        req.finished_reason = FINISH_LENGTH(len(req.output_ids))

    def release(self, request: str) -> None:
        req = self.requests.pop(request)
        if req.kv.kv_allocated_len:
            common.release_kv_cache(req, self.cache, checkpoint=req.finished())
        else:  # SGLang's scheduler would not have given it a row yet
            self.cache.unlock(req.lock)
            self.cache.on_release(req, checkpointed=False)
            self.storage.release_row(req)

    def flush(self) -> None:
        type(self.cache)._evict(self.cache, EvictParams(num_tokens=EVERYTHING))  # which is not a lack of room

    def audit(self) -> list[Pool | Tally]:
        if not self.requests:
            self.cache.sanity_check()
        owners = self.owned_slots()
        evictable, locked = self.cache.full_evictable_size(), self.cache.full_protected_size()
        shared = [self.slots(name)[: req.kv.cache_protected_len] for name, req in self.requests.items()]
        return [
            self.ledger("Full pages", getattr(self.allocator, "full_attn_allocator", self.allocator), owners),
            Tally("tokens in the tree", evictable + locked, len(owners["the tree"])),
            Tally("locked tokens", locked, len(np.unique(np.concatenate([np.empty(0, np.int64), *shared])))),
        ]

    def slots(self, request: str) -> Slots:
        kv = self.requests[request].kv
        return np.array(self.rows.req_to_token[kv.req_pool_idx, : kv.kv_allocated_len].numpy(), np.int64)

    def owned_slots(self) -> dict[str, Slots]:
        own = {f"request {name}": self.slots(name)[req.kv.cache_protected_len :] for name, req in self.requests.items()}
        return {"the tree": self.cache.all_values_flatten().long().numpy(), **own}

    def ledger(self, name: str, allocator: Any, owners: dict[str, Slots]) -> Pool:
        """Page 0 is padding, so it is counted as -1, which nobody may own."""
        pages = {owner: slots[:: self.page_tokens] // self.page_tokens - 1 for owner, slots in owners.items()}
        free = allocator.get_all_free_pages().numpy() - 1
        return Pool(name, allocator.size // self.page_tokens, {"the free list": free, **pages})

    def _write_row(self, req: Req, start: int, slots: torch.Tensor) -> None:
        self.rows.write((req.kv.req_pool_idx, slice(start, start + len(slots))), slots.int())
        req.kv.set_row_len(start + len(slots))

    def _counted(self, evict: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **options: Any) -> Any:
            self.num_evictions += 1
            return evict(*arguments, **options)

        return counted
