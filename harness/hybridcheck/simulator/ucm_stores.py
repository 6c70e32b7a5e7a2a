"""UCM's own native stores on a small machine with no GPU: their options, and what their Cache stage runs over."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hybridcheck.simulator.cuda_runtime import CudaRuntime

CACHE_POSIX = "Cache|Posix"
ALIGNMENT_BYTES = 4096
LEAST_SLOTS = 2048  # that the Cache stage starts with
# UCM's own defaults start 300 threads and make 4,096 folders.
DEFAULTS = {
    "store_pipeline": "Posix",
    "io_direct": False,
    "data_dir_shard_bytes": 0,
    "posix_data_trans_concurrency": 4,
    "posix_lookup_concurrency": 2,
    "posix_gc_enable": False,
    "timeout_ms": 0,  # with a timeout, destroying a store waits seconds for the threads that watch for one
}
CACHE_DEFAULTS = {"waiting_queue_depth": 256, "running_queue_depth": 4096}


def with_cache_stage(config: Mapping[str, Any], tensor_sizes: Sequence[int], num_shards: int = 1) -> dict[str, Any]:
    """A shard is its tensors end to end, rounded up for direct I/O."""
    cuda_runtime()
    shard_bytes = -(-sum(tensor_sizes) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    return {
        **CACHE_DEFAULTS,
        **config,
        "store_pipeline": CACHE_POSIX,
        "cache_buffer_capacity_gb": -(-LEAST_SLOTS * shard_bytes // 2**30),
        "unique_id": "hybridcheck",
        "share_buffer_enable": False,  # a shared one deletes the older shared memory of other instances
        "tensor_size": 0,
        "tensor_size_list": [*tensor_sizes],
        "shard_size": shard_bytes,
        "block_size": shard_bytes * num_shards,
    }


def has_file(folder: Path, block_id: bytes) -> bool:
    """The Cache stage says that a dump has ended before it has begun to write."""
    return any(folder.glob(f"*/{block_id.hex()}"))


def cache_library() -> Path:
    return Path(import_module("ucm").__path__[0], "store/cache/libcachestore.so")


@cache
def cuda_runtime() -> CudaRuntime:
    import_module("ucm.store.pipeline.connector")  # which loads the other libraries that the stage needs
    return CudaRuntime(cache_library())
