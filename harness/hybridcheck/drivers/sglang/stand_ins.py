"""What SGLang needs to start without a GPU. None of it decides what is cached, where, or when."""

import os
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hybridcheck.drivers.sglang.source import Source, their
from hybridcheck.session.hooks import around, replace_everywhere
from hybridcheck.simulator import streams
from hybridcheck.simulator.cpu_torch import ignore_placement, patch
from hybridcheck.simulator.placeholders import Anything, install_placeholders
from hybridcheck.targets.sglang.extension import LOADER, build_now

UNUSED_PACKAGES = ("torchvision", "xgrammar", "soundfile", "IPython", "prometheus_client")
COMPILED = ("sglang.srt.multimodal.exact_gpu_image_preprocess", "sglang.kernels.ops.speculative.reconstruct_tree")


def before_import() -> None:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
        GLOO_SOCKET_IFNAME="lo",
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_RUST_BUILD_MODE="never",
        SGLANG_EXTERNAL_MODEL_PACKAGE=f"{__package__}.models",
        SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK="1",
    )
    import_module("transformers")  # first, or it would take a placeholder for the real thing
    missing = [name for name in UNUSED_PACKAGES if not find_spec(name)]
    install_placeholders(*missing, *COMPILED, "mooncake", "sgl_kernel", make=MagicMock)
    if "xgrammar" in missing:
        patch(import_module("xgrammar"), StructuralTag=dict)  # pydantic needs a type there
    use_own_store()
    torch.set_num_threads(1)
    ignore_placement()
    streams.install()


def use_own_store() -> None:
    """For each server. torch's default is a TCP store, which listens on every interface."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"


def build_extensions(source: Source) -> None:
    build_now(source.names.module("native_hash.py"), source.names.spelled("native_hash.py", LOADER))


def after_import(source: Source, carry: Callable[[Callable[[], None], bool], None]) -> None:
    """`carry` is given each copy between the device and the host, and whether it is a load."""
    groups: list[dict[str, Any]] = []
    once = "init_parallel_runtime" if source.names.has("ranks") else "initialize_model_parallel"
    init_groups = getattr(their, once)

    def init_groups_once(**options: object) -> None:
        """Later nodes borrow the first one's."""
        stamp = getattr(their.get_parallel(), "_stamp", {})
        if not groups:
            init_groups(**options)
            groups.append(dict(stamp))
        stamp.update(groups[0])
        their.maybe_init_shared_mooncake_transfer_engine(gpu_id=0)

    def backend(runner: Any) -> Any:
        runner.model.attach(runner)
        return their.TorchNativeAttnBackend(runner)  # whose forward is never called

    refuse = vars(their).get("validate_decode_radix_cache", Anything)
    their.ATTENTION_BACKENDS.update(torch_native=backend, dsv4=backend)
    replacements: dict[str, object] = {
        once: init_groups_once,
        "_platform_supports_mamba_cache_extra_buffer": lambda *_: True,
        "validate_decode_radix_cache": lambda **options: source.lifts_refusal or refuse(**options),
    }
    # A load snapshot is a file in shared memory, which a kill would leave.
    idle = (
        "create_load_snapshot_writer",
        "init_threads_binding",
        "_cuda_host_register",
        "_cuda_host_unregister",
        "_disable_overlap_schedule_for_cpu",
    )
    replace_everywhere("sglang", their, replacements | dict.fromkeys(idle, lambda *_, **__: None))

    # Taking a state to the CPU is a copy only from a GPU.
    around(their.MambaPool, "get_cpu_copy", lambda real, *more: tree_map_only(Tensor, Tensor.clone, real(*more)))
    source.set("pool_host/base.py", HICACHE_HOST_MEMORY_RESERVE_BYTES=0)  # or a machine would need 10 GB to spare
    copies = Copies(carry)
    kernels = {name: getattr(copies, name) for name in vars(Copies) if name.startswith("transfer_")}
    for path in {path for name in kernels for path in source.names.sources.files_with(f"{name}(")}:
        if "mem_cache" in path.parts:  # which import them only on a GPU
            name = ".".join(path.relative_to(source.package.parent).with_suffix("").parts)
            patch(import_module(name), **kernels)
    patch(torch.distributed, all_reduce=Anything, barrier=Anything)  # there is one rank


class Copies:
    """In place of the `direct` backend's kernels. A page-first host pool is [page, layer, token, ...]."""

    def __init__(self, carry: Callable[[Callable[[], None], bool], None]) -> None:
        self._carry = carry

    def transfer_kv_direct(
        self,
        src_layers: list[Tensor],
        dst_layers: list[Tensor],
        src_indices: Tensor,
        dst_indices: Tensor,
        page_size: int,
    ) -> None:
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    def transfer_kv_all_layer_direct_lf_pf(
        self, src_ptrs: list[Tensor], dst_ptrs: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
    ) -> None:
        slots, pages, num_layers = (
            src_indices.clone(),
            dst_indices[::page_size] // page_size,
            len(src_ptrs) // len(dst_ptrs),
        )

        def copy() -> None:
            for index, layer in enumerate(src_ptrs):
                host = dst_ptrs[index // num_layers][:, index % num_layers]
                host[pages] = layer[slots].view(host.dtype).view(len(pages), *host.shape[1:])

        self._carry(copy, False)

    def transfer_kv_per_layer_direct_pf_lf(
        self,
        src_ptrs: list[Tensor],
        dst_ptrs: list[Tensor],
        src_indices: Tensor,
        dst_indices: Tensor,
        layer_id: int,
        page_size: int,
    ) -> None:
        pages, slots = src_indices[::page_size] // page_size, dst_indices.clone()

        def copy() -> None:
            for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
                layer[slots] = host[pages, layer_id].view(layer.dtype).view(len(slots), *layer.shape[1:])

        self._carry(copy, True)
