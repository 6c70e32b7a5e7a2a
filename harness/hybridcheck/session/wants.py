"""Telling a failure of an engine's own from one that only shows what this machine lacks."""

import inspect
import traceback

from hybridcheck.core.errors import TargetFault
from hybridcheck.session.hooks import modules_of

TARGETS = "hybridcheck"
GPU_CODE = ("/torch/cuda/", "/torch/distributed/", "/triton/runtime/driver")


def wants_a_gpu_or_a_package(error: BaseException, package: str) -> bool:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    wants_a_package = isinstance(error, ImportError) and not (error.name or "").startswith(package)
    wants_a_gpu = any(place in file for file in files for place in GPU_CODE)
    return not isinstance(error, TargetFault) and (wants_a_gpu or wants_a_package)


def misuses_a_stand_in(error: BaseException) -> bool:
    """Asking one for a member or an argument that it lacks raises in the engine's frame, and is our fault."""
    if isinstance(error, AttributeError):
        return all(each is object or each.__module__.startswith(TARGETS) for each in type(error.obj).__mro__)
    if not isinstance(error, TypeError):
        return False
    callee, is_call, _ = str(error).partition("() ")
    for module in modules_of(TARGETS):
        owner = vars(module).get(callee.partition(".")[0])
        if is_call and (inspect.isfunction(owner) or inspect.isclass(owner)) and owner.__module__ == module.__name__:
            return True
    return False


def cause_of(error: BaseException, package: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if f"/{package}/" in each.filename), frames[-1])
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {' '.join(str(error).split())}"
