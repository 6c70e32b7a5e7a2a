"""Telling an engine that is broken from a driver or a probe that does not fit it, and from what this machine lacks."""

import inspect
import linecache
import sys
import traceback
from pathlib import Path
from types import FrameType

from hybridcheck.core.errors import Misfit, TargetFault, Undrivable
from hybridcheck.execution.blame import PASSED_ON

DRIVER = "hybridcheck_driver"  # the package that any driver is imported as
GPU_CODE = ("/torch/cuda/", "/torch/distributed/", "/triton/runtime/driver")
Place = tuple[FrameType, int]


def is_ours(error: BaseException, package: str) -> bool:
    """For one that was raised in the engine's own code."""
    if isinstance(error, TargetFault):
        return False
    if isinstance(error, TypeError | AttributeError) and _probe_of(_last_of_ours(error, package)):
        return True  # what it passed may no longer be what the engine takes
    return misuses_a_stand_in(error) or is_missing_dependency(error, package)


def is_missing_dependency(error: BaseException, package: str) -> bool:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    lacks_a_package = isinstance(error, ImportError) and not (error.name or "").startswith(package)
    return lacks_a_package or any(place in file for file in files for place in GPU_CODE)


def misuses_a_stand_in(error: BaseException) -> bool:
    """Asking one for a member or an argument that it lacks raises in the engine's frame, and is our fault."""
    if isinstance(error, AttributeError):
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        # torch has only the compiled operators that we give it.
        is_operator = any(each.__name__ == "_OpNamespace" for each in owner.__mro__)
        return is_operator or all(each.__module__.startswith("hybridcheck") for each in owner.__mro__[:-1])
    if not isinstance(error, TypeError):
        return False
    callee, is_call, _ = str(error).partition("() ")
    for name, module in [*sys.modules.items()]:
        if is_call and name.startswith("hybridcheck"):
            member = vars(module).get(callee.partition(".")[0])
            if (inspect.isfunction(member) or inspect.isclass(member)) and member.__module__ == name:
                return True
    return False


def misfit(error: BaseException, package: str, driver: Path, part: str = "") -> Undrivable:
    """Names the line that failed, and how to fix it."""
    places, frames = _last_of_ours(error, package), _frames(error)
    is_bundled = driver.is_relative_to(Path(__file__).resolve().parents[1])
    fix = "take the driver over with `hybridcheck driver copy`, and fix it" if is_bundled else "fix it there"
    if probe := _probe_of(places):
        line = _line(next(each for each in places if _probe_of([each])))
        return Misfit(
            f"the probe `{probe}` does not fit this tree ({line} raised {_summary(error)}); {fix}", part=probe
        )
    inner = frames[frames.index(places[0]) :] if places else []
    if inner and not any(_is_in(each, package) or _module(each).startswith("hybridcheck.simulator") for each in inner):
        line = _line(places[0])
        return Undrivable(f"the driver does not fit this tree ({line} raised {_summary(error)}); {fix}", part=part)
    message = f"this tree cannot be driven, as it needs more than the stand-ins give ({cause_of(error, package)})"
    return Undrivable(f"{message}; {fix}", part=part)


def cause_of(error: BaseException, package: str) -> str:
    frames = _frames(error)
    frame, line = next((each for each in reversed(frames) if _is_in(each, package)), frames[-1])
    return f"{type(error).__name__} at {frame.f_code.co_filename}:{line}: {' '.join(str(error).split())}"


def _last_of_ours(error: BaseException, package: str) -> list[Place]:
    """The driver's innermost frame, and those of it that led there without passing through the engine."""
    places = list[Place]()
    for place in reversed(_frames(error)):
        if _is_in(place, DRIVER):
            places.append(place)
        elif places and _is_in(place, package):
            break
    return places


def _probe_of(places: list[Place]) -> str:
    modules = (_module(place).split(".") for place in places)
    return next((parts[2] for parts in modules if parts[1:2] == ["probes"] and parts[2:]), "")


def _frames(error: BaseException) -> list[Place]:
    return [each for each in traceback.walk_tb(error.__traceback__) if each[0].f_code.co_name != PASSED_ON]


def _module(place: Place) -> str:
    return str(place[0].f_globals.get("__name__"))


def _is_in(place: Place, package: str) -> bool:
    return _module(place).partition(".")[0] == package


def _line(place: Place) -> str:
    path = place[0].f_code.co_filename
    return f"{path}:{place[1]}: `{linecache.getline(path, place[1]).strip()}`"


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
