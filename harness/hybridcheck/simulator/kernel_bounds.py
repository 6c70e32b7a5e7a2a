"""Bounds checks for kernels in Triton's interpreter, where a stray access would otherwise crash only now and then."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from hybridcheck.core.errors import TargetFault


class _Launch:
    """The bytes that each tensor argument spans. All lanes of one load or store must stay inside one of them."""

    def __init__(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.name = kernel.__name__
        self.fault: TargetFault | None = None
        self.spans: dict[str, tuple[int, int]] = {}
        for name, tensor in arguments.items():
            if isinstance(tensor, Tensor):
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                num_bytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
                self.spans[name] = (tensor.data_ptr(), tensor.data_ptr() + num_bytes)

    def check(self, verb: str, pointers: Any, mask: Any) -> None:
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not active.size:
            return
        low, high = int(active.min()), int(active.max())
        if any(start <= low and high < end for start, end in self.spans.values()):
            return
        name = min(self.spans, key=lambda name: max(0, self.spans[name][0] - low, low + 1 - self.spans[name][1]))
        start, end = self.spans[name]
        offset = (low if low < start else high) - start
        message = f"the kernel {self.name} {verb} byte {offset} of its argument {name}, which has {end - start} bytes"
        self.fault = TargetFault(f"out-of-bounds.{self.name}", message)
        raise self.fault


def check_kernel_bounds() -> None:
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launches: list[_Launch] = []
    run, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )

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

    GridExecutor.__call__ = checked_run
    InterpreterBuilder.create_masked_load = checked_load
    InterpreterBuilder.create_masked_store = checked_store
