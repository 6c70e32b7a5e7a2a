"""Gathering a shard's tensors into one buffer, and scattering them again. Each lies where the earlier ones end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Copy = Callable[[Any, Any], None]  # target, source


def copy_on_host(target: memoryview, source: memoryview) -> None:
    """NumPy lets other threads run meanwhile, which assigning to a memoryview does not."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def copy_on_device(target: Any, source: Any) -> None:
    """One side is a contiguous device tensor. The copy takes a stream of its own, after the work queued so far."""
    import torch  # here, so that a process that only stores host buffers never waits for it

    into, out_of = (
        torch.frombuffer(side, dtype=torch.uint8) if isinstance(side, memoryview) else side.view(-1).view(torch.uint8)
        for side in (target, source)
    )
    if not (into.is_cuda or out_of.is_cuda):
        into.copy_(out_of)
        return
    device = into.device if into.is_cuda else out_of.device
    stream = torch.Stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        into.copy_(out_of)
    stream.synchronize()


def gather(whole: memoryview, tensors: Sequence[Any], copy: Copy = copy_on_host) -> None:
    for tensor in tensors:
        copy(whole[: tensor.nbytes], tensor)
        whole = whole[tensor.nbytes :]


def scatter(whole: memoryview, tensors: Sequence[Any], copy: Copy = copy_on_host) -> None:
    gather(whole, tensors, lambda span, tensor: copy(tensor, span))
