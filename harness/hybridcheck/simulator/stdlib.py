"""The standard library's threads, processes, queues and clocks, in the simulated `world`."""

import asyncio
import atexit
import concurrent.futures
import functools
import itertools
import logging
import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
import time
import types
import uuid
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from hashlib import md5
from multiprocessing import reduction
from typing import Any, cast
from unittest import mock

import torch.multiprocessing

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.world import Process, Task, world

FIRST_SECOND = 1000.0  # engines take a time of zero for none

_others: dict[tuple[object, str], object] = {}  # see `swapped`


class Thread:
    def __init__(
        self,
        group: None = None,
        target: Any = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Any = None,
        *,
        daemon: bool | None = None,
    ) -> None:
        self._work: Callable[[], object] = lambda: target(*args, **(kwargs or {}))
        self.name, self.daemon, self._task = name, daemon, cast(Task | None, None)
        self.pid = self.ident = os.getpid()

    def run(self) -> None:
        self._work()

    def start(self) -> None:
        self._task = world.spawn(self.run)

    def is_alive(self) -> bool:
        return self._task is not None and not self._task.dead

    def join(self, timeout: float | None = None) -> None:
        if self._task is not None:
            world.join(self._task)


class Subprocess(Thread):
    def start(self) -> None:
        child = Process(dict(world.process.environ), world.process)
        child.children.append(child)
        world.spawn(self.run, child)

    def is_alive(self) -> bool:
        return True  # an error in it ends the run


class ThreadPool(concurrent.futures.Executor):
    raises_errors = False  # for an engine that never reads its futures, whose errors would show only as a hang

    def __init__(self, max_workers: int | None = None, thread_name_prefix: str = "", **options: object) -> None:
        self._num_idle = self._max_workers = max_workers or 32
        self._jobs: deque[tuple[concurrent.futures.Future[Any], Callable[[], object]]] = deque()

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> concurrent.futures.Future[Any]:
        future = concurrent.futures.Future[Any]()
        self._jobs.append((future, lambda: work(*arguments, **keywords)))
        if self._num_idle:
            self._num_idle -= 1
            world.spawn(self._work)
        return future

    def _work(self) -> None:
        while self._jobs:
            future, work = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    result = work()
                except Exception as error:
                    if self.raises_errors:
                        raise
                    future.set_exception(error)
                else:
                    future.set_result(result)
        self._num_idle += 1


class Queue:
    """It has no bound, and what crosses it is not copied: torch's own queue shares a tensor's memory too."""

    __class_getitem__: Any = classmethod(types.GenericAlias)

    def __init__(self, maxsize: int = 0) -> None:
        self.queue: deque[Any] = deque()
        self.waiters: list[Task] = []
        self.unfinished_tasks, self._joiners = 0, list[Task]()

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        self.queue.append(item)
        self.unfinished_tasks += 1
        world.wake(self.waiters)

    put_nowait = put

    def task_done(self) -> None:
        self.unfinished_tasks -= 1
        world.wake(self._joiners)

    def join(self) -> None:
        world.wait(lambda: self.unfinished_tasks <= 0, self._joiners)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block:
            world.wait(self.qsize, self.waiters, timeout)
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


class Lock:
    """For code that waits while it holds one. A real lock would then stop the one real thread for good."""

    def __init__(self) -> None:
        self._is_held, self._waiters = False, list[Task]()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if blocking and self._is_held:
            world.wait(lambda: not self._is_held, self._waiters, None if timeout < 0 else timeout)
        was_held, self._is_held = self._is_held, True
        return not was_held

    def release(self, *error: object) -> None:
        self._is_held = False
        world.wake(self._waiters)

    def locked(self) -> bool:
        return self._is_held

    __enter__, __exit__ = acquire, release


class Condition:
    """Only one thread runs at a time, so it needs a lock only if it shares one."""

    def __init__(self, lock: object = None) -> None:
        self._event, self._lock = Event(), lock if isinstance(lock, Lock) else None

    def acquire(self, *options: object) -> bool:
        return not self._lock or self._lock.acquire()

    def release(self, *error: object) -> None:
        if self._lock:
            self._lock.release()

    __enter__, __exit__ = acquire, release

    def wait(self, timeout: float | None = None) -> bool:
        self.release()
        was_notified = self._event.wait(timeout)
        self.acquire()
        return was_notified

    def wait_for(self, predicate: Callable[[], Any], timeout: float | None = None) -> Any:
        while not predicate() and self.wait(timeout):
            pass
        return predicate()

    def notify_all(self, count: int = 1) -> None:
        self._event.set()
        self._event = Event()

    notify = notify_all


class _Finalizer:
    """It runs only if it is called."""

    atexit = False

    def __init__(
        self, owner: object, function: Callable[..., object], /, *arguments: object, **keywords: object
    ) -> None:
        self.alive, self._call = True, functools.partial(function, *arguments, **keywords)

    def __call__(self) -> object:
        return self._call() if self.detach() else None

    def detach(self) -> bool:
        was_alive, self.alive = self.alive, False
        return was_alive


class _Uuids:
    def __init__(self) -> None:
        self.numbers = itertools.count()


class _AllowedPorts(set[int]):
    pass


class _Pickled(list[object]):
    pass


def finish(coroutine: Coroutine[Any, Any, object]) -> None:
    """Runs one that is meant to end. The threads run whenever it sleeps."""
    for _ in coroutine.__await__():
        world.settle()


def simulate_locks(package: str) -> None:
    """Those that the package makes in the rest of the run. Other code's locks may be shared with real threads."""
    other = threading.Lock

    def make() -> object:
        is_its = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0] == package
        return Lock() if is_its else other()

    if not isinstance(other, types.FunctionType):  # or another node has done it
        world.at_end.enter_context(mock.patch.object(threading, "Lock", make))


def allow_port(port: int) -> None:
    """For the rest of the run, a socket may connect to it on this machine."""
    world.shared(_AllowedPorts).add(port)


@contextmanager
def swapped() -> Iterator[None]:
    """The real library for the simulated one, and inside another of these the other way round. For an HTTP server."""

    def swap() -> None:
        for (owner, name), other in _others.items():
            _others[owner, name] = getattr(owner, name)
            setattr(owner, name, other)

    swap()
    try:
        yield
    finally:
        swap()


def install_threads() -> None:
    """Must come before the engine is imported, and after its environment is set."""
    world.main.process.environ = dict(os.environ)
    _replace(threading, Thread=Thread, Event=Event, Condition=Condition)
    _replace(concurrent.futures, ThreadPoolExecutor=ThreadPool)
    _replace(queue, Queue=Queue, SimpleQueue=Queue)
    _replace(time, sleep=world.sleep, time=_now, monotonic=_now, perf_counter=_now)
    _replace(uuid, uuid4=_uuid)
    _replace(signal, signal=do_nothing)
    _replace(os, kill=_kill, killpg=_kill, sched_setaffinity=do_nothing)
    _replace(socket.socket, bind=_refuse, connect=_connect)
    # An engine's exit hooks would keep it alive, and its finalizers would shut down what the next one is using.
    patch(atexit, register=lambda function, *_, **__: function)
    patch(weakref, finalize=_Finalizer)
    logging.disable()


def install_processes(package: str) -> None:
    """For an engine, `package`, that starts processes of its own. Its asyncio is stepped by hand too."""
    for module in (multiprocessing, torch.multiprocessing):
        patch(module, Process=Subprocess, Queue=Queue, SimpleQueue=Queue, Event=Event)
    patch(reduction, ForkingPickler=_HandlePickler)
    _replace(
        asyncio, sleep=_sleep, create_task=lambda work, **_: work, gather=_gather, set_event_loop_policy=do_nothing
    )
    patch(functools, lru_cache=functools.partial(_lru_cache, functools.lru_cache, package))


def _replace(owner: object, **fakes: object) -> None:
    _others.update({(owner, name): getattr(owner, name) for name in fakes})
    patch(owner, **fakes)


class _HandlePickler(reduction.ForkingPickler):
    """What torch's handles do for an object sent to another process: it is a copy, with the same tensors."""

    @staticmethod
    def dumps(value: object, *arguments: object) -> memoryview:
        (pickled := world.shared(_Pickled)).append(copy(value))
        return memoryview((len(pickled) - 1).to_bytes(8))

    @staticmethod
    def loads(handle: bytes, *arguments: object) -> Any:  # type: ignore[override]
        return world.shared(_Pickled)[int.from_bytes(handle)]


def _now() -> float:
    return FIRST_SECOND + world.now_seconds


def restart_uuids(series: int) -> None:
    """From here on they do not depend on how many were made before. A process's first run makes more as it starts."""
    world.shared(_Uuids).numbers = itertools.count(series << 32)


def _uuid() -> uuid.UUID:
    number: int = next(world.shared(_Uuids).numbers)
    return uuid.UUID(bytes=md5(number.to_bytes(8)).digest(), version=4)


@types.coroutine
def _sleep(*arguments: object) -> Generator[None, None, None]:
    yield


async def _gather(*works: Awaitable[Any], **options: object) -> list[Any]:
    results = [await work for work in works]
    world.settle()
    return results


def _kill(*arguments: object) -> None:
    raise TargetFault("kills-itself", "it gave up, and would have killed one of its own processes")


def _connect(own: socket.socket, address: Any) -> None:
    is_local = isinstance(address, tuple) and address[0] in ("127.0.0.1", "::1", "localhost")
    if not (is_local and address[1] in world.shared(_AllowedPorts)):
        _refuse()
    socket.SocketType.connect(own, address)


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
