"""In a child process: which lines and branches of the target's code a run takes."""

import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.errors import UsageError
from hybridcheck.core.monitoring import MONITORING, Monitor
from hybridcheck.execution.trace import Branches


class Tracer:
    """With no patterns, it follows all that is neither ours nor an installed library's.

    Before Python 3.12 it needs coverage.py. Without that it follows nothing, which only leaves a search unguided.
    """

    def __init__(self, patterns: tuple[str, ...], is_required: bool) -> None:
        self._patterns, self._omitted = patterns, [f"{folder_of(package)}/*" for package in PACKAGES]
        if not patterns:
            self._omitted += ["*/site-packages/*", f"{Path(sysconfig.get_path('stdlib')).resolve()}/*"]
        if is_required and not (MONITORING or find_spec("coverage")):
            raise UsageError(f"knowing which lines ran needs the package `coverage`; install it for {sys.executable}")

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._collector.collect() if self._collector else nullcontext():
            yield

    def take(self) -> Branches:
        """What has run since the last call."""
        if not self._collector:
            return Branches()
        if isinstance(self._collector, Monitor):
            branches = Branches({path: sorted(steps) for path, steps in self._collector.steps.items()})
            self._collector.steps.clear()
            return branches
        data = self._collector.get_data()
        branches = Branches({path: arcs for path in data.measured_files() if (arcs := data.arcs(path))})
        data.erase()
        return branches

    @cached_property
    def _collector(self) -> Any:
        if MONITORING:
            return Monitor(self._is_wanted)
        if not find_spec("coverage"):
            return None
        from coverage import Coverage

        warnings.filterwarnings("ignore", module="coverage")
        concurrency = ["thread", "greenlet"] if find_spec("greenlet") else ["thread"]
        return Coverage(
            None, config_file=False, branch=True, concurrency=concurrency, include=self._patterns, omit=self._omitted
        )

    def _is_wanted(self, path: str) -> bool:
        is_included = not self._patterns or any(fnmatch(path, pattern) for pattern in self._patterns)
        return is_included and not any(fnmatch(path, pattern) for pattern in self._omitted)
