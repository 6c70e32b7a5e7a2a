"""Tensor operations on a stream that a connector has made. Elsewhere they all run at once.

Here `copy_(..., non_blocking=True)` between the GPU and page-locked memory is a copy on the stream, which a schedule
can delay or fail. Any other operation first waits for the copies before it that touch its memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hybridcheck.simulator import cuda, streams
from hybridcheck.simulator.transfers import Kind, Piece, is_inside
from hybridcheck.simulator.world import Task, world


class _Ordering(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """It is on only while some thread has such a stream, since it slows every operation down."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.engine = ""  # the package whose streams are left alone
        self.is_paused = False
        self.locked: list[streams.Span] = []
        self._tasks, self._stack = set[Task](), ExitStack()
        world.at_end.callback(self._stack.close)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler

    def follow(self, stream: streams.Stream) -> None:
        was_on = bool(self._tasks)
        stream.is_followed = bool(stream.made_by) and stream.made_by.partition(".")[0] != self.engine
        if stream.is_followed:
            self._tasks.add(world.task)
        else:
            self._tasks.discard(world.task)
        if self._tasks and not was_on:
            self._stack.enter_context(self)
        elif not self._tasks:
            self._stack.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or world.task not in self._tasks or (func.is_view and not func._can_decompose()):
            return func(*args, **kwargs)
        is_async = func is torch.ops.aten.copy_.default and (any(args[2:]) or kwargs.get("non_blocking"))
        if is_async and (kind := self._kind_of(*args[:2])):
            _queue_copy(kind, *args[:2])
            return args[0]
        storages = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if streams.may_touch(stream := streams.current_stream(), [(own.data_ptr(), own.nbytes()) for own in storages]):
            stream.catch_up()
        return func(*args, **kwargs)

    def _kind_of(self, target: Tensor, source: Tensor) -> Kind | None:
        is_target_locked, is_source_locked = (
            each.is_pinned() or is_inside(self.locked, each.data_ptr(), 1) for each in (target, source)
        )
        if is_target_locked == is_source_locked:
            return None
        return "to host" if is_target_locked else "to device"


def order_operations(engine: str) -> None:
    """For the rest of the run, on the streams that the package `engine` has not made."""
    ordering: _Ordering = world.shared(_Ordering)
    if ordering.engine:
        return
    ordering.engine, set_stream = engine, torch.cuda.set_stream

    def passed_on(stream: Any) -> None:
        set_stream(stream)
        ordering.follow(stream)

    world.at_end.enter_context(mock.patch.object(torch.cuda, "set_stream", passed_on))
    world.at_end.enter_context(mock.patch.object(cuda, "on_page_locked", lambda *span: ordering.locked.append(span)))


def queue_kernel(kind: Kind, kernel: Callable[[], object], pieces: Sequence[Piece]) -> None:
    """One that copies, and is written with tensor operations. It runs when the stream gets to it."""

    def read() -> streams.Write:
        with _at_once():
            kernel()
        return tuple

    streams.copy(kind, read, pieces)


def _queue_copy(kind: Kind, target: Tensor, source: Tensor) -> None:
    def read() -> streams.Write:
        with _at_once():
            content = source.clone()

        def write() -> None:
            with _at_once():
                target.copy_(content)

        return write

    is_flat = target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
    streams.copy(kind, read, [Piece(target.data_ptr(), source.data_ptr(), target.nbytes)] if is_flat else ())


@contextmanager
def _at_once() -> Iterator[None]:
    ordering: _Ordering = world.shared(_Ordering)
    was_paused, ordering.is_paused = ordering.is_paused, True
    try:
        with torch.inference_mode():  # in which the engine has made its tensors
            yield
    finally:
        ordering.is_paused = was_paused
