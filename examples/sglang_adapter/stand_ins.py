"""All that is replaced so that SGLang's cache runs without a GPU. None of it decides what is cached or where."""

import os
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

from torch import Tensor

from hybridcheck.simulator.cpu_torch import ignore_placement
from hybridcheck.simulator.placeholders import install_placeholders
from hybridcheck.targets.sglang.extension import LOADER, build_now


def copy_rows(
    src_layers: list[Tensor], dst_layers: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    """In place of the CUDA extension's `transfer_kv_direct`."""
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def install_stand_ins() -> None:
    os.environ.setdefault("SGLANG_RUST_BUILD_MODE", "never")
    import_module("transformers")  # first, or it would take the placeholder for the real thing
    if not find_spec("torchvision"):  # which SGLang imports for image models
        install_placeholders("torchvision", make=mock.MagicMock)
    ignore_placement()

    host = "sglang.srt.mem_cache"
    for name, replacement in {
        f"{host}.pool_host.common._cuda_host_register": lambda *arguments, **options: None,
        f"{host}.pool_host.common._cuda_host_unregister": lambda *arguments, **options: None,
    }.items():
        mock.patch(name, replacement).start()
    mock.patch(f"{host}.memory_pool_host.transfer_kv_direct", copy_rows, create=True).start()
    build_now(import_module(f"{host}.cpp_utils.native_hash"), LOADER)
