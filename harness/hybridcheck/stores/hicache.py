"""The stores `hicache:CLASS`: any of SGLang's storage backends, built by SGLang's own factory."""

import os
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import count
from typing import Any

import torch
from sglang.srt.mem_cache import hicache_storage as upstream
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from torch import Tensor

from hybridcheck.core.errors import suggest
from hybridcheck_reference.store import Shard, StoreSpec

AUXILIARY_POOLS = ("swa", "mamba")


class HostPool:
    """Stands in for SGLang's host pool. A page is whatever tensors a call has given it, so the guards stay in place."""

    def __init__(self, spec: StoreSpec) -> None:
        self.layout, self.page_size, self.dtype = spec.layout, spec.page_size, getattr(torch, spec.dtype)
        self._page_bytes = sum(spec.tensor_size_list)
        self.kv_buffer = self.get_dummy_flat_data_page()
        self._pages: dict[int, list[Tensor]] = {}
        self._next_index = count(0, self.page_size)

    def borrow(self, pages: Sequence[Sequence[memoryview]]) -> Tensor:
        """Returns their host indices."""
        starts = [next(self._next_index) for _ in pages]
        for start, tensors in zip(starts, pages, strict=True):
            self._pages[start] = [torch.frombuffer(tensor, dtype=torch.uint8) for tensor in tensors]
        return torch.tensor([start + offset for start in starts for offset in range(self.page_size)], dtype=torch.int64)

    def get_size_per_token(self) -> int:
        return self._page_bytes // self.page_size

    def get_page_buffer_meta(self, indices: Tensor) -> tuple[list[int], list[int]]:
        tensors = [tensor for index in indices[:: self.page_size].tolist() for tensor in self._pages[index]]
        return [tensor.data_ptr() for tensor in tensors], [len(tensor) for tensor in tensors]

    def get_dummy_flat_data_page(self) -> Tensor:
        return torch.zeros(self._page_bytes, dtype=torch.uint8).view(self.dtype)

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        return torch.cat(self._pages[index]).view(self.dtype)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        tensors = self._pages[index]
        for tensor, part in zip(
            tensors, data_page.view(torch.uint8).split_with_sizes([*map(len, tensors)]), strict=True
        ):
            tensor.copy_(part)


class HiCacheStore:
    backend_name: str
    location: dict[str, str]  # of a class that SGLang does not know

    def __init__(self, spec: StoreSpec) -> None:
        self._spec, self._pool = spec, HostPool(spec)
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = spec.folder  # it comes before any option
        options = {
            key: value.replace("{dir}", spec.folder) if isinstance(value, str) else value
            for key, value in spec.options.items()
        }
        config = upstream.HiCacheStorageConfig(
            **dict.fromkeys(("pp_rank", "attn_cp_rank"), 0),
            **dict.fromkeys(("pp_size", "attn_cp_size"), 1),
            tp_rank=spec.tp_rank,
            tp_size=2,
            is_mla_model=spec.is_mla,
            enable_storage_metrics=False,
            is_page_first_layout=spec.layout == "page_first",
            model_name=spec.model,
            extra_config=options | self.location,
        )
        self._backend = StorageBackendFactory.create_backend(self.backend_name, config, self._pool)
        self._backend.register_mem_pool_host(self._pool)
        self._is_zero_copy = type(self._backend).batch_get_v1 is not upstream.HiCacheStorage.batch_get_v1
        if type(self._backend).batch_exists_v2 is not upstream.HiCacheStorage.batch_exists_v2:
            self.hybrid_hit = self._hybrid_hit

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._backend.exists(key.hex()) for key in keys]

    def count_leading(self, keys: Sequence[bytes]) -> int:
        return int(self._backend.batch_exists([key.hex() for key in keys]))

    def dump(self, shards: Sequence[Shard]) -> None:
        keys, indices = [shard.key.hex() for shard in shards], self._pool.borrow([shard.tensors for shard in shards])
        if self._is_zero_copy:
            is_done = all(self._backend.batch_set_v1(keys, indices))
        else:
            is_done = self._backend.batch_set(keys, [*map(self._pool.get_data_page, self._starts(indices))])
        if not is_done:
            raise OSError("the backend reports a failed set")

    def load(self, shards: Sequence[Shard]) -> None:
        keys, indices = [shard.key.hex() for shard in shards], self._pool.borrow([shard.tensors for shard in shards])
        if self._is_zero_copy:
            is_done = all(self._backend.batch_get_v1(keys, indices))
        else:
            pages = self._backend.batch_get(keys, [self._pool.get_dummy_flat_data_page() for _ in keys]) or [None]
            if is_done := all(page is not None for page in pages):
                for index, page in zip(self._starts(indices), pages, strict=True):
                    self._pool.set_from_flat_data_page(index, page)
        if not is_done:
            raise OSError("the backend reports a failed get")

    def close(self) -> None:
        self._backend.close()

    def _hybrid_hit(self, keys: Sequence[bytes], pools: Sequence[tuple[int, Sequence[bytes]]]) -> int:
        queries = []
        for name, (trailing, present) in zip(AUXILIARY_POOLS, pools, strict=False):
            pool = HostPool(self._spec)
            indices = pool.borrow(
                [[memoryview(bytearray(size)) for size in self._spec.tensor_size_list]] * max(1, len(present))
            )
            self._backend.register_mem_host_pool_v2(pool, name)
            if present:
                self._backend.batch_set_v2([upstream.PoolTransfer(name, indices, keys=[key.hex() for key in present])])
            policy = upstream.PoolHitPolicy.TRAILING_PAGES if trailing else upstream.PoolHitPolicy.ALL_PAGES
            queries.append(upstream.PoolTransfer(name, keys=[key.hex() for key in keys[-trailing:]], hit_policy=policy))
        return int(self._backend.batch_exists_v2([key.hex() for key in keys], queries).kv_hit_pages)

    def _starts(self, indices: Tensor) -> list[int]:
        return indices[:: self._pool.page_size].tolist()


def factory_for(name: str) -> type[HiCacheStore]:
    """`name` is one of SGLang's classes, or `module.Class` for what SGLang calls a dynamic backend."""
    module, _, class_name = name.rpartition(".")
    known = {entry["class_name"]: backend for backend, entry in StorageBackendFactory._registry.items()}
    if module:
        getattr(import_module(module), class_name)
    elif name not in known:
        raise LookupError(f"SGLang has no such backend; {suggest(name, known)}")
    attributes: dict[str, Any] = {
        "describe": staticmethod(lambda options: f"{name} on SGLang {version('sglang')}"),
        "backend_name": "dynamic" if module else known[name],
        "location": {"backend_name": class_name, "module_path": module, "class_name": class_name} if module else {},
    }
    return type(class_name, (HiCacheStore,), attributes)
