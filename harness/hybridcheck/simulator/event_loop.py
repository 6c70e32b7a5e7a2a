"""An asyncio event loop that runs only when it is told to, and ends with the run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from hybridcheck.simulator.patching import do_nothing
from hybridcheck.simulator.world import world


class SteppedLoop(asyncio.SelectorEventLoop):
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
