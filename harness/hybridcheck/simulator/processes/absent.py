"""Placeholders for the packages that a checkout imports for other models or other hardware, and that are not here."""

import ast
import sys
from collections.abc import Sequence
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType

from hybridcheck.simulator.placeholders import unmodelled


class _LastResort(MetaPathFinder, Loader):
    """One that the checkout can do without stays absent, so that it takes its own way round."""

    def __init__(self, package: Path) -> None:
        self._package = package

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = sys.modules.get(name.partition(".")[0])
        is_wanted = top.__loader__ is self if top else self._is_required()
        return ModuleSpec(name, self, is_package=True) if is_wanted else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _member

    def _is_required(self) -> bool:
        """Whether the checkout imports it at the top of a module, and none of its modules on the way has a `try`."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if not (frame and self._is_at_top(frame)):
            return False
        while frame:
            if self._is_at_top(frame) and frame.f_lineno in _guarded_lines(frame.f_code.co_filename):
                return False
            frame = frame.f_back
        return True

    def _is_at_top(self, frame: FrameType) -> bool:
        return frame.f_code.co_name == "<module>" and Path(frame.f_code.co_filename).is_relative_to(self._package)


def install(package: Path) -> None:
    """Using one raises, so it is never taken for the real thing."""
    sys.meta_path.append(_LastResort(package))


def _member(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return unmodelled()


@cache
def _guarded_lines(path: str) -> set[int]:
    bodies = (node.body for node in ast.walk(ast.parse(Path(path).read_bytes())) if isinstance(node, ast.Try))
    return {line for body in bodies for line in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)}
