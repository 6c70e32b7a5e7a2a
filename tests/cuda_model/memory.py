"""All memory is really the host's. A tag on each storage says whether it counts as device, pinned or pageable."""

import torch

unmodelled = torch._C.DisableTorchFunction


class CudaError(RuntimeError):
    """What CUDA would refuse, or do differently from run to run."""


def tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def place_of(tensor):
    with unmodelled():
        return getattr(tensor.untyped_storage(), "place", "pageable")


def is_on_device(value):
    return isinstance(value, torch.Tensor) and place_of(value) == "device"


def tag(value, place):
    with unmodelled():
        for tensor in tensors(value):
            tensor.untyped_storage().place = place
    return value


def span(tensor):
    """Its first address, and the one after its last."""
    with unmodelled():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())
