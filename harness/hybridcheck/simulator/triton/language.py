"""`triton.language` over `values`: what kernels that index, copy and sample use. Any other is interpreted."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl

from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.triton.bounds import out_of_bounds
from hybridcheck.simulator.triton.values import (
    BOOL,
    INT32,
    INT64,
    Array,
    Pointer,
    Value,
    agreed,
    aligned,
    array_of,
    numpy_type,
    operands,
)

WORD = 0xFFFFFFFF
FIRST_ADDRESS = 4096  # NumPy takes no array at address 0


class Language:
    """A kernel is given it as `tl`."""

    debug_barrier = static_assert = device_assert = assume = staticmethod(do_nothing)
    static_range = range

    def __init__(self) -> None:
        self.kernel_name, self.grid = "", (1, 1, 1)
        self.programs = np.zeros((3, 1), INT32)  # the index of each that is running, on each axis
        self.overwritten: list[tuple[Array, Array]] = []  # addresses, and what was there

    def __getattr__(self, name: str) -> Any:
        if not isinstance(member := getattr(tl, name), tl.dtype):
            raise NotImplementedError(name)
        vars(self)[name] = dtype = numpy_type(member)
        return dtype

    def undo_stores(self) -> None:
        while self.overwritten:
            addresses, values = self.overwritten.pop()
            _memory(values.dtype)[addresses] = values

    def program_id(self, axis: int) -> Value:
        indexes = self.programs[axis]
        return Value(indexes if self.grid[axis] > 1 else indexes[:1])

    def num_programs(self, axis: int) -> Value:
        return Value(array_of(self.grid[axis]))

    def load(self, pointer: Pointer, mask: Any = None, other: Any = None, **hints: str) -> Value:
        memory = _memory(pointer.element)
        if mask is None or mask is True:
            return Value(memory[self._checked("reads", pointer, pointer.data)])
        others = array_of(0 if other is None else other, pointer.element)
        addresses, is_read, others = _spread(pointer.data, _flags(mask), others)
        loaded = others.copy()
        loaded[is_read] = memory[self._checked("reads", pointer, addresses[is_read])]
        return Value(loaded)

    def store(self, pointer: Pointer, value: Any, mask: Any = None, **hints: str) -> None:
        if mask is None or mask is True:
            addresses, values = _spread(pointer.data, array_of(value, pointer.element))
        else:
            addresses, values, is_written = _spread(pointer.data, array_of(value, pointer.element), _flags(mask))
            addresses, values = addresses[is_written], values[is_written]
        memory, places = _memory(pointer.element), self._checked("writes", pointer, addresses)
        self.overwritten.append((places, memory[places]))
        memory[places] = values

    def range(self, start: Any, stop: Any = None, step: Any = 1, **hints: object) -> Iterator[Value]:
        """The programs need agree only about the number of trips."""
        bounds = [array_of(each) for each in ((0, start, step) if stop is None else (start, stop, step))]
        dtype = INT64 if any(each.itemsize == INT64.itemsize for each in bounds) else INT32
        first, end, stride = (each.astype(dtype, copy=False) for each in bounds)
        for trip in range(agreed(np.maximum(-((first - end) // stride), 0))):
            yield Value(first + trip * stride)

    def _checked(self, verb: str, pointer: Pointer, addresses: Array) -> Array:
        if (bounds := pointer.bounds) and addresses.size:
            flat = addresses.ravel()
            low, high = int(flat[flat.argmin()]), int(flat[flat.argmax()])  # which is quicker than `min` and `max`
            if low < bounds.start or high >= bounds.end:
                raise out_of_bounds(self.kernel_name, verb, *bounds, low if low < bounds.start else high)
        return addresses - FIRST_ADDRESS

    @staticmethod
    def constexpr(value: Any) -> Any:
        return value

    @staticmethod
    def multiple_of(value: Any, hint: object) -> Any:
        return value

    max_contiguous = multiple_of

    @staticmethod
    def pointer_type(element: Any) -> Any:
        return SimpleNamespace(element_ty=element)

    @staticmethod
    def cast(value: Any, dtype: Any, bitcast: bool = False) -> Any:
        return (value if isinstance(value, Value | Pointer) else Value(array_of(value))).to(dtype, bitcast)

    @staticmethod
    def arange(start: int, end: int) -> Value:
        return Value(np.arange(start, end, dtype=INT32)[None])

    @staticmethod
    def full(shape: Sequence[int], value: Any, dtype: Any) -> Value:
        data = array_of(value, numpy_type(dtype))
        return Value(np.broadcast_to(data.reshape(-1, *[1] * len(shape)), (len(data), *shape)))

    @staticmethod
    def zeros(shape: Sequence[int], dtype: Any) -> Value:
        return Value(np.zeros((1, *shape), numpy_type(dtype)))

    @staticmethod
    def where(condition: Any, left: Any, right: Any) -> Value:
        one, other = operands(left, right)
        dtype = np.result_type(one, other)
        return Value(
            np.where(*_spread(array_of(condition), *(np.array(each, dtype, ndmin=1) for each in (one, other))))
        )

    @staticmethod
    def minimum(left: Any, right: Any) -> Value:
        return Value(np.fmin(*operands(left, right)))

    @staticmethod
    def maximum(left: Any, right: Any) -> Value:
        return Value(np.fmax(*operands(left, right)))

    @staticmethod
    def cdiv(left: Any, right: Any) -> Any:
        return (left + right - 1) // right

    @staticmethod
    def rand(seed: Any, offset: Any) -> Value:
        """Triton's own numbers: the first word of ten rounds of Philox, scaled into [0, 1)."""
        seeds, offsets = (each.astype(np.uint64) for each in _spread(array_of(seed), array_of(offset)))
        high = offsets >> 32 if array_of(offset).itemsize > 4 else 0 * offsets
        counter, key = [offsets & WORD, high, 0 * offsets, 0 * offsets], [seeds & WORD, seeds >> 32]
        for _ in range(10):
            first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
            counter = [
                second >> 32 ^ counter[1] ^ key[0],
                second & WORD,
                first >> 32 ^ counter[3] ^ key[1],
                first & WORD,
            ]
            key = [key[0] + 0x9E3779B9 & WORD, key[1] + 0xBB67AE85 & WORD]
        signed = counter[0].astype(np.uint32).view(INT32)
        return Value(np.where(signed < 0, ~signed, signed).astype(np.float32) * np.float32(4.6566127342e-10))

    @staticmethod
    def exp(value: Value) -> Value:
        return Value(np.exp(value.data))

    @staticmethod
    def log(value: Value) -> Value:
        return Value(np.log(value.data))

    @staticmethod
    def sum(input: Value, axis: int | None = None, keep_dims: bool = False) -> Value:
        data = input.data
        dtype = INT32 if data.dtype.kind in "bi" and data.itemsize < INT32.itemsize else data.dtype
        return Value(data.sum(_axes(data, axis), dtype, keepdims=keep_dims))

    @staticmethod
    def cumsum(input: Value, axis: int = 0) -> Value:
        data = input.data
        return Value(data.cumsum(_axes(data, axis), INT32 if data.dtype.kind == "b" else data.dtype))

    @staticmethod
    def max(input: Value, axis: int | None = None, return_indices: bool = False) -> Any:
        return _extreme(np.fmax.reduce, np.argmax, input.data, axis, return_indices)

    @staticmethod
    def min(input: Value, axis: int | None = None, return_indices: bool = False) -> Any:
        return _extreme(np.fmin.reduce, np.argmin, input.data, axis, return_indices)

    @staticmethod
    def argmax(input: Value, axis: int) -> Any:
        return Language.max(input, axis, True)[1]


def spans_of(overwritten: list[tuple[Array, Array]]) -> list[tuple[int, int]]:
    """The first address and the number of bytes of each run of elements."""
    spans = list[tuple[int, int]]()
    for places, values in overwritten:
        addresses = np.unique(places) + FIRST_ADDRESS
        for run in np.split(addresses, np.flatnonzero(np.diff(addresses) != values.itemsize) + 1):
            if len(run):
                spans.append((int(run[0]), len(run) * values.itemsize))
    return spans


def _flags(mask: Any) -> Array:
    return array_of(mask, BOOL)


def _axes(data: Array, axis: int | None) -> Any:
    return tuple(range(1, data.ndim)) if axis is None else axis % (data.ndim - 1) + 1


def _extreme(reduce: Callable[..., Any], find: Callable[..., Any], data: Array, axis: int | None, finds: bool) -> Any:
    extreme = Value(reduce(data, _axes(data, axis)))
    return (extreme, Value(find(data, _axes(data, axis)).astype(INT32))) if finds else extreme


def _spread(*arrays: Array) -> Sequence[Array]:
    """To one shape."""
    deepest = max(arrays, key=lambda each: each.ndim)
    arrays = tuple(aligned(each, deepest)[0] for each in arrays)
    shape = np.broadcast(*arrays).shape
    spread = []
    for each in arrays:  # `broadcast_to` takes longer than a copy does
        if each.shape != shape:
            (whole := np.empty(shape, each.dtype))[...] = each
            each = whole
        spread.append(each)
    return spread


@cache
def _memory(dtype: np.dtype[Any]) -> Array:
    """All of the address space, with an element at each byte."""
    interface = {"data": (FIRST_ADDRESS, False), "shape": (1 << 56,), "strides": (1,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
