"""Imports vLLM as for a GPU, over the simulator, and gives it the compiled operators that move its cache."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from hybridcheck.session import Tree
from hybridcheck.simulator import (
    collectives,
    cuda,
    event_loop,
    http,
    mooncake,
    nixl,
    polling,
    shared_memory,
    stdlib,
    streams,
    triton,
    zeromq,
)
from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.placeholders import install_placeholders, unmodelled
from hybridcheck.simulator.transfers import Piece

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_CUDART_SO_PATH": cuda.RUNTIME_LIBRARY,
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
COMPILED = ("vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn")


def install(tree: Tree) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="CRITICAL")
    install_device()
    for library in (nixl, mooncake, zeromq, polling, http, event_loop):
        library.install()
    shared_memory.install_files()
    stdlib.install_threads()
    collectives.share_one_group()
    import_engine()
    import_module(f"{__package__}.ranks").install()
    with suppress(ImportError):  # now, or each fork would take a second over it
        import_module("vllm.renderers.hf")


def lacks(error: BaseException, tree: Tree) -> bool:
    """Whether vLLM asked our model, or one of its layers, for a member that a real one would have."""
    model = import_module(f"{__package__}.model")
    ours = [name for name, value in vars(model).items() if getattr(value, "__module__", "") == model.__name__]
    return isinstance(error, AttributeError) and any(f"'{name}" in str(error) for name in (*ours, "Backend"))


def install_device() -> None:
    os.environ.update(ENVIRONMENT)
    cuda.pretend_cuda()
    cuda.report_devices()
    triton.install()
    install_placeholders(*COMPILED, make=unmodelled)
    cuda.support_nothing("_C")
    patch(torch.ops._C, get_cuda_view_from_cpu_tensor=lambda tensor: tensor)
    patch(torch.ops._C_cache_ops, swap_blocks_batch=_swap_blocks_batch)


def import_engine() -> None:
    from vllm.platforms.cuda import CudaPlatformBase, NonNvmlCudaPlatform

    patch(CudaPlatformBase, dispatch_key="CPU", dist_backend="gloo")
    patch(sys.modules["vllm.platforms"], current_platform=NonNvmlCudaPlatform())
    import_module(f"{__package__}.worker")
    torch.cuda.set_stream(streams.DEFAULT_STREAM)  # type: ignore[arg-type]  # or vLLM would make one, and keep it for good


def _swap_blocks_batch(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, *hints: Any) -> None:
    """The driver may read a source early only if the host has it, and that is all that tells the directions apart."""
    pieces = [*map(Piece, targets.tolist(), sources.tolist(), sizes.tolist())]
    streams.copy_bytes("to device" if any(hints[:1]) else "to host", pieces)
