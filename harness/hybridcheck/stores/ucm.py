"""The store `ucm`: UCM's `Posix` or `Cache|Posix` pipeline, with block ids from its own SGLang connector."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import MagicMock

import numpy as np

from hybridcheck.simulator import ucm_stores
from hybridcheck.simulator.ucm_stores import CACHE_POSIX, DEFAULTS
from hybridcheck.stores.invariants import Broken
from hybridcheck_reference.store import Promises, Shard, StoreSpec

OURS = ("storage_backends", "device_id", "tensor_size", "tensor_size_list", "shard_size", "block_size")
OURS_FOR_CACHE = ("unique_id", "share_buffer_enable", "cache_buffer_capacity_gb")
# Each `aio` instance takes a sixteenth of the whole machine's default quota. No generated case starts more than 12.
MAX_IDLE_AIO, IDLE_AIO_OF_SPENT_PROCESS = 15, 4
HOST_BUFFER = "cache_use_host_buffer"
# A variant of ours, which turns host buffers off. The two paths must lay a shard's tensors out in the same order.
DEVICE_PATH = "device_path"
REFUSED_WITH_HOST_BUFFER = (
    {"cache_sdma_direct": True},
    {"use_gdr": True},
    {"gpu_kv_buffer_addrs": [4096], "gpu_kv_buffer_sizes": [4096]},
)

# UCM's wrappers import these for type hints and for calls that are not made here. SGLang would also want a GPU.
for _name in ("torch", "yaml"):
    if not find_spec(_name):
        sys.modules[_name] = MagicMock(Tensor=object)
sys.modules.setdefault("sglang.srt.distributed.parallel_state", MagicMock())
_pipeline = import_module("ucm.store.pipeline.connector")
_sglang = import_module("ucm.integration.sglang.ucm_connector")


class Ucm:
    _closed: ClassVar[deque[object]] = deque()

    def __init__(self, spec: StoreSpec) -> None:
        config = {**DEFAULTS, **spec.options, "storage_backends": [spec.folder], "device_id": 0}
        self._uses_aio = config.get("posix_io_engine") == "aio"
        if self._uses_aio and "timeout_ms" not in spec.options:
            del config["timeout_ms"]  # without UCM's own, a run can hang
        if config.pop(DEVICE_PATH, False):
            config[HOST_BUFFER] = False
        self._has_cache, self._uses_host_buffer = _has_cache(config), config.get(HOST_BUFFER)
        if self._has_cache:
            config = ucm_stores.with_cache_stage(config, spec.tensor_size_list, spec.num_shards)
        elif len(set(spec.tensor_size_list)) > 1:
            raise ValueError("UCM's Posix store takes tensors of one size only")
        else:
            shard_bytes = sum(spec.tensor_size_list)
            config |= {"tensor_size": spec.tensor_size_list[0], "shard_size": shard_bytes}
            config["block_size"] = shard_bytes * spec.num_shards
        self._folder, self._store = Path(spec.folder), _pipeline.UcmPipelineStore(config)
        pool = SimpleNamespace(dtype=spec.dtype, page_size=spec.page_size, layout=spec.layout)
        model = SimpleNamespace(model_name=spec.model, is_mla_model=spec.is_mla, tp_rank=spec.tp_rank, tp_size=2)
        self._connector = _sglang.SglangUcmConnector(None, pool, model, [spec.folder])

    @staticmethod
    def describe(options: dict[str, Any]) -> str:
        root = Path(import_module("ucm").__path__[0]).parent
        wheels = (each for each in distributions(path=[str(root)]) if each.name.replace("_", "-").startswith("uc-man"))
        title = f"UCM {next((each.version for each in wheels), f'at {root}')}"
        if not _has_cache(options):
            return f"{title}, Posix store"
        return f"{title}, {CACHE_POSIX} {'on host buffers' if options.get(HOST_BUFFER) else 'over a stand-in for CUDA'}"

    @staticmethod
    def promises(options: dict[str, Any]) -> Promises:
        _check_options(options)
        is_aio = options.get("posix_io_engine") == "aio"  # which renames a file some time after its task has ended
        variants: tuple[dict[str, Any], ...] = ({}, {"posix_data_trans_concurrency": 2})
        if not _has_cache(options):
            return Promises(
                "either" if is_aio else "last",
                is_visible_at_once=not is_aio,
                has_shards=True,
                alignment_bytes=ucm_stores.ALIGNMENT_BYTES if is_aio or options.get("io_direct") else 1,
                variants=variants,
            )
        variants += ({"io_direct": True},)  # for which the stage's own buffer is aligned, and a caller's need not be
        if not options.get(HOST_BUFFER):
            return Promises(is_visible_at_once=False, has_shards=True, variants=variants)
        variants += ({DEVICE_PATH: True},)
        return Promises(is_visible_at_once=False, has_shards=True, variants=variants, refuses=REFUSED_WITH_HOST_BUFFER)

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        return list(self._store.lookup(self._ids(keys)))

    def count_leading(self, keys: Sequence[bytes]) -> int:
        return int(self._store.lookup_on_prefix(self._ids(keys))) + 1

    def find_last(self, keys: Sequence[bytes]) -> int:
        return int(self._store.lookup_on_reverse(self._ids(keys)))

    def dump(self, shards: Sequence[Shard]) -> None:
        self._transfer(self._store.dump_data, shards)

    def load(self, shards: Sequence[Shard]) -> None:
        self._transfer(self._store.load_data, shards)

    def is_written(self, key: bytes) -> bool:
        return ucm_stores.has_file(self._folder, *self._ids([key]))

    def watch_copies(self, before_copy: Callable[[], None]) -> None:
        if self._has_cache:
            ucm_stores.cuda_runtime().watch_copies(before_copy)

    def close(self) -> None:
        """An `aio` instance idles until its process ends. Destroying one takes seconds, and can hang a later case."""
        if self._uses_aio:
            self._closed.append(self._store)
            if len(self._closed) > MAX_IDLE_AIO:
                self._closed.popleft()
        del self._store

    @classmethod
    def wants_new_process(cls) -> bool:
        return len(cls._closed) >= IDLE_AIO_OF_SPENT_PROCESS

    def _ids(self, keys: Sequence[bytes]) -> list[bytes]:
        return list(self._connector._encode_keys(self._connector._get_physical_keys([key.hex() for key in keys])))

    def _transfer(self, submit: Callable[..., object], shards: Sequence[Shard]) -> None:
        ids, numbers = self._ids([shard.key for shard in shards]), [shard.number for shard in shards]
        addresses = [[np.frombuffer(tensor, np.uint8).ctypes.data for tensor in shard.tensors] for shard in shards]
        num_copies = self._num_device_copies()
        self._store.wait(submit(ids, numbers, addresses))
        if self._uses_host_buffer and self._num_device_copies() > num_copies:
            raise Broken("options.device-copy", f"with {HOST_BUFFER}, a transfer still went through CUDA")

    def _num_device_copies(self) -> int:
        return ucm_stores.cuda_runtime().num_copies if self._has_cache else 0


def _has_cache(options: dict[str, Any]) -> bool:
    return options.get("store_pipeline") == CACHE_POSIX


def _check_options(options: dict[str, Any]) -> None:
    if taken := [name for name in (*OURS, *OURS_FOR_CACHE) if name in options]:
        raise ValueError(f"{taken[0]} follows from each case, and files go only in a scratch folder")
    if options.get("store_pipeline", "Posix") not in ("Posix", CACHE_POSIX):
        raise ValueError(f"store_pipeline must be Posix or {CACHE_POSIX}")
    if not options.get(HOST_BUFFER):
        return
    if not _has_cache(options):
        raise ValueError(f"{HOST_BUFFER} is the Cache stage's; add --set store_pipeline='{CACHE_POSIX}'")
    if HOST_BUFFER.encode() not in ucm_stores.cache_library().read_bytes():
        raise ValueError(f"this build has no {HOST_BUFFER}, and would ignore it and run its device path")
