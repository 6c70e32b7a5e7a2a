"""The part of `triton.language` that only computes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from hybridcheck.simulator.triton.values import (
    FLOAT32,
    INT32,
    Array,
    Pointer,
    Value,
    array_of,
    converted,
    numpy_type,
    operands,
    spread,
)

WORD = 0xFFFFFFFF


def _elementwise(function: Callable[[Array], Array]) -> Any:
    return staticmethod(lambda value: Value(function(array_of(value))))


class Arithmetic:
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
    @lru_cache(256)
    def arange(start: int, end: int) -> Value:
        if int(end - start).bit_count() != 1:  # Triton would not compile it
            raise ValueError(f"{end - start} lanes are not a power of 2")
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
        return Value(np.where(*spread(array_of(condition), *(np.array(each, dtype, ndmin=1) for each in (one, other)))))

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
        seeds, offsets = (each.astype(np.uint64) for each in spread(array_of(seed), array_of(offset)))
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

    exp, exp2, log, log2, sqrt, abs, floor, ceil, sin, cos = map(
        _elementwise, (np.exp, np.exp2, np.log, np.log2, np.sqrt, np.abs, np.floor, np.ceil, np.sin, np.cos)
    )
    rsqrt, sigmoid = _elementwise(lambda data: 1 / np.sqrt(data)), _elementwise(lambda data: 1 / (1 + np.exp(-data)))

    @property
    def math(self) -> "Arithmetic":
        return self

    @staticmethod
    def clamp(value: Any, low: Any, high: Any) -> Value:
        return Arithmetic.minimum(Arithmetic.maximum(value, low), high)

    @staticmethod
    def dot(left: Value, right: Value, acc: Value | None = None, out_dtype: Any = FLOAT32, **precision: object) -> Any:
        """In float32, where a GPU may round its inputs to TF32."""
        if left.dtype.kind != "f":
            raise NotImplementedError
        product = Value(
            converted(converted(left.data, FLOAT32) @ converted(right.data, FLOAT32), numpy_type(out_dtype))
        )
        return product if acc is None else product + acc  # type: ignore[operator]

    @staticmethod
    def trans(value: Value) -> Value:
        return value.T

    @staticmethod
    def reshape(value: Value, shape: Sequence[int]) -> Value:
        return Value(value.data.reshape(len(value.data), *shape))

    @staticmethod
    def broadcast_to(value: Value, shape: Sequence[int]) -> Value:
        return Value(spread(value.data, np.empty((1, *shape), bool))[0])

    @staticmethod
    def zeros_like(value: Value) -> Value:
        return Arithmetic.zeros(value.shape, value.dtype)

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
        return Arithmetic.max(input, axis, True)[1]


def _axes(data: Array, axis: int | None) -> Any:
    return tuple(range(1, data.ndim)) if axis is None else axis % (data.ndim - 1) + 1


def _extreme(reduce: Callable[..., Any], find: Callable[..., Any], data: Array, axis: int | None, finds: bool) -> Any:
    extreme = Value(reduce(data, _axes(data, axis)))
    return (extreme, Value(find(data, _axes(data, axis)).astype(INT32))) if finds else extreme
