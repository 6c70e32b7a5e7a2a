"""An engine's threads and processes, run one at a time inside ours, so that a schedule replays exactly.

A thread runs until it waits. Time is a counter, and one that sleeps is woken when its process is next stirred.
"""

import logging
import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from greenlet import GreenletExit, getcurrent, greenlet

from hybridcheck.core.errors import TargetFault

MAX_ROUNDS = 10_000
JOIN_ROUNDS = 100
LONG_SLEEP_SECONDS = 5  # only health checks sleep this long, and they are never woken


class Process:
    """What one process has to itself. `with process:` lends it to the running thread."""

    singletons: Sequence[object] = ()  # the engine's module-level objects, whose classes take no arguments

    def __init__(self, environ: dict[str, str], parent: "Process | None" = None, has_singletons: bool = False) -> None:
        """Relatives have the same shared memory. Those with no singletons of their own also memoize together."""
        self.environ = environ
        self.segments: dict[str, mmap.mmap | bytearray] = parent.segments if parent else {}
        self.memo: dict[object, Any] = parent.memo if parent and not has_singletons else {}
        self.callbacks: dict[str, Any] = dict(parent.callbacks) if parent else {}  # for the stand-ins to call
        self.sleepers: list[Task] = []
        self.can_sleep = True
        self._fields = [(each, vars(type(each)())) for each in self.singletons] if has_singletons else []
        self._lenders: list[Process] = []

    def stir(self) -> None:
        """Something that its sleeping threads may be polling for has changed."""
        world.stirred[self] = None

    def __enter__(self) -> None:
        self._lenders.append(world.task.process)
        world.task.process = self
        self.take_over()

    def __exit__(self, *error: object) -> None:
        world.task.process = self._lenders.pop()
        world.task.process.take_over()

    def take_over(self) -> None:
        os.environ = self.environ  # type: ignore[assignment]  # noqa: B003 (nothing is started from here)
        for singleton, fields in self._fields:
            singleton.__dict__ = fields


class Task(greenlet):
    process: Process
    time_out: Callable[[], None] | None = None  # ends its present wait, if that has a timeout


class World:
    def __init__(self) -> None:
        self.task = self.main = Task()  # which stands for the caller, and is never started
        self.main.process = Process(dict(os.environ))
        self.now_seconds = 0.0
        self.stirred: dict[Process, None] = {}
        self._caller, self._is_ending = getcurrent(), False
        self._started: list[Task] = []
        self._ready: deque[Task] = deque()

    def spawn(self, work: Callable[[], object], process: Process | None = None) -> Task:
        task = Task(work, self._caller)
        task.process = process or self.task.process
        self._started.append(task)
        self._ready.append(task)
        return task

    def settle(self) -> None:
        """Runs the threads until all of them wait. An exception in one is raised here."""
        for _ in range(MAX_ROUNDS):
            if not self._ready:
                for process in self.stirred:
                    self.wake(process.sleepers)
                self.stirred.clear()
                if not self._ready:
                    return
            for _ in range(len(self._ready)):
                self._turn(task := self._ready.popleft(), task.switch)
        raise TargetFault("busy-loop", "its threads keep each other busy, and never come to rest")

    def wait(self, is_due: Callable[[], object], waiters: list[Task], timeout: float | None = None) -> None:
        """Whoever makes it due must `wake` the waiters. A timeout passes only when somebody joins the thread."""
        if self.task is self.main and not is_due():
            self.settle()
            if not is_due():
                raise TargetFault("deadlock", "it waits for something that none of its threads will do")
        task, is_late = self.task, False

        def time_out() -> None:
            nonlocal is_late
            is_late = True
            self.wake(waiters)

        while not (is_due() or is_late):
            waiters.append(task)
            task.time_out = None if timeout is None else time_out
            self._pause()
            task.time_out = None
            task.process.stir()

    def give_way(self) -> None:
        """Lets each thread that is ready have a turn."""
        if self.task is self.main:
            self.settle()
        else:
            self._ready.append(self.task)
            self._pause()

    def join(self, task: Task) -> None:
        for _ in range(JOIN_ROUNDS):
            if task.dead:
                return
            if task.time_out:
                task.time_out()
            self.give_way()

    def wake(self, waiters: list[Task]) -> None:
        self._ready += waiters
        waiters.clear()

    def sleep(self, seconds: float) -> None:
        if self.task is not self.main and self.task.process.can_sleep:
            if seconds < LONG_SLEEP_SECONDS:
                self.task.process.sleepers.append(self.task)
            self._pause()

    def end(self) -> None:
        """Unwinds every thread, and leaves all ready for another run."""
        self._is_ending = True
        # A loop that logs whatever it catches, and goes on, would otherwise never end.
        with mock.patch.multiple(logging.Logger, exception=_exit_thread, error=_exit_thread):
            for task in filter(None, self._started):
                with suppress(Exception):
                    self._turn(task, task.throw)
        for each in (self._started, self._ready, self.stirred):
            each.clear()
        self._is_ending, self.now_seconds = False, 0.0

    def _turn(self, task: Task, resume: Callable[[], object]) -> None:
        self.task = task
        task.process.take_over()
        try:
            resume()
        finally:
            self.task = self.main
            self.main.process.take_over()

    def _pause(self) -> None:
        if self._is_ending:
            raise GreenletExit
        self._caller.switch()


def _exit_thread(*arguments: object, **keywords: object) -> None:
    raise GreenletExit


world = World()
