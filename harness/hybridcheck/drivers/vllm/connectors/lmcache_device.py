"""Imports LMCache as for a GPU. Its compiled kernels are its own PyTorch versions of them, put on streams."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from hybridcheck.session import current_node
from hybridcheck.simulator import cuda, side_streams, streams
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.placeholders import install_placeholders, unmodelled
from hybridcheck.simulator.transfers import Piece
from hybridcheck.simulator.world import world

ENVIRONMENT = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_DISABLE_BANNER": "1", "LMCACHE_REQUEST_TELEMETRY_TYPE": "noop"}


class _Completions(defaultdict[object, list[tuple[str, bytes]]]):
    """By node, since each has a server."""

    def __init__(self) -> None:
        super().__init__(list)


class ExternalStream:
    """CuPy's."""

    def __init__(self, handle: int, device: int) -> None:
        self.ptr = handle

    def launch_host_func(self, function: Callable[[Any], None], argument: object) -> None:
        streams.call_on_host(streams.stream_of(self.ptr), partial(function, argument))


def install() -> None:
    os.environ.update(ENVIRONMENT)  # which is each node's own
    _import_package()


@cache
def _import_package() -> None:
    install_placeholders("cupy", make=unmodelled)
    patch(import_module("cupy"), cuda=import_module("cupy.cuda"))
    patch(import_module("cupy.cuda"), ExternalStream=ExternalStream)
    operators = sys.modules["lmcache.cuda_ops"] = ModuleType("lmcache.cuda_ops")
    patch(
        operators,
        multi_layer_block_kv_transfer=_transfer_blocks,
        record_completion_on_stream=_record_completion,
        drain_recorded_completions=lambda: world.shared(_Completions).pop(current_node(), []),
        tensor_from_ptr=_tensor_at,
        alloc_pinned_ptr=_allocate_pinned,
    )
    metrics = import_module("opentelemetry.metrics")
    metrics.set_meter_provider(metrics.NoOpMeterProvider())  # or its gauges would keep each run's server
    # vLLM, told the same, would look for a real card.
    patch(torch.cuda, is_available=lambda: sys._getframe(1).f_globals["__name__"].startswith("lmcache"))
    with mock.patch.object(torch.version, "cuda", "13.0"):
        import_module("lmcache")


def _allocate_pinned(size: int, device_id: int = 0) -> int:
    address: int = import_module("lmcache.v1.platform.torch_ops").alloc_pinned_ptr(size, device_id)
    cuda.on_page_locked(address, size)
    return address


def _tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype, device: object) -> Any:
    return import_module("lmcache.v1.platform").resolve_device_ops("cpu").tensor_from_ptr(address, shape, dtype, device)


def _record_completion(handle: int, kind: str, payload: bytes) -> None:
    node = current_node()
    streams.call_on_host(streams.stream_of(handle), lambda: world.shared(_Completions)[node].append((kind, payload)))


def _transfer_blocks(
    pointers: torch.Tensor,
    objects: list[int],
    block_ids: torch.Tensor,
    device: object,
    direction: Any,
    shape: Any,
    chunk_slots: int,
    kv_format: Any,
    num_skipped: int,
) -> None:
    """Between the paged layers, which `pointers` has the addresses of, and one buffer for each chunk."""
    is_load, blocks = direction.name == "H2D", block_ids.tolist()
    block_bytes = shape.kv_size * shape.bs * shape.nh * shape.hs * shape.element_size
    stride = shape.block_stride_elems * shape.element_size or block_bytes
    pieces = []
    for index, block in [*enumerate(blocks)][num_skipped:]:
        for layer in pointers.tolist():
            paged, chunk = layer + block * stride, objects[index * shape.bs // chunk_slots]
            pieces.append(Piece(paged, chunk, block_bytes) if is_load else Piece(chunk, paged, block_bytes))
    kernel = import_module("lmcache.v1.platform.torch_ops").multi_layer_block_kv_transfer
    layers: object = pointers
    if stride != block_bytes:
        layers = [_padded_layer(address, shape, kv_format) for address in pointers.tolist()]
    arguments = layers, objects, blocks, "cpu", direction, shape, chunk_slots, kv_format, num_skipped
    side_streams.queue_kernel("to device" if is_load else "to host", partial(kernel, *arguments), pieces)


def _padded_layer(address: int, shape: Any, kv_format: Any) -> torch.Tensor:
    """From bare addresses, its PyTorch kernel takes no pool whose blocks are padded. Its CUDA kernel does."""
    kernels = import_module("lmcache.v1.platform.torch_ops.mp_mem_kernels")
    sizes = kernels._format_spec(kv_format).paged_layer_shape(shape.nb, shape.bs, shape.nh, shape.hs)
    dtype = kernels._infer_kv_dtype(torch.tensor([address]), [], shape)
    block = torch.empty(sizes[1:], device="meta")
    num_elements = (shape.nb - 1) * shape.block_stride_elems + block.numel()
    flat: torch.Tensor = _tensor_at(address, (num_elements,), dtype, "cpu")
    return flat.as_strided(sizes, (shape.block_stride_elems, *block.stride()))
