"""Telling an outside engine that is broken from one that cannot be run here."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hybridcheck.core.child_process import folder_of
from hybridcheck.core.errors import AdapterFault, CannotStart, TargetFault, Undrivable, UsageError
from hybridcheck.execution.blame import Stopped, gaps_told_by
from hybridcheck.execution.trace import Plan
from hybridcheck.session.wants import cause_of, misuses_a_stand_in, wants_a_gpu_or_a_package


@contextmanager
def importing(title: str, folder: Path) -> Iterator[None]:
    """Around the imports of the package in `folder`, and the stand-ins that are put in place with them."""
    package = folder.name
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        message = f"{title} cannot be imported ({cause_of(error, package)})"
        if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != package:
            raise UsageError(f"{message}; install `{error.name}` for {sys.executable}") from None
        if wants_a_gpu_or_a_package(error, package):
            raise UsageError(f"{message}; docs/{package}.md says what is needed") from None
        if _was_raised_in(folder, error) and not misuses_a_stand_in(error):
            raise CannotStart(message, cause=error) from None
        raise Undrivable(f"{title} cannot be driven ({cause_of(error, package)}); see docs/{package}.md") from None


@contextmanager
def driving(title: str, package: str, plan: Plan) -> Iterator[None]:
    """A fault of ours, or a want of this machine's, is no finding. The package's name is that of its page too."""
    try:
        with gaps_told_by(lambda error: misuses_a_stand_in(error) or wants_a_gpu_or_a_package(error, package)):
            yield
    except (Stopped, AdapterFault) as stop:
        if not (cause := stop.__cause__):
            raise
        is_ours = isinstance(stop, AdapterFault) or misuses_a_stand_in(cause)
        if not (is_ours or wants_a_gpu_or_a_package(cause, package)):
            raise
        message = f"{title} cannot be driven ({cause_of(cause, package)}); see docs/{package}.md"
        raise Undrivable(message, part=f"{plan.config.family.name}, {plan.mode}") from None


def _was_raised_in(folder: Path, error: BaseException) -> bool:
    """The innermost frame that is the engine's or ours decides. A file that does not parse has no frame."""
    if isinstance(error, TargetFault):
        return True
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        files.append(error.filename)
    for path in (Path(file).resolve() for file in reversed(files) if not file.startswith("<")):
        if path.is_relative_to(folder_of("hybridcheck")):
            return False
        if path.is_relative_to(folder):
            return True
    return False
