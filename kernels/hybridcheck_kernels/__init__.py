"""Triton kernels, each beside a PyTorch twin with the same signature. Copies handle all state as 32-bit words."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Literal

from torch import Tensor

from hybridcheck_kernels.fp8 import Format

Backend = Literal["torch", "triton", "interpreted"]
MODULES = ("copies", "witness", "sidecars", "fp8", "linear_attention", "attention", "deepseek_v4")


@dataclass(frozen=True)
class Ops:
    save_checkpoints: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    restore_checkpoints: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    pack_page: Callable[[Tensor, Tensor, Tensor], None]
    unpack_page: Callable[[Tensor, Tensor, Tensor], None]
    paged_read: Callable[[Tensor, Tensor, Tensor], Tensor]
    gather_rows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    scatter_rows: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    store_fp8: Callable[[Tensor, Tensor, Tensor, Tensor, Format, Tensor], None]
    load_fp8: Callable[[Tensor, Tensor, Tensor, Tensor, Format], Tensor]
    causal_conv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    gated_delta: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    paged_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], Tensor]
    latent_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, float], Tensor]
    compress: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool], Tensor]
    choose_entries: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int], Tensor]
    sparse_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor]


def load_ops(backend: Backend) -> Ops:
    """The twins, the compiled kernels, or the kernels in Triton's interpreter."""
    if backend != "torch":
        wanted = "1" if backend == "interpreted" else "0"
        # Triton chooses between compiling and interpreting when it is first imported.
        if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != wanted:
            raise RuntimeError(f"Triton is already imported; set TRITON_INTERPRET={wanted} before starting")
        os.environ["TRITON_INTERPRET"] = wanted
    suffix = "" if backend == "torch" else "_triton"
    modules = [import_module(f"{__name__}.{name}{suffix}") for name in MODULES]
    return Ops(*(next(vars(module)[op.name] for module in modules if op.name in vars(module)) for op in fields(Ops)))
