"""asyncio's event loops in the simulated world. They end with the run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.stdlib import Event
from hybridcheck.simulator.world import world

MAX_CANCELLATIONS = 10


class SteppedLoop(asyncio.SelectorEventLoop):
    """It runs only when it is told to."""

    add_signal_handler = do_nothing
    _ready: list[object]  # asyncio's own: the callbacks that are due

    def __init__(self) -> None:
        """Its tasks run in the process that makes it."""
        super().__init__()
        self._process = world.process
        self._tasks: list[asyncio.Task[Any]] = []
        asyncio.set_event_loop(self)
        world.at_end.callback(self._end)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        self._tasks.append(task := super().create_task(coro, **options))
        return task

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        self.create_task(work)
        self.settle()

    def settle(self) -> None:
        """Runs the tasks until all of them wait. An exception in one is raised here."""
        while self._ready:
            self.stop()
            with self._process:
                self.run_forever()
        ended = [task for task in self._tasks if task.done()]
        self._tasks = [task for task in self._tasks if not task.done()]
        for task in ended:
            if not task.cancelled():
                task.result()

    def _end(self) -> None:
        self.set_exception_handler(do_nothing)
        for task in self._tasks:
            task.cancel()
        self._tasks.clear()
        self.settle()
        self.close()


class ThreadLoop(asyncio.BaseEventLoop):
    """For a thread of the engine's that runs one for good. It has no sockets, so it waits for a call or a timer."""

    _process_events = _write_to_self = do_nothing
    _ready: list[object]

    def __init__(self) -> None:
        super().__init__()
        self._selector, self._has_work = self, Event()
        world.at_end.callback(self._end)

    def call_soon(self, *arguments: Any, **keywords: Any) -> asyncio.Handle:  # type: ignore[override]
        self._has_work.set()
        return super().call_soon(*arguments, **keywords)

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def select(self, timeout: float | None) -> list[object]:
        """All simulated threads are one real thread, which asyncio allows only one running loop."""
        if timeout != 0:
            self._has_work.clear()
            asyncio._set_running_loop(None)
            self._has_work.wait(timeout)
            asyncio._set_running_loop(self)
        return []

    def _end(self) -> None:
        """A task that the garbage collector closes in a later run may catch the error and go on for ever."""
        if self.is_closed():
            return
        self.set_exception_handler(do_nothing)
        # A call that was still queued starts its task only now, so one round of cancelling is not enough.
        for _ in range(MAX_CANCELLATIONS):
            for task in asyncio.all_tasks(self):
                task.cancel()
            while self._ready:
                self.stop()
                self.run_forever()
        self.close()


def install() -> None:
    patch(asyncio, new_event_loop=ThreadLoop)
