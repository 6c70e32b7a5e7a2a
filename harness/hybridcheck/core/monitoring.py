"""Lines and branches through `sys.monitoring`, of Python 3.12 and later. Each costs a call only until it is seen."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

MONITORING: Any = getattr(sys, "monitoring", None)
TOOL = 3  # the first that is not set aside for debuggers, coverage.py and profilers


class Monitor:
    """`steps` has, by file, each line that ran as a step to itself, and each branch as one to minus its end."""

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self.steps: dict[str, set[tuple[int, int]]] = defaultdict(set)
        self._is_wanted, self._is_on = is_wanted, False
        self._paths: dict[str, str | None] = {}
        self._first_ways: dict[tuple[int, int], int] = {}  # by the code's id and a branch's offset
        events = MONITORING.events
        MONITORING.use_tool_id(TOOL, "hybridcheck")
        MONITORING.register_callback(TOOL, events.PY_START, self._on_start)
        MONITORING.register_callback(TOOL, events.LINE, self._on_line)
        MONITORING.register_callback(TOOL, events.BRANCH, self._on_branch)

    @contextmanager
    def collect(self) -> Iterator[None]:
        self._is_on, self._first_ways = True, {}
        MONITORING.set_events(TOOL, MONITORING.events.PY_START)
        MONITORING.restart_events()
        try:
            yield
        finally:
            self._is_on = False
            MONITORING.set_events(TOOL, 0)

    def _path_of(self, code: CodeType) -> str | None:
        if (name := code.co_filename) not in self._paths:
            path = os.path.realpath(name)
            self._paths[name] = path if not name.startswith("<") and self._is_wanted(path) else None
        return self._paths[name]

    def _on_start(self, code: CodeType, offset: int) -> object:
        if self._path_of(code):
            MONITORING.set_local_events(TOOL, code, MONITORING.events.LINE | MONITORING.events.BRANCH)
        return MONITORING.DISABLE

    def _on_line(self, code: CodeType, line: int) -> object:
        self._note(code, line, line)
        return MONITORING.DISABLE

    def _on_branch(self, code: CodeType, source: int, destination: int) -> object:
        """Both ways are disabled together, so that waits until both have been taken."""
        first_way = self._first_ways.get(key := (id(code), source))
        if self._is_on and first_way == destination:
            return None
        self._first_ways[key] = destination
        # The way's end is negative, since a jump may land on a line's clean-up without that line running.
        self._note(code, _line_at(code, source), -_line_at(code, destination))
        return None if self._is_on and first_way is None else MONITORING.DISABLE

    def _note(self, code: CodeType, start: int, end: int) -> None:
        if self._is_on and (path := self._path_of(code)):
            self.steps[path].add((start, end))


def _line_at(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)
