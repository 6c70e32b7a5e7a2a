"""What stands in for LightLLM's other processes, its shared memory and its slowest kernels."""

import mmap
import sys
from contextlib import nullcontext
from multiprocessing import shared_memory
from typing import Any

import torch
from torch import Tensor

from hybridcheck.targets.toolkit.cpu_torch import patch, pretend_cuda
from hybridcheck.targets.toolkit.placeholders import Anything

UNTESTED = (
    "CUDA streams and the overlapped scheduler, the router and HTTP, TP and DP, MTP, the disk tier, the PD transport, "
    "the model's own kernels, and the kernels that copy tail KV and PD KV pages"
)

# An interpreted program costs milliseconds. Two still show a kernel that gets its stride over the grid wrong.
GRID_PROGRAMS = 2


class SharedMemory:
    """Segments private to this process, so that even a crash leaves none behind. Each worker has its own table."""

    segments: dict[str, mmap.mmap] = {}  # noqa: RUF012 (the current worker's)

    def __init__(self, name: str, create: bool = False, size: int = 0, **keywords: object) -> None:
        if create == (name in self.segments):
            raise (FileExistsError if create else FileNotFoundError)(name)
        if create:
            self.segments[name] = mmap.mmap(-1, int(size))
        self.name, self.buf, self.size = name, memoryview(self.segments[name]), len(self.segments[name])

    def close(self) -> None:
        pass

    def unlink(self) -> None:
        self.segments.pop(self.name, None)


class CpuCacheCreator:
    """Stands in for System V memory."""

    def __init__(self, tensor_spec: Any) -> None:
        self._spec = tensor_spec

    def create_or_attach(self, **keywords: object) -> Tensor:
        name = "cpu cache pages"
        segment = SharedMemory(name, name not in SharedMemory.segments, self._spec.size_bytes)
        return torch.frombuffer(segment.buf, dtype=self._spec.dtype).view(self._spec.shape)


def patch_libraries() -> None:
    """Must come before LightLLM or Triton is imported."""
    import filelock

    pretend_cuda()
    patch(shared_memory, SharedMemory=SharedMemory)
    patch(filelock, FileLock=nullcontext)


def patch_lightllm(modules: list[Any]) -> None:
    """Replaces these names in every LightLLM module that has one, wherever it was first defined."""
    replacements = {
        "CpuCacheCreator": CpuCacheCreator,
        "dist_group_manager": Anything(),
        "kv_trans_use_p2p": lambda: True,
        "get_current_device_name": lambda: "CPU",
        "sample": lambda logits, *arguments: (logits[:, 0].clone(), torch.zeros(len(logits))),
        "scatter_token": _scatter_token,
        "copy_kv_buffer_to_kv_buffer": _copy_slots,
        "page_io": _page_io,
    }
    for name in ("init_distributed_env", "set_random_seed", "create_new_group_for_current_dp"):
        replacements[name] = replacements["create_new_group_for_current_node"] = Anything
    for module in modules:
        for name, value in list(vars(module).items()):
            if name in replacements:
                setattr(module, name, replacements[name])
            elif callable(value) and getattr(value, "__module__", None) == module.__name__:
                _narrow_grid(value)


def lightllm_modules() -> list[Any]:
    return [module for name, module in sys.modules.items() if name.startswith("lightllm.")]


def _narrow_grid(launcher: Any) -> None:
    code = getattr(launcher, "__code__", None)
    if code and launcher.__defaults__ and code.co_varnames[code.co_argcount - 1] == "grid_num":
        launcher.__defaults__ = (*launcher.__defaults__[:-1], GRID_PROGRAMS)


# The three kernels below take seconds in the interpreter, or run at every step.


def _scatter_token(
    next_token_ids: Tensor, req_to_next_token_ids: Tensor, b_req_idx: Tensor, b_mtp_index: Tensor, b_has_out: Any = None
) -> None:
    rows = slice(None) if b_has_out is None else b_has_out
    req_to_next_token_ids[b_req_idx[rows], b_mtp_index[rows]] = next_token_ids[rows]


def _copy_slots(src_mem_index: Tensor, dst_mem_index: Tensor, kv_buffer: Tensor) -> None:
    words = kv_buffer.view(torch.int32)
    words[:, dst_mem_index] = words[:, src_mem_index]


def _page_io(mem_indexes: Tensor, page_tensor: Tensor, kv_buffer: Tensor, mode: str, **ranks: int) -> None:
    page, words = page_tensor.view(torch.int32)[: len(mem_indexes)].transpose(0, 1), kv_buffer.view(torch.int32)
    if mode == "write":
        page.copy_(words[:, mem_indexes])
    else:
        words[:, mem_indexes] = page
