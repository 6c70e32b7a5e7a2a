"""The store `ucm`: the Posix stage of the installed UCM wheel, with block ids from its own SGLang connector."""

import sys
from collections import deque
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import MagicMock

import numpy as np

from hybridcheck_reference.store import Promises, Shard, StoreSpec

# UCM's own defaults start 300 threads and make 4,096 folders.
DEFAULTS = {
    "io_direct": False,
    "data_dir_shard_bytes": 0,
    "posix_data_trans_concurrency": 4,
    "posix_lookup_concurrency": 2,
    "posix_gc_enable": False,  # its list of live instances would count the closed ones (see `close`)
}
OURS = ("storage_backends", "store_pipeline", "device_id", "tensor_size", "shard_size", "block_size")

# UCM's wrappers import these for type hints and for calls that are not made here. SGLang would also want a GPU.
for _name in ("torch", "yaml"):
    if not find_spec(_name):
        sys.modules[_name] = MagicMock(Tensor=object)
sys.modules.setdefault("sglang.srt.distributed.parallel_state", MagicMock())
_pipeline = import_module("ucm.store.pipeline.connector")
_sglang = import_module("ucm.integration.sglang.ucm_connector")


class UcmPosix:
    description = f"UCM {version(packages_distributions()['ucm'][0])}, Posix store"
    _closed: ClassVar[deque[object]] = deque()
    _max_closed = 32

    def __init__(self, spec: StoreSpec) -> None:
        if len(set(spec.tensor_size_list)) > 1:
            raise ValueError("UCM's Posix store takes tensors of one size only")
        if spec.options.get("posix_io_engine") == "aio":
            UcmPosix._max_closed = 4  # each takes a sixteenth of the whole machine's default quota
        shard_bytes = sum(spec.tensor_size_list)
        ours = ([spec.folder], "Posix", 0, spec.tensor_size_list[0], shard_bytes, shard_bytes * spec.num_shards)
        self._store = _pipeline.UcmPipelineStore({**DEFAULTS, **spec.options, **dict(zip(OURS, ours, strict=True))})
        pool = SimpleNamespace(dtype=spec.dtype, page_size=spec.page_size, layout=spec.layout)
        config = SimpleNamespace(model_name=spec.model, is_mla_model=spec.is_mla, tp_rank=spec.tp_rank, tp_size=2)
        self._connector = _sglang.SglangUcmConnector(None, pool, config, [spec.folder])

    @staticmethod
    def promises(options: dict[str, Any]) -> Promises:
        if taken := [name for name in OURS if name in options]:
            raise ValueError(f"{taken[0]} follows from each case, and files go only in a scratch folder")
        is_aio = options.get("posix_io_engine") == "aio"  # which renames a file some time after its task has ended
        return Promises(
            "either" if is_aio else "last",
            is_visible_at_once=not is_aio,
            has_shards=True,
            alignment_bytes=4096 if is_aio or options.get("io_direct") else 1,
            variants=({}, {"posix_data_trans_concurrency": 2}),
        )

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        return list(self._store.lookup(self._ids(keys)))

    def count_leading(self, keys: Sequence[bytes]) -> int:
        return int(self._store.lookup_on_prefix(self._ids(keys))) + 1

    def find_last(self, keys: Sequence[bytes]) -> int:
        return int(self._store.lookup_on_reverse(self._ids(keys)))

    def dump(self, shards: Sequence[Shard]) -> None:
        self._store.wait(self._store.dump_data(*self._arguments(shards)))

    def load(self, shards: Sequence[Shard]) -> None:
        self._store.wait(self._store.load_data(*self._arguments(shards)))

    def close(self) -> None:
        """Destroying an instance takes four seconds, in which its threads sleep. So it idles until its process ends."""
        self._closed.append(self._store)
        if len(self._closed) > 2 * self._max_closed:
            self._closed.popleft()

    @classmethod
    def wants_new_process(cls) -> bool:
        return len(cls._closed) >= cls._max_closed

    def _ids(self, keys: Sequence[bytes]) -> list[bytes]:
        return list(self._connector._encode_keys(self._connector._get_physical_keys([key.hex() for key in keys])))

    def _arguments(self, shards: Sequence[Shard]) -> tuple[list[bytes], list[int], list[list[int]]]:
        addresses = [[np.frombuffer(tensor, np.uint8).ctypes.data for tensor in shard.tensors] for shard in shards]
        return self._ids([shard.key for shard in shards]), [shard.number for shard in shards], addresses
