"""Runs a Triton kernel as a NumPy twin if its source is one that the twin has been held to, and else as it is."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

# It gets the kernel's arguments by name, tensors as arrays. If it raises, the launch is interpreted after all.
Twin = Callable[[Any], None]


def digest(kernel: CodeType, launcher: CodeType) -> str:
    """A twin reads shapes and strides from the tensors, so the function that works them out counts too."""
    return xxhash.xxh3_64_hexdigest((inspect.getsource(kernel) + inspect.getsource(launcher)).encode())


def indexes(values: NDArray[Any]) -> NDArray[Any]:
    """NumPy would count a negative one from the end, where a kernel leaves its tensor."""
    if len(values) and values[values.argmin()] < 0:  # which is quicker than `min`
        raise IndexError
    return values


def run_twin(twin: Twin, interpreted: Callable[..., None], named: dict[str, Any]) -> None:
    try:
        twin(
            SimpleNamespace(
                **{name: _array(value) if isinstance(value, Tensor) else value for name, value in named.items()}
            )
        )
    except (IndexError, TypeError, ValueError):
        interpreted(**named)


def use_twins(twins: Mapping[str, Twin]) -> None:
    """`twins` are by digest."""
    from triton.runtime.interpreter import InterpretedFunction

    with_grid = InterpretedFunction.__getitem__

    @cache
    def twin_of(kernel: CodeType, launcher: CodeType) -> Twin | None:
        return twins.get(digest(kernel, launcher))

    def launch(twin: Twin, kernel: Any, grid: object, *arguments: object, **keywords: object) -> None:
        run_twin(twin, with_grid(kernel, grid), dict(zip(kernel.arg_names, arguments, strict=False)) | keywords)

    def choose(kernel: Any, grid: object) -> Any:
        twin = twin_of(kernel.fn.__code__, sys._getframe(1).f_code)
        return partial(launch, twin, kernel, grid) if twin else with_grid(kernel, grid)

    InterpretedFunction.__getitem__ = choose


def _array(tensor: Tensor) -> NDArray[Any]:
    values = tensor.numpy()
    if values.ndim and values.shape[-1] > 1 and values.strides[-1] != values.itemsize:  # which the kernels assume
        raise ValueError
    return values.view(np.int32) if values.dtype == np.float32 else values
