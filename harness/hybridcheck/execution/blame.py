"""Whose fault an exception is. The target's is a finding, and one of ours never is."""

import contextlib
import sys
import traceback
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.errors import AdapterFault, TargetFault, UsageError, clip
from hybridcheck.core.findings import Finding

# Both sides call these, so an error in one belongs to its caller.
LIBRARIES = {"msgspec", "numpy", "torch", "triton", "xxhash", *sys.stdlib_module_names}


class Stopped(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Blame:
    """Wraps a call into a target. An exception leaves it as Stopped if it is the target's, and else as AdapterFault."""

    def __init__(self, step: int, sources: Sequence[Path]) -> None:
        self._step, self._sources = step, sources

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, TargetFault):
            raise Stopped(Finding("crash", f"crash.{error.name}", clip(str(error)), self._step)) from error
        if not isinstance(error, Exception) or isinstance(error, UsageError | AdapterFault | Stopped):
            return
        if self._is_theirs(error):
            raise Stopped(_crash(error, self._step)) from error
        raise AdapterFault(f"{type(error).__name__} on hybridcheck's side of the target") from error

    def _is_theirs(self, error: Exception) -> bool:
        """The innermost frame that is ours or theirs decides."""
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            path, module = Path(frame.f_code.co_filename).resolve(), str(frame.f_globals.get("__name__"))
            if any(path.is_relative_to(source.resolve()) for source in self._sources):
                return True
            if any(path.is_relative_to(folder_of(package)) for package in PACKAGES):
                return path.parent == Path(__file__).resolve().parent  # this folder only passes calls on
            if not self._sources and module.partition(".")[0] not in LIBRARIES:
                return True
        return True


class PassedOn:
    """An object whose methods are called from this folder, so that a native one's error is the target's too."""

    def __init__(self, theirs: object) -> None:
        self._theirs = theirs

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._theirs, name)
        return (lambda *arguments: value(*arguments)) if callable(value) else value


def _crash(error: Exception, step: int) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    place = f"{Path(frames[-1].filename).name}:{frames[-1].name}"
    name = type(error).__name__
    plumbing = (Path(__file__).parents[1], Path(contextlib.__file__))
    theirs = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, plumbing))]
    details = tuple(f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in theirs[-3:])
    # The line's text tells two assertions in one function apart, and outlives edits that its number would not.
    signature = f"crash.{name}.{place}.{zlib.crc32(str(frames[-1].line).encode()) % 0x10000:04x}"
    return Finding("crash", signature, f"{name} in {place}: {clip(str(error))}".removesuffix(": "), step, details)
