"""What a child process is asked beyond running its target: where to import from, what to trace, and what to plant."""

import ast
import linecache
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import Struct

from hybridcheck.changes.marks import Mark
from hybridcheck.changes.slips import Slip
from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.trace import Branches
from hybridcheck.targets.instrument import Marks

VARIABLE = "HYBRIDCHECK_CHILD_OPTIONS"
TRITON_INTERPRETER = "triton.runtime.interpreter"


class ChildOptions(Struct, frozen=True):
    folder: str | None = None  # to run in
    imports: tuple[str, ...] = ()  # go before all else on its path
    off_limits: frozenset[str] = frozenset()  # the other side's files, with which a tree would be compared with itself
    names: dict[str, str] = {}  # renames, beyond those of its own hybridcheck.yaml
    always_traces: bool = False  # every run, and its imports
    scope: tuple[str, ...] = ()  # patterns of the files to trace, beyond the target's own
    driver: str | None = None  # the folder of one to use in place of its own
    slip: Slip | None = None
    root: str | None = None  # of a side of a change. Each run then says which of its files and marks it reached
    marks: tuple[Mark, ...] = ()


@cache
def given() -> ChildOptions:
    path = os.environ.get(VARIABLE)
    return msgspec.json.decode(Path(path).read_bytes(), type=ChildOptions) if path else ChildOptions()


class Loader:
    """Takes part in each import of a source file. What it plants is never written anywhere."""

    def __init__(self, options: ChildOptions, make_set: Callable[[], set[Any]] = set) -> None:
        self._options, self._get_code = options, SourceFileLoader.get_code
        self._marks, self._files = Marks(options.marks, make_set()), make_set()
        if options.slip or options.root:
            SourceFileLoader.get_code = lambda loader, name: self._code(loader, name)  # type: ignore[method-assign,assignment]
        if options.root:
            sys.addaudithook(self._on_event)
        if options.marks and TRITON_INTERPRETER in sys.modules:
            vars(sys.modules[TRITON_INTERPRETER])["compile"] = self._compile_kernel

    def take(self) -> tuple[frozenset[int], frozenset[str]]:
        """The marks and the files that have been reached since the last call."""
        taken = frozenset(self._marks.reached), frozenset(self._files)
        self._marks.reached.clear()
        self._files.clear()
        return taken

    def _code(self, loader: Any, name: str) -> Any:
        path, slip = os.path.realpath(loader.path), self._options.slip
        if path in self._options.off_limits:
            raise UsageError(f"the base imports {path} from the working tree; put its package's folder on PYTHONPATH")
        own = self._inside(path)
        if not own and not (slip and path == slip.path):
            if name == TRITON_INTERPRETER and self._options.marks and name in sys.modules:
                vars(sys.modules[name])["compile"] = self._compile_kernel
            return self._get_code(loader, name)
        if own:
            self._files.add(own)
        return self.compile_own(loader, path, own)

    def compile_own(self, loader: Any, path: str, own: str | None) -> Any:
        source, slip = decode_source(loader.get_data(loader.path)), self._options.slip
        if slip and path == slip.path:
            lines = source.splitlines(keepends=True)
            lines[slip.line - 1] = f"{slip.after}\n"
            source = "".join(lines)
            linecache.cache[loader.path] = (0, None, lines, loader.path)  # where Triton and the twins read a kernel
        try:
            if own and self._marks.concern(own, source):
                with suppress(RecursionError):
                    return loader.source_to_code(self._marks.plant(own, ast.parse(source, path)), loader.path)
            return loader.source_to_code(source, loader.path)
        except SyntaxError as error:  # which is raised from that file, so that it is not taken for ours
            raising = "\n" * ((error.lineno or 1) - 1) + f"raise SyntaxError({error.msg!r}, {error.args[1]!r})"
            return loader.source_to_code(raising, loader.path)

    def _compile_kernel(self, tree: Any, filename: str, *arguments: Any, **keywords: Any) -> Any:
        """Triton's interpreter parses a kernel's source again, and gives the tree to `compile`."""
        if isinstance(tree, ast.Module) and (own := self._inside(os.path.realpath(filename))):
            tree = self._marks.plant(own, tree)
        return compile(tree, filename, *arguments, **keywords)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (pathlib is slow for every open)
            if not path.endswith((".py", ".pyc")) and (own := self._inside(path)):
                self._files.add(own)

    def _inside(self, path: str) -> str | None:
        """Its path from the root, unless it is in an environment that only lies there."""
        prefix = f"{self._options.root}/"
        own = path.removeprefix(prefix)
        return own if path.startswith(prefix) and "/site-packages/" not in own else None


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

    def take(self) -> Branches:
        if not self._coverage:
            return Branches()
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
