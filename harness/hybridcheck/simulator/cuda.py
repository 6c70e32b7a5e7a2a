"""torch on a CPU, for code that was written for a GPU."""

import copyreg
import ctypes
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridcheck.simulator import streams
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.world import world

FACTORIES = (
    "empty", "zeros", "ones", "full", "tensor", "arange", "as_tensor", "empty_like", "zeros_like", "full_like", "rand",
    "randn", "randint", "empty_strided",
)  # fmt: skip
RUNTIME_LIBRARY = "libcudart.so"
MEMORY_BYTES = 80 << 30
GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
_for_good = ExitStack()
on_page_locked: Callable[[int, int], None] = do_nothing  # is told the address and the size


class Card:
    name, major, minor, is_integrated, multi_processor_count = "CPU", 9, 0, False, 2
    total_memory, uuid = MEMORY_BYTES, "GPU-0"


class Status(IntEnum):
    """ctypes' callers compare it with 0, and torch's read its `value`."""

    SUCCESS = 0


class Runtime:
    """libcudart. All memory is alike here, so the calls that are modelled only have to succeed."""

    MODELLED = ("cudaHostUnregister", "cudaGetLastError", "cudaThreadExchangeStreamCaptureMode")

    def __getattr__(self, name: str) -> Callable[..., int]:
        def call(*arguments: object) -> int:
            if name not in self.MODELLED:
                raise NotImplementedError(f"{name} is not simulated")
            return Status.SUCCESS

        def device_pointer(result: Any, host: ctypes.c_void_p, flags: int) -> int:
            ctypes.cast(result, ctypes.POINTER(ctypes.c_void_p))[0] = host.value
            return Status.SUCCESS

        def register(address: Any, size: Any, flags: object) -> int:
            on_page_locked(getattr(address, "value", address), getattr(size, "value", size))
            return Status.SUCCESS

        if name == "cudaHostGetDevicePointer":
            return device_pointer
        if name == "cudaHostRegister":
            return register
        return call  # a new function each time, since ctypes' users give it its types


class _SharedStorages(list[torch.UntypedStorage]):
    pass


class _Device(nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class _NoGradients(nullcontext[None]):
    """Nothing here asks for one, and torch's own switch costs as much as the small operations that it wraps."""

    def __call__(self, function: Any) -> Any:
        return function


def ignore_placement() -> None:
    """For an engine that can be told to use the CPU, and still asks for pinned memory, streams and events."""
    torch.set_num_threads(1)
    patch(torch, **{name: partial(_on_cpu, getattr(torch, name)) for name in FACTORIES})
    patch(torch, Event=streams.Event, Stream=streams.Stream)
    patch(Tensor, record_stream=do_nothing, pin_memory=lambda tensor, *_: _pinned(tensor.clone()))
    patch(Tensor, is_pinned=lambda tensor, *_: hasattr(tensor.untyped_storage(), "is_page_locked"))
    for device in (torch.cpu, torch.cuda, torch.accelerator):
        patch(device, Stream=streams.Stream, Event=streams.Event, StreamContext=streams.StreamContext)
        patch(
            device, stream=streams.StreamContext, set_stream=streams.set_stream, current_stream=streams.current_stream
        )
        patch(device, synchronize=streams.synchronize, default_stream=lambda *_: streams.DEFAULT_STREAM)
    patch(torch.cuda, cudart=Runtime)


def pretend_cuda() -> None:
    """For one that cannot. Must come before it or Triton is imported."""
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    ignore_placement()
    to, load_library = Tensor.to, ctypes.CDLL
    # Both directions must copy, or tree nodes alias the request table and corruption appears that is not there.
    patch(
        Tensor, cuda=_to_gpu, cpu=_copy, to=lambda tensor, *arguments, **keywords: _to(to, tensor, arguments, keywords)
    )
    # A tensor is taken to be on the GPU unless it was itself made for the host.
    patch(Tensor, is_on_host=False, is_cuda=property(lambda tensor: not tensor.is_on_host))
    for device in (torch.cuda, torch.accelerator):
        patch(device, set_device=do_nothing, set_device_index=do_nothing, empty_cache=do_nothing)
        patch(device, current_device=lambda: 0, current_device_index=lambda: 0, device_count=lambda: 1)
        patch(device, device_index=lambda *_: nullcontext(), is_current_stream_capturing=lambda: False)
        patch(device, memory_stats=lambda *_: defaultdict(int), reset_peak_memory_stats=do_nothing)
        patch(device, **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), lambda *_: 0))
        patch(device, **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda *_: (MEMORY_BYTES, MEMORY_BYTES)))
    patch(torch.cuda, is_available=lambda: False, manual_seed_all=do_nothing, get_device_properties=lambda *_: Card())
    patch(torch.cuda, get_device_name=lambda *_, **__: Card.name, get_device_capability=lambda *_, **__: (9, 0))
    for device in (torch.cuda, torch.cuda.memory):
        patch(device, get_allocator_backend=lambda: "cudaMallocAsync")  # which has no settings
    patch(torch.cuda, init=lambda: None, ipc_collect=lambda: None, device=_Device)
    patch(torch.UntypedStorage, _share_cuda_=_share, _new_shared_cuda=staticmethod(_open_shared))
    patch(torch, compile=lambda function=None, **_: function or (lambda later: later))

    class Library(load_library):  # type: ignore[misc,valid-type]
        def __new__(cls, name: object, *arguments: object, **keywords: object) -> Any:
            return Runtime() if "libcudart" in str(name) else super().__new__(cls)

    patch(ctypes, CDLL=Library)


def report_devices() -> None:
    """A tensor that was made for the GPU, and any view of it, then says so. The result of an operation does not."""
    patch(Tensor, device=property(lambda tensor: GPU if hasattr(tensor.untyped_storage(), "is_on_gpu") else CPU))


def support_nothing(namespace: str) -> None:
    """An engine asks its compiled operators what the card supports, as it is imported."""
    operators = getattr(torch.ops, namespace)

    class Operators(type(operators)):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            return (lambda *_: False) if "support" in name else super().__getattr__(name)

    operators.__class__ = Operators


def speed_up_small_tensors() -> None:
    patch(torch, no_grad=_NoGradients)
    _for_good.enter_context(torch.inference_mode())  # in which small operations cost a fifth less
    # Engines format tensors for log lines that nobody reads, and pickle them for each other. torch is slow at both.
    patch(Tensor, __repr__=lambda tensor: f"tensor of {tensor.shape}")
    copyreg.pickle(Tensor, lambda tensor: (_tensor, (tensor.tolist(), str(tensor.dtype))))


def _share(storage: torch.UntypedStorage) -> tuple[object, ...]:
    """CUDA's IPC, with a handle of torch's form."""
    (shared := world.shared(_SharedStorages)).append(storage)
    return 0, (len(shared) - 1).to_bytes(8), storage.nbytes(), 0, None, 0, None, False


def _open_shared(device: int, handle: bytes, *others: object) -> Any:
    return world.shared(_SharedStorages)[int.from_bytes(handle)]


def _for_gpu(tensor: Tensor) -> Tensor:
    patch(tensor.untyped_storage(), is_on_gpu=True)
    return tensor


def _is_gpu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., Tensor], *arguments: Any, pin_memory: bool = False, **keywords: Any) -> Tensor:
    if isinstance(device := keywords.get("device"), int) or _is_gpu(device):
        return _for_gpu(factory(*arguments, **keywords | {"device": "cpu"}))
    tensor = factory(*arguments, **keywords)
    if device == "cpu":
        patch(tensor, is_on_host=True)
    return _pinned(tensor) if pin_memory else tensor


def _pinned(tensor: Tensor) -> Tensor:
    patch(tensor.untyped_storage(), is_page_locked=True)
    return tensor


def _tensor(values: Any, dtype: str) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype.removeprefix("torch.")))


def _copy(tensor: Tensor, *arguments: object, **keywords: object) -> Tensor:
    return tensor.clone()


def _to_gpu(tensor: Tensor, *arguments: object, **keywords: object) -> Tensor:
    return tensor if hasattr(tensor.untyped_storage(), "is_on_gpu") else _for_gpu(tensor.clone())


def _to(to: Callable[..., Tensor], tensor: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """`to("cpu")` copies too, since an engine then goes on to change the GPU's tensor."""
    values = (*arguments, *keywords.values())
    if not any(_is_gpu(value) or (isinstance(value, str) and value == "cpu" and tensor.is_cuda) for value in values):
        return to(tensor, *arguments, **keywords)
    copy = to(tensor, *(value for value in values if isinstance(value, torch.dtype))).clone()
    return _for_gpu(copy) if any(map(_is_gpu, values)) else copy
