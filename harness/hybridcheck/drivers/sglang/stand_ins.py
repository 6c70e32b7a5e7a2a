"""Imports SGLang over the simulator, with what it needs to start without a GPU. None of it decides what is cached."""

import os
import secrets
import tempfile
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils._pytree import tree_map_only

from hybridcheck.session import Tree, Wrapper, module_of, replace_everywhere, wrap
from hybridcheck.simulator import cuda, mooncake, nixl, stdlib, zeromq
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import install_placeholders, unmodelled

from . import CORE_VARIABLE, copies, drafts, groups, network, tree_core
from .extension import build_now

UNUSED_PACKAGES = ("torchvision", "xgrammar", "soundfile", "IPython", "prometheus_client")
COMPILED = ("sglang.srt.multimodal.exact_gpu_image_preprocess", "sglang.kernels.ops.speculative.reconstruct_tree")
STORE_VARIABLE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def install(tree: Tree) -> None:
    install_device(tree)
    for library in (mooncake, nixl, zeromq, network):
        library.install()
    stdlib.install_threads()
    import_engine(tree)
    build_hashing()
    from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

    replace_everywhere(CommonKVBootstrapServer._run_server, do_nothing)


def lacks(error: BaseException, tree: Tree) -> bool:
    """Whether it called one of the compiled functions that it imports only where there is a GPU."""
    files = tree.files_with("sgl_kernel") if isinstance(error, NameError) else []
    return any(f"    {getattr(error, 'name', None)},\n" in path.read_text() for path in files)


def install_device(tree: Tree) -> None:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
        TORCHDYNAMO_DISABLE="1",
        GLOO_SOCKET_IFNAME="lo",
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_RUST_BUILD_MODE="never",
        SGLANG_EXTERNAL_MODEL_PACKAGE=f"{__package__}.models",
        SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK="1",
    )
    if tree_core(tree) != "default":
        os.environ[CORE_VARIABLE] = tree_core(tree)
    import_module("transformers")  # first, or it would take a placeholder for the real thing
    missing = [name for name in UNUSED_PACKAGES if not find_spec(name)]
    install_placeholders(*missing, make=mock.MagicMock)
    install_placeholders(*COMPILED, "sgl_kernel", make=unmodelled)
    if "xgrammar" in missing:
        patch(import_module("xgrammar"), StructuralTag=dict)  # pydantic needs a type there
    cuda.ignore_placement()


def own_store() -> str:
    """For each server. torch's default is a TCP store, which listens on every interface."""
    return f"file://{tempfile.gettempdir()}/store-{secrets.token_hex(8)}"


def build_hashing() -> None:
    from sglang.srt.mem_cache.cpp_utils.native_hash import _load_native_hash_module

    build_now(_load_native_hash_module)


def import_engine(tree: Tree) -> None:
    from sglang.srt.arg_groups.mamba_hook import _platform_supports_mamba_cache_extra_buffer
    from sglang.srt.arg_groups.speculative_hook import _disable_overlap_schedule_for_cpu
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.managers.load_snapshot import create_load_snapshot_writer
    from sglang.srt.managers.scheduler import Scheduler  # noqa: F401 (and all that it imports)
    from sglang.srt.mem_cache.memory_pool import MambaPool
    from sglang.srt.mem_cache.pool_host import base
    from sglang.srt.utils.device import get_available_gpu_memory
    from sglang.srt.utils.numa_utils import init_threads_binding

    def backend(runner: Any) -> Any:
        runner.model.runner = runner
        return TorchNativeAttnBackend(runner)  # whose forward is never called

    ATTENTION_BACKENDS.update(torch_native=backend, dsv4=backend, flashinfer=backend)  # DFlash falls back on that
    replace_everywhere(_platform_supports_mamba_cache_extra_buffer, lambda *_: True)
    # A load snapshot is a file in shared memory, which a kill would leave.
    for idle in (create_load_snapshot_writer, init_threads_binding, _disable_overlap_schedule_for_cpu):
        replace_everywhere(idle, do_nothing)
    # Or a machine that is short of memory would get smaller pools than the case says.
    replace_everywhere(get_available_gpu_memory, lambda *_, **__: cuda.MEMORY_BYTES / 2**30)
    wrap(MambaPool, "get_cpu_copy", _copied)
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # or a machine would need 10 GB to spare
    for path in {path for name in copies.KERNELS for path in tree.files_with(f"{name}(") if "mem_cache" in path.parts}:
        patch(import_module(tree.module_name(path)), **copies.KERNELS)  # which import them only on a GPU
    if hasattr(base.HostKVCache, "_device_row_stride_kwargs"):
        _pass_row_strides(base)
    drafts.install(tree)
    groups.install()


def lift_decode_radix_refusal() -> None:
    """For the running node, or else for good."""
    from sglang.srt.mem_cache.kv_cache_builder import validate_decode_radix_cache

    def accept() -> Wrapper:
        yield from ()

    wrap(module_of(validate_decode_radix_cache), "validate_decode_radix_cache", accept)


def _pass_row_strides(base: Any) -> None:
    """On CUDA, JIT kernels copy the rows of a unified pool. Our stand-ins take a stride, as an XPU's kernels do."""

    def as_on_xpu() -> Wrapper:
        with mock.patch.object(base, "_is_xpu", True):
            return (yield)

    wrap(base.HostKVCache, "_device_row_stride_kwargs", as_on_xpu)


def _copied() -> Wrapper:
    """Taking a state to the CPU is a copy only from a GPU."""
    return tree_map_only(Tensor, Tensor.clone, (yield))
