"""Runs all programs of a kernel's grid at once, from the kernel's own code.

Where the programs disagree about a branch or a number of trips, the stores so far are undone, and each group is run
again by itself. Programs that read each other's stores may act otherwise than one at a time, as they may on a GPU.
"""

import builtins
import inspect
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator import streams
from hybridcheck.simulator.triton.boolean import COMBINE, code_of, combine
from hybridcheck.simulator.triton.bounds import span_of
from hybridcheck.simulator.triton.language import Language, spans_of
from hybridcheck.simulator.triton.values import (
    INT32,
    INT64,
    OPAQUE,
    Array,
    Bounds,
    Divergence,
    Pointer,
    Value,
    array_of,
)

MAX_PROGRAMS = 1024  # at once

interpret: Callable[..., None] = InterpretedFunction.run
language = Language()
_one_at_a_time = threading.RLock()  # a server launches kernels from several threads
_ALIASES = {id(member): name for module in (tl, tl.math) for name, member in vars(module).items() if callable(member)}
_interpreted: set[CodeType] = set()  # kernels that use something that `Language` lacks


class _Stores:
    """Few launches are ever asked what they wrote."""

    def __init__(self, overwritten: list[tuple[Array, Array]], arguments: object) -> None:
        self._overwritten = overwritten
        self._arguments = arguments  # or a new tensor could get their addresses, and seem to race with the kernel
        self._spans: list[tuple[int, int]] | None = None

    def spans(self) -> list[tuple[int, int]]:
        if self._spans is None:
            self._spans = spans_of(self._overwritten)
        return self._spans


def install() -> None:
    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        if not warmup:
            with _one_at_a_time:
                streams.launch(partial(run_kernel, kernel, grid, arguments, keywords))

    InterpretedFunction.run = run
    for name in ("cdiv", "next_power_of_2"):  # as they are, each takes longer than a small kernel
        setattr(triton, name, getattr(helper := getattr(triton, name), "fn", helper))


def run_kernel(kernel: Any, grid: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> streams.Written:
    if kernel.fn.__code__ not in _interpreted:
        try:
            language.overwritten = []
            run_at_once(kernel, grid, arguments, keywords)
            return _Stores(language.overwritten, (arguments, keywords)).spans
        except TargetFault:
            raise
        except Exception:  # if the kernel itself is at fault, the interpreter says so
            language.undo_stores()
            _interpreted.add(kernel.fn.__code__)
    interpret(kernel, *arguments, grid=grid, warmup=False, **keywords)
    return tuple


def run_at_once(kernel: Any, grid: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    function, (names, defaults, constants) = _translated(kernel.fn), _parameters(kernel.fn)
    given = (
        defaults | dict(zip(names, arguments, strict=False)) | {key: keywords[key] for key in names if key in keywords}
    )
    values = {name: _constant(each) if name in constants else _argument(name, each) for name, each in given.items()}
    sizes = [*map(int, grid(given) if callable(grid) else grid), 1, 1]
    language.kernel_name, language.grid, language.overwritten = kernel.fn.__name__, (sizes[0], sizes[1], sizes[2]), []
    programs = _programs(language.grid)
    groups = [programs[:, first : first + MAX_PROGRAMS] for first in range(0, programs.shape[1], MAX_PROGRAMS)]
    kept = []  # in case the whole launch must be undone
    try:
        with np.errstate(all="ignore"):
            while groups:
                language.programs = group = groups.pop(0)
                try:
                    function(**values)
                except Divergence as divergence:
                    language.undo_stores()
                    [ways] = divergence.args
                    groups[:0] = [group[:, ways == way] for way in dict.fromkeys(ways.tolist())]
                kept += language.overwritten
                language.overwritten = []
    finally:
        language.overwritten[:0] = kept


@lru_cache(256)
def _programs(grid: tuple[int, int, int]) -> Array:
    return np.indices(grid, INT32).reshape(3, -1)


@lru_cache(1024, typed=True)
def _number(value: int) -> Value:
    return Value(array_of(value))


@cache
def _parameters(function: FunctionType) -> tuple[list[str], dict[str, Any], set[str]]:
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    constants = {each.name for each in parameters if "constexpr" in str(each.annotation)}
    return [each.name for each in parameters], defaults, constants


@cache
def _translated(function: FunctionType) -> FunctionType:
    """The same code, with our `tl` among its globals."""
    own = {name: _constant(value) for name, value in function.__globals__.items() if name in _names(function.__code__)}
    own = {"range": language.range, "min": _either(min, language.minimum), "max": _either(max, language.maximum)} | own
    own |= {"__builtins__": builtins, "__name__": function.__module__, "__file__": function.__code__.co_filename}
    defaults = tuple(map(_constant, function.__defaults__ or ()))
    return FunctionType(code_of(function), own | {COMBINE: combine}, function.__name__, defaults, function.__closure__)


def _names(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _either(on_numbers: Callable[..., Any], on_values: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: (on_values if Value in (type(left), type(right)) else on_numbers)(left, right)


def _constant(value: Any) -> Any:
    if value is tl:
        return language
    if value is triton:
        return SimpleNamespace(cdiv=language.cdiv, next_power_of_2=triton.next_power_of_2, language=language)
    if name := _ALIASES.get(id(value)):  # such as `exp = tl.exp`
        return lambda *arguments, **keywords: getattr(language, name)(*arguments, **keywords)
    if isinstance(value, InterpretedFunction):
        return lambda *arguments, **keywords: _translated(value.fn)(*arguments, **keywords)
    return value.value if isinstance(value, tl.constexpr) else value


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        start, end = span_of(value)
        return Pointer(np.array([start], INT64), _element_type(value.dtype), Bounds(name, start, end))
    if isinstance(value, int):
        return _number(value)
    if isinstance(value, float):
        return Value(array_of(value))
    if value is not None:
        raise NotImplementedError
    return None


@cache
def _element_type(dtype: torch.dtype) -> np.dtype[Any]:
    opaque = {torch.bfloat16: OPAQUE["bf16"], torch.float8_e4m3fn: OPAQUE["fp8e4nv"]}
    return opaque[dtype] if dtype in opaque else np.dtype(str(dtype).removeprefix("torch."))
