"""Whose fault an exception is. The target's is a finding unless it handles it, and one of ours never is."""

import contextlib
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.errors import AdapterFault, TargetFault, UsageError, clip
from hybridcheck.core.findings import Finding
from hybridcheck.execution import logs
from hybridcheck_reference.events import Handled, Role

# Both sides call these, so an error in one belongs to its caller.
LIBRARIES = {"msgspec", "numpy", "torch", "triton", "xxhash", *sys.stdlib_module_names}
FRAMES_SHOWN = 3
PASSED_ON = "passed_on"  # the name of any function of ours that only passes a call on
MAX_REPEATS = 1000  # of one logged exception within one call, which no batch here is large enough to account for

_nested: list["Blame"] = []  # a target may wrap its own start-up, within the runner's call
_gap_tests: list[Callable[[BaseException], bool]] = []


class Stopped(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class LibraryError(TargetFault):
    """A stand-in raises it where the real library would raise too, so the target may handle it."""


@contextlib.contextmanager
def recognising_gaps(is_gap: Callable[[BaseException], bool]) -> Iterator[None]:
    """For a target that knows which exceptions in its own frames come of what a stand-in or this machine lacks."""
    _gap_tests.append(is_gap)
    try:
        yield
    finally:
        _gap_tests.remove(is_gap)


class Blame:
    """Wraps a call into a target. An exception leaves it as Stopped if it is the target's, and else as AdapterFault.

    So does one that the target caught and logged, unless it was the target's own to handle.
    """

    def __init__(self, step: int, sources: Sequence[Path]) -> None:
        self._step, self._sources = step, sources
        self._logged: dict[str, Exception] = {}  # the first of each place
        self._repeats = Counter[str]()
        self._last_logged: Exception | None = None
        self._verdict: Exception | None = None  # which stands although the target catches it

    def __enter__(self) -> None:
        logs.listen(self._hear)
        _nested.append(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        logs.stop_listening()
        _nested.pop()
        escaped = [*_causes(error)]  # it was logged on its way out, and so not handled
        self._logged = {place: each for place, each in self._logged.items() if each not in escaped}
        if _nested:
            _nested[-1]._logged |= self._logged
        if error is not None and not isinstance(error, Exception):
            return
        if self._verdict:
            raise self._verdict
        if error is not None and (verdict := self._judge(error)) is not error:
            raise verdict

    def handled(self, worker: Role) -> list[Handled]:
        events = []
        for place, error in self._logged.items():
            message = clip(f"{type(error).__name__}: {error}").removesuffix(": ")
            events.append(Handled(worker, place, message, _details(error, self._sources)))
        return events

    def _judge(self, error: Exception) -> Exception:
        verdict: Exception
        if isinstance(error, UsageError | AdapterFault | Stopped):
            return error
        if isinstance(error, TargetFault):
            details = _details(error, self._sources)
            verdict = Stopped(Finding("crash", f"crash.{error.name}", clip(str(error)), self._step, details))
        elif _is_upstream(error, self._sources):
            verdict = Stopped(_crash(error, self._step, self._sources))
        else:
            return _our_fault(error)
        verdict.__cause__ = error
        return verdict

    def _hear(self, error: Exception) -> None:
        """Raises to end a loop that would log it and go on."""
        if not self._verdict and error is not self._last_logged:  # a handler may log it in several lines
            self._last_logged = error
            self._verdict = self._judge_logged(error)
        if self._verdict:
            raise self._verdict

    def _judge_logged(self, error: Exception) -> Exception | None:
        for each in _causes(error):
            if isinstance(each, LibraryError):
                break
            if isinstance(each, TargetFault | UsageError | AdapterFault):
                return self._judge(each)
            if not _is_upstream(each, self._sources) or any(is_gap(each) for is_gap in _gap_tests):
                return _our_fault(each)
        last = _frames(error, self._sources)[-1:] or traceback.extract_tb(error.__traceback__)[-1:]
        place = f"{Path(last[0].filename).name}:{last[0].lineno} in {last[0].name}"
        self._logged.setdefault(place, error)
        self._repeats[place] += 1
        if self._repeats[place] < MAX_REPEATS:
            return None
        crash = _crash(error, self._step, self._sources)
        return Stopped(replace(crash, message=f"it logs this and tries again for ever: {crash.message}"))


def _is_upstream(error: Exception, sources: Sequence[Path]) -> bool:
    """The innermost frame that is ours or upstream's decides."""
    if isinstance(error, SyntaxError) and any(map(Path(error.filename or "").is_relative_to, sources)):
        return True
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        path, module = Path(frame.f_code.co_filename).resolve(), str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == PASSED_ON:
            continue
        if module.startswith("hybridcheck_driver"):  # which may lie anywhere
            return False
        if any(path.is_relative_to(source.resolve()) for source in sources):
            return True
        if any(path.is_relative_to(folder_of(package)) for package in PACKAGES):
            return path.parent == Path(__file__).resolve().parent  # this folder only passes calls on
        if not sources and module.partition(".")[0] not in LIBRARIES:
            return True
    return True


class PassedOn:
    """An object whose methods are called from this folder, so that a native one's error is the target's too."""

    def __init__(self, upstream: object) -> None:
        self._upstream = upstream

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._upstream, name)
        return (lambda *arguments: value(*arguments)) if callable(value) else value


def _our_fault(error: Exception) -> AdapterFault:
    fault = AdapterFault(f"{type(error).__name__} on hybridcheck's side of the target")
    fault.__cause__ = error
    return fault


def _causes(error: BaseException | None) -> Iterator[Exception]:
    """It, and each that it was raised from."""
    seen: set[int] = set()
    while isinstance(error, Exception) and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__


def _frames(error: Exception, sources: Sequence[Path]) -> list[traceback.FrameSummary]:
    """The target's own, so that a library's do not crowd out the line that called it."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:  # a file that does not parse has no frame
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    folders = [source.resolve() for source in sources]
    own = [frame for frame in frames if any(map(Path(frame.filename).resolve().is_relative_to, folders))]
    plumbing = (Path(__file__).parents[1], Path(contextlib.__file__))
    return own or [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, plumbing))]


def _details(error: Exception, sources: Sequence[Path]) -> tuple[str, ...]:
    frames = _frames(error, sources)[-FRAMES_SHOWN:]
    return tuple(f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in frames)


def _crash(error: Exception, step: int, sources: Sequence[Path]) -> Finding:
    last = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != PASSED_ON][-1]
    name, place = type(error).__name__, f"{Path(last.filename).name}:{last.name}"
    # The line's text tells two assertions in one function apart, and outlives edits that its number would not.
    signature = f"crash.{name}.{place}.{zlib.crc32(str(last.line).encode()) % 0x10000:04x}"
    message = f"{name} in {place}: {clip(str(error))}".removesuffix(": ")
    return Finding("crash", signature, message, step, _details(error, sources))
