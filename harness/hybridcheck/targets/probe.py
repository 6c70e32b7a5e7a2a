"""What a child process is asked beyond running its target: where to import from, what to trace, and a slip to plant."""

import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import Struct

from hybridcheck.changes.slips import Slip
from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.trace import Branches

VARIABLE = "HYBRIDCHECK_PROBE"


class Probe(Struct, frozen=True):
    folder: str | None = None  # to run in
    imports: tuple[str, ...] = ()  # go before all else on its path
    off_limits: tuple[str, ...] = ()  # the other side's files. With one of them, a tree would be compared with itself
    names: dict[str, str] = {}  # renames, beyond those of its own hybridcheck.yaml
    always_traces: bool = False  # every run, and its imports
    scope: tuple[str, ...] = ()  # patterns of the files to trace, beyond the target's own
    kernels: tuple[str, ...] = ()  # the files whose Triton kernels are traced too, which is slow
    slip: Slip | None = None


@cache
def given() -> Probe:
    path = os.environ.get(VARIABLE)
    return msgspec.json.decode(Path(path).read_bytes(), type=Probe) if path else Probe()


def watch_imports(probe: Probe) -> None:
    """The slip is never written anywhere. Triton and the twins read a kernel's source through `linecache`."""
    get_code, slip = SourceFileLoader.get_code, probe.slip

    def watched(loader: Any, name: str) -> Any:
        if (path := os.path.realpath(loader.path)) in probe.off_limits:
            raise UsageError(f"the base imports {path} from the working tree; put its package's folder on PYTHONPATH")
        if not slip or path != slip.path:
            return get_code(loader, name)
        lines = decode_source(loader.get_data(loader.path)).splitlines(keepends=True)
        lines[slip.line - 1] = f"{slip.after}\n"
        linecache.cache[loader.path] = (0, None, lines, loader.path)
        return loader.source_to_code("".join(lines), loader.path)

    if slip or probe.off_limits:
        SourceFileLoader.get_code = watched  # type: ignore[method-assign,assignment]


class Tracer:
    """With no patterns, it follows all that is neither ours nor an installed library's.

    Without coverage.py it follows nothing, which only leaves a search unguided.
    """

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._patterns, self._coverage = patterns, cast(Any, None)
        if given().always_traces and not find_spec("coverage"):
            raise UsageError(f"knowing which lines ran needs the package `coverage`; install it for {sys.executable}")

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._coverage = self._coverage or self._make()
        with self._coverage.collect() if self._coverage else nullcontext():
            yield

    def take(self) -> Branches | None:
        if not self._coverage:
            return None
        data = self._coverage.get_data()
        branches = Branches({path: arcs for path in data.measured_files() if (arcs := data.arcs(path))})
        data.erase()
        return branches

    def _make(self) -> Any:
        if not find_spec("coverage"):
            return None
        from coverage import Coverage

        warnings.filterwarnings("ignore", module="coverage")
        concurrency = ["thread", *["greenlet"] * bool(find_spec("greenlet"))]
        omit = [*(f"{folder_of(package)}/*" for package in PACKAGES), *["*/site-packages/*"] * (not self._patterns)]
        return Coverage(
            None, config_file=False, branch=True, concurrency=concurrency, include=self._patterns, omit=omit
        )
