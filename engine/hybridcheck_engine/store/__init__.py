"""The bundled store: a Posix stage, with or without a Cache stage in front of it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from hybridcheck_engine.store.cache import CacheStage
from hybridcheck_engine.store.options import StoreOptions, parse_options
from hybridcheck_engine.store.pipeline import Pipeline
from hybridcheck_engine.store.posix import PosixStage
from hybridcheck_reference.store import Promises, StoreSpec


class BundledStore(Pipeline):
    """As in UCM, a Cache stage takes device tensors unless `cache_use_host_buffer` is set."""

    def __init__(self, spec: StoreSpec) -> None:
        self.options: StoreOptions = parse_options(spec.options)
        posix = PosixStage(Path(spec.folder), spec.tensor_size_list, spec.num_shards, self.options.io_direct)
        stage = posix if self.options.store_pipeline == "Posix" else CacheStage(posix, self.options)
        super().__init__(stage, _identity(spec), self.options.cache_h2h_worker_number)


class HostPoolStore(BundledStore):
    """The store behind a host pool. Only MLA's primary KV gets a Cache stage."""

    def __init__(self, spec: StoreSpec) -> None:
        pipeline = "Cache|Posix" if spec.is_mla and spec.pool == "kv" else "Posix"
        chosen = {"store_pipeline": pipeline, "cache_use_host_buffer": True}
        super().__init__(replace(spec, options={**chosen, **spec.options}))

    @staticmethod
    def describe(options: dict[str, Any]) -> str:
        return "the bundled store"

    @staticmethod
    def promises(options: dict[str, Any]) -> Promises:
        parse_options({"cache_use_host_buffer": True, **options})
        pipelines: list[dict[str, Any]] = [
            {"store_pipeline": "Posix"},
            {"store_pipeline": "Cache|Posix"},
            {"store_pipeline": "Cache|Posix", "cache_h2h_worker_number": 2, "cache_buffer_blocks": 1},
        ]
        variants = tuple(pipeline | {"io_direct": is_direct} for pipeline in pipelines for is_direct in (False, True))
        refused = ({"cache_sdma_direct": True}, {"use_gdr": True}, {"gpu_kv_buffer_addrs": [4096]})
        uses_host_buffer = options.get("cache_use_host_buffer", True)
        return Promises("last", has_shards=True, variants=variants, refuses=refused if uses_host_buffer else ())


def _identity(spec: StoreSpec) -> bytes:
    """All that gives a key's bytes their meaning."""
    rank = 0 if spec.is_mla else spec.tp_rank
    sizes = (spec.page_size, spec.num_shards, *spec.tensor_size_list)
    return xxhash.xxh3_128_digest(repr((spec.model, spec.dtype, spec.layout, spec.pool, rank, sizes)).encode())
