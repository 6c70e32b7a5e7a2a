"""In a child process: takes part in each import of a source file, to plant marks and mutants in it."""

import ast
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from typing import Any

from hybridcheck.changes.mutations import Mutation
from hybridcheck.core.errors import UsageError
from hybridcheck.targets import bytecode
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.instrument import Marks

TRITON_INTERPRETER = "triton.runtime.interpreter"


class Loader:
    """What it plants is never written in the checkout."""

    def __init__(self, options: ChildOptions, make_set: Callable[[], set[Any]] = set) -> None:
        self.mutation: Mutation | None = options.mutation
        self.loaded: dict[str, Any] = {}  # each file's own loader, by its real path
        self._options, self._get_code = options, SourceFileLoader.get_code
        self._marks, self._files = Marks(options.marks, make_set()), make_set()
        bytecode.install()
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

    def uncalled_functions(self) -> set[tuple[str, int]]:
        """The real path and the line of each that has a mark, and has not been called since the last `take`."""
        unreached = (mark for index, mark in enumerate(self._options.marks) if index not in self._marks.reached)
        calls = (mark for mark in unreached if mark.kind == "call")
        return {(os.path.realpath(f"{self._options.root}/{mark.path}"), mark.position[0]) for mark in calls}

    def _code(self, loader: Any, name: str) -> Any:
        path, mutation = os.path.realpath(loader.path), self.mutation
        self.loaded[path] = loader
        if path in self._options.off_limits:
            raise UsageError(f"the base imports {path} from the working tree; put its package's folder on PYTHONPATH")
        own = self._inside(path)
        if not own and not (mutation and path == mutation.path):
            if name == TRITON_INTERPRETER and self._options.marks and name in sys.modules:
                vars(sys.modules[name])["compile"] = self._compile_kernel
            return self._get_code(loader, name)
        if own:
            self._files.add(own)
        return self.compile(loader)

    def compile(self, loader: Any) -> Any:
        """From its source, whatever .pyc it has."""
        own = self._inside(path := os.path.realpath(loader.path))
        source, mutation = decode_source(loader.get_data(loader.path)), self.mutation
        if mutation and path == mutation.path:
            lines = source.splitlines(keepends=True)
            lines[mutation.line - 1] = f"{mutation.after}\n"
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
