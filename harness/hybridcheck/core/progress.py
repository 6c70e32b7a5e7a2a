"""How far a command has got. Made before `in_processes`, it counts for all jobs."""

import mmap
from collections.abc import Callable

from hybridcheck.core.jobs import Flag

PLANNED, DONE = 0, 1


class Progress:
    """In cases and schedules. It is only for display, so two jobs that count at once may lose a count."""

    def __init__(self, on_first_failure: Callable[[str], None] = lambda message: None) -> None:
        self._counts = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._on_first_failure, self._has_failed = on_first_failure, Flag()

    @property
    def done(self) -> int:
        return self._counts[DONE]

    @property
    def total(self) -> int | None:
        """None if there is no plan, or if the work has gone beyond it."""
        return self._counts[PLANNED] if self._counts[PLANNED] >= max(1, self.done) else None

    def plan(self, count: int) -> None:
        self._counts[PLANNED] += count

    def advance(self) -> None:
        self._counts[DONE] += 1

    def fail(self, message: str) -> None:
        """Called at once, since the other cases and the shrinking may take minutes."""
        if not self._has_failed.update(False):
            self._has_failed.update(True)
            self._on_first_failure(message)
