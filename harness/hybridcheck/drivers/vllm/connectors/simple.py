"""vLLM's SimpleCPUOffloadConnector, down to the batched copy that it asks of CUDA's driver."""

import ctypes
from typing import Any

from vllm.v1.simple_kv_offload import cuda_mem_ops

from hybridcheck.session import Connector
from hybridcheck.simulator import streams
from hybridcheck.simulator.transfers import Piece

from ..layout import WORD_BYTES, Layout


def before_start(connector: Connector) -> None:
    layout = Layout(connector.config)
    block_bytes = layout.page_words * WORD_BYTES * connector.config.tp
    connector.options.setdefault("cpu_bytes_to_use", (layout.host_chunks + 1) * block_bytes)  # in place of its 8 GB
    connector.handles_failed_copies = False
    cuda_mem_ops._batch_memcpy = _copy_batch, 1


def _copy_batch(targets: int, sources: int, sizes: int, count: int, attributes: int, *others: Any) -> int:
    """cuMemcpyBatchAsync. The driver may read a source early only if the host has it."""
    columns = ((ctypes.c_uint64 * count).from_address(address) for address in (targets, sources, sizes))
    is_load = ctypes.c_uint.from_address(attributes).value == cuda_mem_ops.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
    with streams.stream_of(others[-1]):
        streams.copy_bytes("to device" if is_load else "to host", [*map(Piece, *columns)])
    return 0
