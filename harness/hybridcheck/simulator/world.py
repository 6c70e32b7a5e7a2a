"""An engine's threads and processes, run one at a time inside ours, and the time in which they live.

A thread runs until it waits. Steps and seconds pass only when the session says so, so a schedule replays exactly.
"""

import logging
import mmap
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any
from unittest import mock

from greenlet import GreenletExit, getcurrent, greenlet

from hybridcheck.core.errors import TargetFault

MAX_ROUNDS = 10_000
JOIN_ROUNDS = 100
POLLS_PER_STEP = 200  # of an event loop that sleeps while no copy is under way
LONG_SLEEP_SECONDS = 1  # a thread that sleeps for less is polling for something

_first_globals: dict[ModuleType, dict[str, Any]] = {}
_globals_in_place: dict[ModuleType, dict[str, Any]] = {}


class Process:
    """What one process has to itself. `with process:` lends it to the running thread."""

    def __init__(self, environ: dict[str, str], parent: "Process | None" = None) -> None:
        self.environ = environ
        self.owner: Any = parent.owner if parent else None  # the session's node, which is told of each transfer
        self.segments: dict[str, mmap.mmap | bytearray] = parent.segments if parent else {}
        self.memo: dict[object, Any] = parent.memo if parent else {}
        self.member: Any = parent.member if parent else None  # its rank, for `collectives`
        self.children: list[Process] = parent.children if parent else []  # those that the engine has started
        self.pollers: list[Task] = []
        self.can_sleep = True
        self._singletons: list[tuple[object, dict[str, Any]]] = []
        self._globals: dict[ModuleType, dict[str, Any]] = {}
        self._lenders: list[Process] = []

    def own_singleton(self, singleton: object) -> None:
        """Gives it fresh fields for a module-level object, whose class must take no arguments."""
        self._singletons.append((singleton, vars(type(singleton)())))

    def own_globals(self, module: ModuleType) -> None:
        """Gives it a copy of a module's variables, as they were before any process had one."""
        self._globals[module] = dict(_first_globals.setdefault(module, dict(vars(module))))

    def wake_pollers(self) -> None:
        """Something has changed that its sleeping threads may be polling for."""
        world.polled[self] = None

    def __enter__(self) -> None:
        self._lenders.append(world.task.process)
        world.task.process = self
        self.take_over()

    def __exit__(self, *error: object) -> None:
        world.task.process = self._lenders.pop()
        world.task.process.take_over()

    def take_over(self) -> None:
        os.environ = self.environ  # type: ignore[assignment]  # noqa: B003 (nothing is started from here)
        for singleton, fields in self._singletons:
            singleton.__dict__ = fields
        for module, own in self._globals.items():
            if (other := _globals_in_place.setdefault(module, {})) is not own:
                other.update(vars(module))
                vars(module).update(own)
                _globals_in_place[module] = own


class Task(greenlet):
    process: Process
    starter: "Task | None" = None
    is_event_loop = False  # which the session lets through one iteration in each step
    deadline: float | None = None  # of its present wait
    has_timed_out = False
    num_polls = 0
    waiters: "list[Task]"  # the list that it is in


class World:
    def __init__(self) -> None:
        self.task = self.main = Task()  # which stands for the caller, and is never started
        self.main.process, self.main.is_event_loop = Process(dict(os.environ)), True
        self.step, self.now_seconds = 0, 0.0
        self._num_idle_sleeps = 0  # of the caller, in this step
        self.polled: dict[Process, None] = {}
        self.at_end = ExitStack()
        self._caller, self._is_ending = getcurrent(), False
        self._started: list[Task] = []
        self._ready: deque[Task] = deque()
        self._until_next_step: list[Task] = []
        self._timed: dict[Task, None] = {}
        self._due: list[tuple[int, Callable[[], object]]] = []
        self._shared: dict[type, Any] = {}

    @property
    def process(self) -> Process:
        return self.task.process

    @property
    def is_busy(self) -> bool:
        """Whether anything is due at a later step."""
        return bool(self._due)

    def shared(self, kind: Callable[[], Any]) -> Any:
        """The run's one object of that class, such as its network."""
        assert isinstance(kind, type)
        if kind not in self._shared:
            self._shared[kind] = kind()
        return self._shared[kind]

    def spawn(self, work: Callable[[], object], process: Process | None = None) -> Task:
        task = Task(work, self._caller)
        task.process, task.starter = process or self.task.process, self.task
        self._started.append(task)
        self._ready.append(task)
        return task

    def later(self, num_steps: int, action: Callable[[], object]) -> None:
        """With 0, it happens as the next step begins. With -1, it still does in a `tick` that is under way."""
        self._due.append((self.step + 1 + num_steps, action))

    def tick(self, seconds: float = 0.0) -> None:
        """Begins the next step."""
        self.step += 1
        self.now_seconds += seconds
        self._num_idle_sleeps = 0
        if self.task is self.main:
            self.wake(self._until_next_step)
        for task in [each for each in self._timed if each.deadline is not None and each.deadline <= self.now_seconds]:
            self._time_out(task)
        self.give_way()
        while due := next((each for each in self._due if each[0] <= self.step), None):
            self._due.remove(due)
            due[1]()
            if self._ready or self.polled:
                self.give_way()

    def settle(self) -> None:
        """Runs the threads until all of them wait. An exception in one is raised here."""
        for _ in range(MAX_ROUNDS):
            if not self._ready:
                for process in self.polled:
                    self.wake(process.pollers)
                self.polled.clear()
                if not self._ready:
                    return
            for _ in range(len(self._ready)):
                self._turn(task := self._ready.popleft(), task.switch)
        raise TargetFault("busy-loop", "its threads keep each other busy, and never come to rest")

    def wait(self, is_due: Callable[[], object], waiters: list[Task], timeout: float | None = None) -> None:
        """Whoever makes it due must `wake` the waiters."""
        if (task := self.task) is self.main:
            self._wait_here(is_due, timeout)
            return
        deadline = None if timeout is None else self.now_seconds + timeout
        while not is_due():
            has_timed_out = self._pause_in(waiters, deadline)
            task.process.wake_pollers()
            if has_timed_out:
                return

    def give_way(self) -> None:
        """Lets each thread that is ready have a turn."""
        if self.task is self.main:
            self.settle()
        else:
            self._ready.append(self.task)
            self._pause()

    def join(self, task: Task) -> None:
        """Steps pass meanwhile, and so does that thread's own timeout."""
        for _ in range(JOIN_ROUNDS):
            if task.dead:
                return
            if task in self._timed:
                self._time_out(task)
            elif self.is_busy and not self._ready:
                self.tick()
            self.give_way()

    def wake(self, waiters: list[Task]) -> None:
        for task in waiters:
            self._timed.pop(task, None)
        self._ready += waiters
        waiters.clear()

    def sleep(self, seconds: float) -> None:
        task = self.task
        if not task.process.can_sleep:
            return
        if not task.is_event_loop:
            is_long = seconds >= LONG_SLEEP_SECONDS
            self._pause_in([] if is_long else task.process.pollers, self.now_seconds + seconds if is_long else None)
        elif task.num_polls >= POLLS_PER_STEP:  # it may be waiting for another node, whose turn this gives
            task.num_polls = 0
            self._pause_in(self._until_next_step, None)
        elif task is not self.main or self.is_busy:
            task.num_polls += not self.is_busy
            self.wake(task.process.pollers)
            if seconds:  # it may be waiting for a copy
                self.tick(seconds)
            else:
                self.give_way()
        else:  # the session's steps move the clock, but none comes while this code polls until a deadline
            self._num_idle_sleeps += 1
            if self._num_idle_sleeps > POLLS_PER_STEP:
                self.wake(task.process.pollers)
                self.tick(seconds)

    def sleep_for_steps(self, num_steps: int) -> None:
        """For a call that blocks until its transfer has ended."""
        if num_steps:
            due, waiters = self.step + num_steps, list[Task]()
            self.later(num_steps - 1, lambda: self.wake(waiters))
            self.wait(lambda: self.step >= due, waiters)

    def end(self) -> None:
        """Unwinds every thread, and leaves all ready for another run."""
        self._is_ending = True
        # A loop that logs whatever it catches, and goes on, would otherwise never end.
        with mock.patch.multiple(logging.Logger, exception=_exit_thread, error=_exit_thread):
            for task in filter(None, self._started):
                with suppress(Exception):
                    self._turn(task, task.throw)
        self.at_end.close()
        for task in self._started:  # greenlet can keep one that has ended, and with it a whole engine
            vars(task).clear()
        for each in (
            self._started,
            self._ready,
            self._timed,
            self._until_next_step,
            self._due,
            self._shared,
            self.polled,
        ):
            each.clear()
        self._is_ending, self.step, self.now_seconds, self._num_idle_sleeps = False, 0, 0.0, 0

    def _wait_here(self, is_due: Callable[[], object], timeout: float | None) -> None:
        if not is_due():
            self.settle()
        while not is_due() and self.is_busy and timeout is None:
            self.tick()
        if not is_due() and timeout is None:
            raise TargetFault("deadlock", "it waits for something that none of its threads will do")

    def _pause_in(self, waiters: list[Task], deadline: float | None) -> bool:
        """Returns whether the deadline passed."""
        task = self.task
        task.waiters, task.deadline, task.has_timed_out = waiters, deadline, False
        waiters.append(task)
        if deadline is not None:
            self._timed[task] = None
        self._pause()
        return task.has_timed_out

    def _time_out(self, task: Task) -> None:
        task.waiters.remove(task)
        task.has_timed_out = True
        self.wake([task])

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
