"""`triton.language` over `values`: programs, memory and loops. A kernel that uses what it lacks is interpreted."""

from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl

from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.triton.arithmetic import Arithmetic
from hybridcheck.simulator.triton.block_pointers import BlockPointer
from hybridcheck.simulator.triton.bounds import out_of_bounds
from hybridcheck.simulator.triton.values import (
    BOOL,
    INT32,
    INT64,
    Array,
    Pointer,
    Value,
    agreed,
    array_of,
    numpy_type,
    spread,
)

FEW_LANES = 16  # Python goes through these sooner than NumPy takes them in
MANY_LANES = 512  # as in a row of logits, for which a quicker way is worth looking for
FIRST_ADDRESS = 4096  # NumPy takes no array at address 0


class Language(Arithmetic):
    """A kernel is given it as `tl`."""

    debug_barrier = static_assert = device_assert = assume = staticmethod(do_nothing)
    static_range, make_block_ptr, advance = range, BlockPointer, staticmethod(BlockPointer.advance)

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

    def load(self, pointer: Pointer | BlockPointer, mask: Any = None, other: Any = None, **hints: Any) -> Value:
        if isinstance(pointer, BlockPointer):
            other = np.nan if hints.get("padding_option") == "nan" else 0
            pointer, mask = pointer.lanes(hints.get("boundary_check", ()))
        if mask is None or mask is True:
            return Value(self._read(pointer, pointer.data))
        if (flags := _flags(mask)).shape[1:] == pointer.data.shape[1:] and flags.size > MANY_LANES and flags.all():
            return Value(self._read(pointer, pointer.data))
        if other is None or (type(other) is int and not other):
            addresses, is_read = spread(pointer.data, flags)
            loaded = np.zeros(addresses.shape, pointer.element)
        else:
            addresses, is_read, others = spread(pointer.data, flags, array_of(other, pointer.element))
            loaded = others.copy()
        loaded[is_read] = self._read(pointer, addresses[is_read])
        return Value(loaded)

    def store(self, pointer: Pointer | BlockPointer, value: Any, mask: Any = None, **hints: Any) -> None:
        if isinstance(pointer, BlockPointer):
            pointer, mask = pointer.lanes(hints.get("boundary_check", ()))
        if mask is None or mask is True:
            addresses, values = spread(pointer.data, array_of(value, pointer.element))
        else:
            addresses, values, is_written = spread(pointer.data, array_of(value, pointer.element), _flags(mask))
            addresses, values = addresses[is_written], values[is_written]
        memory, places = _memory(pointer.element), self._checked("writes", pointer, addresses)
        self.overwritten.append((places, memory[places]))
        memory[places] = values

    def atomic_add(self, pointer: Pointer, value: Any, mask: Any = None, **ordering: str) -> None:
        """A kernel that uses what was there is interpreted."""
        running = np.ones(self.programs.shape[1], BOOL)  # each adds, even if they all add the same
        flags = _flags(True if mask is None else mask)
        addresses, values, is_added, _ = spread(pointer.data, array_of(value, pointer.element), flags, running)
        memory, places = _memory(pointer.element), self._checked("writes", pointer, addresses[is_added])
        self.overwritten.append((places, memory[places]))
        for place, amount in zip(places.tolist(), values[is_added], strict=True):
            memory[place] += amount

    def range(self, start: Any, stop: Any = None, step: Any = 1, **hints: object) -> Iterator[Value]:
        """The programs need agree only about the number of trips."""
        bounds = [array_of(each) for each in ((0, start, step) if stop is None else (start, stop, step))]
        dtype = INT64 if any(each.itemsize == INT64.itemsize for each in bounds) else INT32
        first, end, stride = (each.astype(dtype, copy=False) for each in bounds)
        for trip in range(agreed(np.maximum(-((first - end) // stride), 0))):
            yield Value(first + trip * stride)

    def _read(self, pointer: Pointer, addresses: Array) -> Array:
        places, size = self._checked("reads", pointer, addresses), pointer.element.itemsize
        if places.size > MANY_LANES and not np.bitwise_or.reduce(places, axis=None) % size:
            places //= size  # NumPy gathers several times faster from an array that it knows to be aligned
            return _memory(pointer.element, size).take(places)
        values: Array = _memory(pointer.element)[places]
        return values

    def _checked(self, verb: str, pointer: Pointer, addresses: Array) -> Array:
        if (bounds := pointer.bounds) and addresses.size:
            flat = addresses.ravel()
            if len(flat) <= FEW_LANES:
                low, high = min(listed := flat.tolist()), max(listed)
            else:
                low, high = flat.item(flat.argmin()), flat.item(flat.argmax())  # which is quicker than `min` and `max`
            if low < bounds.start or high >= bounds.end:
                raise out_of_bounds(self.kernel_name, verb, *bounds, low if low < bounds.start else high)
        return addresses - FIRST_ADDRESS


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


@cache
def _memory(dtype: np.dtype[Any], stride: int = 1) -> Array:
    """All of the address space, with an element every `stride` bytes."""
    interface = {"data": (FIRST_ADDRESS, False), "shape": (1 << 56,), "strides": (stride,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
