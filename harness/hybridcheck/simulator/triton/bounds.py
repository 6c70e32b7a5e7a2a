"""Bounds checks for kernels in Triton's interpreter, where a stray access would otherwise crash only now and then."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from hybridcheck.core.errors import TargetFault


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def out_of_bounds(kernel: str, verb: str, argument: str, start: int, end: int, address: int) -> TargetFault:
    place = f"byte {address - start} of its argument {argument}, which has {end - start} bytes"
    return TargetFault(f"out-of-bounds.{kernel}", f"the kernel {kernel} {verb} {place}")


class _Launch:
    """The bytes that each tensor argument spans. All lanes of one load or store must stay inside one of them."""

    def __init__(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.name = kernel.__name__
        self.fault: TargetFault | None = None
        self.has_other_pointers = False  # which it has made from numbers, and which may lead anywhere
        self.spans = {name: span_of(each) for name, each in arguments.items() if isinstance(each, Tensor)}

    def check(self, verb: str, pointers: Any, mask: Any) -> None:
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if self.has_other_pointers or not active.size:
            return
        low, high = int(active.min()), int(active.max())
        if any(start <= low and high < end for start, end in self.spans.values()):
            return
        name = min(self.spans, key=lambda name: max(0, self.spans[name][0] - low, low + 1 - self.spans[name][1]))
        start, end = self.spans[name]
        self.fault = out_of_bounds(self.name, verb, name, start, end, low if low < start else high)
        raise self.fault


def check_kernel_bounds() -> None:
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launches: list[_Launch] = []
    run, make_pointer = GridExecutor.__call__, InterpreterBuilder.create_int_to_ptr
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_run(executor: Any, *arguments: Any, **keywords: Any) -> Any:
        names = inspect.getfullargspec(executor.fn).args
        launches.append(launch := _Launch(executor.fn, dict(zip(names, arguments, strict=False)) | keywords))
        try:
            return run(executor, *arguments, **keywords)
        except Exception as error:  # the interpreter has wrapped it
            raise launch.fault or error from None
        finally:
            launches.pop()

    def checked_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        launches[-1].check("reads", pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        launches[-1].check("writes", pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    def noted_pointer(*arguments: Any) -> Any:
        launches[-1].has_other_pointers = True
        return make_pointer(*arguments)

    GridExecutor.__call__ = checked_run
    InterpreterBuilder.create_int_to_ptr = noted_pointer
    InterpreterBuilder.create_masked_load = checked_load
    InterpreterBuilder.create_masked_store = checked_store
