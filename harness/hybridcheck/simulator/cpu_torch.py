"""torch on a CPU, for code that was written for a GPU. The patches are for good, so only a child process uses them."""

import copyreg
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybridcheck.simulator.placeholders import Anything

FACTORIES = ("empty", "zeros", "ones", "full", "tensor", "arange", "as_tensor", "empty_like", "zeros_like")
_for_good = ExitStack()


class Event(Anything):
    """Copies on a CPU have ended by the time that they return."""

    def elapsed_time(self, other: object) -> float:
        return 0.0


class _NoGradients(nullcontext[None]):
    """Nothing here asks for one, and torch's own switch costs as much as the small operations that it wraps."""

    def __call__(self, function: Any) -> Any:
        return function


class TimedEvent(Event):
    """Put in the place of a copy's event, and counted down by the session, it makes the copy as slow as a case says."""

    def __init__(self, steps_left: int) -> None:
        self.steps_left = steps_left

    def query(self) -> bool:
        return self.steps_left <= 0


def patch(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def ignore_placement() -> None:
    """For an engine that can be told to use the CPU, and still asks for pinned memory and events."""
    patch(torch, **{name: partial(_on_cpu, getattr(torch, name)) for name in FACTORIES})
    patch(torch.cpu, Event=Event)


def pretend_cuda() -> None:
    """For one that cannot. Must come before it or Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    ignore_placement()
    to = Tensor.to
    # Both directions must copy, or tree nodes alias the request table and corruption appears that is not there.
    patch(Tensor, cuda=_copy, cpu=_copy, pin_memory=_copy, is_pinned=lambda _: True)
    # A tensor is taken to be on the GPU unless it was itself made for the host.
    patch(Tensor, is_on_host=False, is_cuda=property(lambda tensor: not tensor.is_on_host))
    patch(Tensor, to=lambda tensor, *arguments, **keywords: _to(to, tensor, arguments, keywords))
    patch(torch.cuda, is_available=lambda: False, current_device=lambda: 0, get_device_name=lambda *_, **__: "CPU")
    patch(torch.cuda, stream=lambda *_, **__: nullcontext(), Event=Event, Stream=Anything, current_stream=Anything)
    patch(torch.cuda, synchronize=Anything, set_device=Anything, empty_cache=Anything)
    patch(torch, no_grad=_NoGradients)
    _for_good.enter_context(torch.inference_mode())  # in which small operations cost a fifth less
    # Engines format tensors for log lines that nobody reads, and pickle them for each other. torch is slow at both.
    patch(Tensor, __repr__=lambda tensor: f"tensor of {tensor.shape}")
    copyreg.pickle(Tensor, lambda tensor: (_tensor, (tensor.tolist(), str(tensor.dtype))))
    patch(torch.cuda, get_device_capability=lambda *_, **__: (9, 0))
    patch(torch, compile=lambda function=None, **_: function or (lambda later: later))


def _is_gpu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., Tensor], *arguments: Any, pin_memory: bool = False, **keywords: Any) -> Tensor:
    if _is_gpu(device := keywords.get("device")):
        del keywords["device"]
    tensor = factory(*arguments, **keywords)
    if device == "cpu":
        patch(tensor, is_on_host=True)
    return tensor


def _tensor(values: Any, dtype: str) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype.removeprefix("torch.")))


def _copy(tensor: Tensor, *arguments: object, **keywords: object) -> Tensor:
    return tensor.clone()


def _to(to: Callable[..., Tensor], tensor: Tensor, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    if not any(map(_is_gpu, (*arguments, *keywords.values()))):
        return to(tensor, *arguments, **keywords)
    dtypes = [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.dtype)]
    return to(tensor, *dtypes).clone()
