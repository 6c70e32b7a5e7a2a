"""Threads that wait for file descriptors. The descriptors are real, and only the waiting is simulated."""

import os
import select
from collections.abc import Callable
from typing import Any, TypeVar

from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.world import Task, world

T = TypeVar("T")
_real_poll, _real_write = select.poll, os.eventfd_write


class _Waiters(list[Task]):
    pass


class Poll:
    def __init__(self) -> None:
        self._real = _real_poll()
        self.register, self.modify, self.unregister = self._real.register, self._real.modify, self._real.unregister

    def poll(self, timeout: float | None = None) -> list[tuple[int, int]]:
        return wait_for(lambda: self._real.poll(0), timeout)


def is_readable(descriptor: int) -> bool:
    (real := _real_poll()).register(descriptor, select.POLLIN)
    return bool(real.poll(0))


def wait_for(ready: Callable[[], list[T]], milliseconds: float | None) -> list[T]:
    if milliseconds != 0:
        seconds = None if milliseconds is None or milliseconds < 0 else milliseconds / 1000
        world.wait(ready, world.shared(_Waiters), seconds)
    return ready()


def wake() -> None:
    """Something may have become ready."""
    world.wake(world.shared(_Waiters))


def install() -> None:
    patch(select, poll=Poll)
    patch(os, eventfd_write=_write)


def _write(descriptor: Any, value: int) -> None:
    _real_write(descriptor, value)
    wake()
