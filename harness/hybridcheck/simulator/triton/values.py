"""A kernel's values for many programs at once. The first axis has one entry if they all agree, or one for each."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BOOL, INT32, INT64, UINT64, FLOAT32 = map(np.dtype, ("bool", "int32", "int64", "uint64", "float32"))
OPAQUE = {"bf16": np.dtype("V2"), "fp8e4nv": np.dtype("V1")}  # which can be copied, and not computed with


class Divergence(BaseException):
    """The programs take different ways from here. It holds each one's."""


class Bounds(NamedTuple):
    """The bytes of the argument that a pointer comes from."""

    name: str
    start: int
    end: int


class Value:
    __slots__ = ("data",)
    __array_ufunc__ = None

    def __init__(self, data: Array) -> None:
        self.data = data

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[1:]

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def T(self) -> "Value":
        return Value(self.data.swapaxes(-1, -2))

    def to(self, dtype: Any, bitcast: bool = False, fp_downcast_rounding: str = "rtne") -> Any:
        if fp_downcast_rounding != "rtne":
            raise NotImplementedError
        if hasattr(dtype, "element_ty"):
            return Pointer(self.data.astype(INT64, copy=False), numpy_type(dtype.element_ty), None)
        dtype = numpy_type(dtype)
        return Value(self.data.view(dtype) if bitcast else converted(self.data, dtype))

    def __getitem__(self, index: Any) -> "Value":
        return Value(_indexed(self.data, index))

    def __bool__(self) -> bool:
        return bool(self.data if self.data.shape == (1,) else agreed(self.data.astype(BOOL, copy=False)))

    def __index__(self) -> int:
        return int(agreed(self.data))

    def __neg__(self) -> "Value":
        return Value(-self.data)

    def __invert__(self) -> "Value":
        return Value(~self.data)


class Pointer:
    __slots__ = ("bounds", "data", "element")

    def __init__(self, data: Array, element: np.dtype[Any], bounds: Bounds | None) -> None:
        self.data, self.element, self.bounds = data, element, bounds

    @property
    def dtype(self) -> Any:
        return SimpleNamespace(element_ty=self.element)

    type = dtype

    def to(self, dtype: Any, bitcast: bool = False) -> Any:
        if hasattr(dtype, "element_ty"):
            return Pointer(self.data, numpy_type(dtype.element_ty), self.bounds)
        return Value(self.data).to(dtype)

    def __getitem__(self, index: Any) -> "Pointer":
        return Pointer(_indexed(self.data, index), self.element, self.bounds)

    def __add__(self, offset: Any) -> "Pointer":
        if type(offset) is not Value:
            return Pointer(self.data + offset * self.element.itemsize, self.element, self.bounds)
        addresses, counts = self.data, offset.data
        if addresses.ndim != counts.ndim:
            addresses, counts = aligned(addresses, counts)
        return Pointer(addresses + np.multiply(counts, self.element.itemsize, dtype=INT64), self.element, self.bounds)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return self.__add__(-offset)

    def __bool__(self) -> bool:
        raise NotImplementedError


def numpy_type(dtype: Any) -> np.dtype[Any]:
    return dtype if isinstance(dtype, np.dtype) else _by_name(dtype.name)


def converted(data: Array, dtype: np.dtype[Any]) -> Array:
    if data.dtype != dtype and "V" in (data.dtype.kind, dtype.kind):
        raise NotImplementedError
    return data.astype(dtype, copy=False)


def array_of(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """A Python number has the type that Triton would give it, unless one is asked for."""
    if type(value) is Value:
        return value.data if dtype is None else converted(value.data, dtype)
    if not isinstance(value, int | float):
        raise NotImplementedError
    if dtype is not None and dtype.kind == "V" and not value:
        return np.zeros(1, dtype)
    if isinstance(value, bool | float):
        data = np.array([value], BOOL if isinstance(value, bool) else FLOAT32)
    else:
        data = np.array([value], INT32 if -(1 << 31) <= value < 1 << 31 else INT64 if value < 1 << 63 else UINT64)
    return data if dtype is None else converted(data, dtype)


def agreed(data: Array) -> Any:
    """The one scalar that all programs have."""
    if data.ndim > 1:
        raise NotImplementedError
    if len(data) > 1 and np.count_nonzero(data != data[0]):
        raise Divergence(data)
    return data[0]


def aligned(left: Array, right: Array) -> tuple[Array, Array]:
    """Triton adds missing axes in front of a block's, and here the programs' axis comes before those."""
    if (missing := left.ndim - right.ndim) > 0:
        return left, right if len(right) == 1 else right[(slice(None), *[None] * missing)]
    if missing and len(left) > 1:
        return left[(slice(None), *[None] * -missing)], right
    return left, right


def spread(*arrays: Array) -> Sequence[Array]:
    """To one shape."""
    shapes = tuple([each.shape for each in arrays])
    shape, spreads = _common_shape(shapes), []
    for each in arrays:  # `broadcast_to` takes longer than a copy does
        if each.shape != shape:
            whole = np.empty(shape, each.dtype)
            whole[...] = aligned(each, whole)[0]
            each = whole
        spreads.append(each)
    return spreads


def operands(left: Any, right: Any) -> tuple[Any, Any]:
    """In the type in which Triton would compute. A Python number takes the other's, if it is of no higher kind."""
    if type(left) is not Value and type(right) is Value:
        return operands(right, left)[::-1]
    data = array_of(left)
    kind = data.dtype.kind
    if (type(right) is int and kind in "if") or (type(right) is float and kind == "f"):
        return data, right
    data, other = aligned(data, array_of(right))
    if data.dtype == other.dtype:
        return data, other
    dtype = data.dtype if type(right) is int and kind == "u" else _common_type(data.dtype, other.dtype)
    return data.astype(dtype, copy=False), other.astype(dtype, copy=False)


@lru_cache(4096)
def _common_shape(shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    ndim = max(map(len, shapes))
    return np.broadcast_shapes(*((each[0], *[1] * (ndim - len(each)), *each[1:]) for each in shapes))


@cache
def _by_name(name: str) -> np.dtype[Any]:
    if name in OPAQUE:
        return OPAQUE[name]
    return BOOL if name == "int1" else np.dtype(name.replace("fp", "float"))


@cache
def _common_type(left: np.dtype[Any], right: np.dtype[Any]) -> np.dtype[Any]:
    if "V" in (left.kind, right.kind):
        raise NotImplementedError
    return max(left, right, key=lambda each: (each.kind == "f", each != BOOL, each.itemsize, each.kind == "u"))


def _indexed(data: Array, index: Any) -> Array:
    part: Array = data[(slice(None), *index) if isinstance(index, tuple) else (slice(None), index)]
    return part


def _quotient(left: Any, right: Any) -> Any:
    """As in C, it is rounded towards zero."""
    return (left - np.fmod(left, right)) // right


def _ratio(left: Any, right: Any) -> Any:
    return np.true_divide(left, right, dtype=None if np.result_type(left, right).kind == "f" else FLOAT32)


def _method(operation: Callable[[Any, Any], Any], is_reflected: bool, takes_bools: bool) -> Callable[[Any, Any], Any]:
    refused = "V" if takes_bools else "Vb"  # kinds of dtype

    def method(self: Value, other: Any) -> Any:
        left, kind = self.data, type(other)
        if kind is Value and other.data.dtype is left.dtype and other.data.ndim == left.ndim:
            right = other.data
        elif kind is Pointer:
            return NotImplemented
        elif kind is int and left.dtype.kind == "i":
            right = other
        else:
            left, right = operands(self, other)
        if left.dtype.kind in refused:
            raise NotImplementedError
        return Value(operation(right, left) if is_reflected else operation(left, right))

    return method


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"floordiv": _quotient, "mod": np.fmod, "truediv": _ratio}
for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "lshift", "rshift", "and", "or", "xor"):
    _operation, _is_logical = _ARITHMETIC.get(_name) or getattr(operator, f"__{_name}__"), _name in "and or xor"
    setattr(Value, f"__{_name}__", _method(_operation, False, _is_logical))
    setattr(Value, f"__r{_name}__", _method(_operation, True, _is_logical))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Value, f"__{_name}__", _method(getattr(operator, _name), False, True))
