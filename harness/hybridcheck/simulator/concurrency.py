"""The standard library's threads, processes, queues and clocks, on `threads`. The patches are for good."""

import asyncio
import concurrent.futures
import functools
import logging
import mmap
import multiprocessing
import os
import queue
import signal
import socket
import threading
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from contextlib import nullcontext
from copy import copy
from multiprocessing import reduction, shared_memory
from typing import Any, cast

import torch.multiprocessing

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.threads import Process, Task, world

HEAP_BYTES = 1 << 20


class Thread(Anything):
    def __init__(self, target: Any = None, args: Iterable[Any] = (), kwargs: Any = None, **options: object) -> None:
        self._work: Callable[[], object] = lambda: target(*args, **(kwargs or {}))
        self.pid, self.name, self._task = os.getpid(), options.get("name"), cast(Task | None, None)

    def run(self) -> None:
        self._work()

    def start(self) -> None:
        self._task = world.spawn(self.run)

    def is_alive(self) -> bool:
        return not (self._task is not None and self._task.dead)

    def join(self, timeout: float | None = None) -> None:
        if self._task is not None:
            world.join(self._task)


class Subprocess(Thread):
    def start(self) -> None:
        parent = world.task.process
        world.spawn(self.run, child := Process(dict(parent.environ), parent))
        parent.callbacks["started"](child)


class Executor(Anything):
    def submit(self, work: Callable[..., object], *arguments: object, **keywords: object) -> None:
        world.spawn(lambda: work(*arguments, **keywords))


class InlineExecutor(Anything):
    """For work that whoever submits it goes on to wait for."""

    def submit(self, work: Callable[..., object], *arguments: object, **keywords: object) -> Any:
        future = concurrent.futures.Future[object]()
        future.set_result(work(*arguments, **keywords))
        return future


class Queue:
    """It has no bound, and what crosses it is not copied: torch's own queue shares a tensor's memory too."""

    __class_getitem__: Any = classmethod(types.GenericAlias)

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self.queue: deque[Any] = deque()
        self._waiters: list[Task] = []

    def put(self, item: object, *arguments: object, **keywords: object) -> None:
        self.queue.append(item)
        world.wake(self._waiters)

    put_nowait = put

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block:
            world.wait(self.qsize, self._waiters, timeout)
        if not self.queue:
            raise queue.Empty
        return self.queue.popleft()

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return len(self.queue)

    def empty(self) -> bool:
        return not self.queue


class Event:
    def __init__(self) -> None:
        self._is_set, self._waiters = False, list[Task]()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        world.wake(self._waiters)

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        world.wait(self.is_set, self._waiters, timeout)
        return self._is_set


class Condition(nullcontext[None]):
    """Only one thread runs at a time, so it needs no lock."""

    def __init__(self, lock: object = None) -> None:
        super().__init__()
        self._event = Event()

    def wait(self, timeout: float | None = None) -> bool:
        return self._event.wait(timeout)

    def notify_all(self, count: int = 1) -> None:
        self._event.set()
        self._event = Event()

    notify = notify_all
    acquire = release = Anything


class SegmentExists(LibraryError, FileExistsError):
    pass


class NoSegment(LibraryError, FileNotFoundError):
    pass


class SharedMemory:
    """Segments private to this process, so that even a crash leaves none behind."""

    def __init__(self, name: str, create: bool = False, size: int = 0, **keywords: object) -> None:
        self._segments = segments = world.task.process.segments
        if create == (name in segments):
            raise (SegmentExists if create else NoSegment)(
                "shared-memory", f"the segment {name} is {'already' if create else 'not'} there"
            )
        if create:
            # A mapping costs nothing until it is touched, and then far more than the heap does.
            segments[name] = mmap.mmap(-1, int(size), mmap.MAP_PRIVATE) if size > HEAP_BYTES else bytearray(size)
        self.name, self.buf, self.size = name, memoryview(segments[name]), len(segments[name])

    def close(self) -> None:
        pass

    def unlink(self) -> None:
        self._segments.pop(self.name, None)


def finish(coroutine: Coroutine[Any, Any, object]) -> None:
    """Runs one that is meant to end. The threads run whenever it sleeps."""
    for _ in coroutine.__await__():
        world.settle()


def install_threads() -> None:
    """Must come before the engine is imported."""
    patch(threading, Thread=Thread, Event=Event)
    patch(queue, Queue=Queue, SimpleQueue=Queue)
    patch(time, sleep=world.sleep, time=lambda: world.now_seconds, monotonic=lambda: world.now_seconds)
    patch(signal, signal=Anything)
    patch(os, kill=_kill, killpg=_kill)
    patch(socket.socket, bind=_refuse, connect=_refuse)
    logging.disable()


def install(package: str) -> None:
    """With the processes and the asyncio of the engine, `package`, too."""
    install_threads()
    for module in (multiprocessing, torch.multiprocessing):
        patch(module, Process=Subprocess, Queue=Queue, SimpleQueue=Queue, Event=Event)
    patch(concurrent.futures, ThreadPoolExecutor=Executor)
    patch(shared_memory, SharedMemory=SharedMemory)
    patch(reduction, ForkingPickler=_HandlePickler)
    patch(asyncio, sleep=_sleep, create_task=lambda work, **_: work, gather=_gather, set_event_loop_policy=Anything)
    patch(functools, lru_cache=functools.partial(_lru_cache, functools.lru_cache, package))


class _HandlePickler(reduction.ForkingPickler):
    """What torch's handles do for an object sent to another process: it is a copy, with the same tensors."""

    @staticmethod
    def dumps(value: object, *arguments: object) -> memoryview:
        handle = len(memo := world.task.process.callbacks["handles"])
        memo.append(copy(value))
        return memoryview(handle.to_bytes(8))

    @staticmethod
    def loads(handle: bytes, *arguments: object) -> Any:  # type: ignore[override]
        return world.task.process.callbacks["handles"][int.from_bytes(handle)]


@types.coroutine
def _sleep(*arguments: object) -> Generator[None, None, None]:
    yield


async def _gather(*works: Awaitable[Any], **options: object) -> list[Any]:
    results = [await work for work in works]
    world.settle()
    return results


def _kill(*arguments: object) -> None:
    raise TargetFault("kills-itself", "it gave up, and would have killed one of its own processes")


def _refuse(*arguments: object) -> None:
    raise NotImplementedError("there is no network here")


def _lru_cache(real: Callable[..., Any], package: str, maxsize: Any = 128, typed: bool = False) -> Any:
    """The engine's own functions memoize for each process, which has its own arguments and rank."""

    def decorate(function: Callable[..., Any]) -> Any:
        if str(getattr(function, "__module__", "")).partition(".")[0] != package:
            return real(None if callable(maxsize) else maxsize, typed)(function)

        @functools.wraps(function)
        def memoized(*arguments: object, **keywords: object) -> Any:
            memo, key = world.task.process.memo, (function, arguments, *keywords.items())
            if key not in memo:
                memo[key] = function(*arguments, **keywords)
            return memo[key]

        def forget() -> None:
            memo = world.task.process.memo
            for key in [key for key in memo if isinstance(key, tuple) and key[0] is function]:
                del memo[key]

        patch(memoized, cache_clear=forget)
        return memoized

    return decorate(maxsize) if callable(maxsize) else decorate
