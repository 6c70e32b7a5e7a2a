"""All that is replaced so that SGLang's cache runs without a GPU. None of it decides what is cached or where."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class NoTorchvision(MetaPathFinder, Loader):
    """SGLang imports it for image models on the way to its cache."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "torchvision" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._placeholder

    @staticmethod
    def _placeholder(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class FinishedEvent:
    """Copies on a CPU have ended by the time that they return."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: object) -> float:
        return 0.0

    def _nothing(self, *arguments: object, **options: object) -> None:
        pass

    record = wait = synchronize = _nothing


def copy_rows(
    src_layers: list[Tensor], dst_layers: list[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    """In place of the CUDA extension's `transfer_kv_direct`."""
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def install_stand_ins() -> None:
    os.environ.setdefault("SGLANG_RUST_BUILD_MODE", "never")
    # Page hashing builds a small extension, with the ninja that was installed beside the interpreter.
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    import_module("transformers")  # first, or it would take the placeholder for the real thing
    if not find_spec("torchvision"):
        sys.meta_path.append(NoTorchvision())

    zeros = torch.zeros
    host = "sglang.srt.mem_cache"
    for name, replacement in {
        "torch.zeros": lambda *size, pin_memory=False, **options: zeros(*size, **options),
        "torch.cpu.Event": FinishedEvent,
        f"{host}.pool_host.common._cuda_host_register": lambda *arguments, **options: None,
        f"{host}.pool_host.common._cuda_host_unregister": lambda *arguments, **options: None,
    }.items():
        mock.patch(name, replacement).start()
    mock.patch(f"{host}.memory_pool_host.transfer_kv_direct", copy_rows, create=True).start()
