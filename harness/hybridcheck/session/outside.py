"""A connector from another package than the engine's: where its code is, and what an error in it means."""

import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hybridcheck.core.errors import Undrivable, UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.session.tree import Tree
from hybridcheck.simulator.streams import CudaError


def sources_of(config: Any, tree: Tree) -> tuple[Path, ...]:
    package = _package_of(config)
    if package in ("", tree.package) or not (spec := find_spec(package)):
        return ()
    return tuple(Path(each).resolve() for each in spec.submodule_search_locations or [str(spec.origin)])


def has_raised(error: BaseException, config: Any, tree: Tree) -> bool:
    """Or passed the error on."""
    files = [Path(frame.filename).resolve() for frame in traceback.extract_tb(error.__traceback__)]
    return any(file.is_relative_to(source) for file in files for source in sources_of(config, tree))


def lacks_own_module(error: BaseException, config: Any) -> bool:
    package = _package_of(config)
    return isinstance(error, ImportError) and bool(package) and str(error.name).partition(".")[0] == package


def explained(finding: Finding, error: BaseException, config: Any, tree: Tree) -> Finding:
    """Raises if it is no finding after all."""
    package = _package_of(config)
    if isinstance(error, CudaError):
        fix = "if it is not meant to survive that, set `handles_failed_copies` to False in its hooks"
        raise Undrivable(f"{config.connector} ends the engine when a copy fails; {fix}", part="failed_copies")
    if not has_raised(error, config, tree):
        return finding
    if isinstance(error, ModuleNotFoundError) and error.name:
        top, *inner = error.name.split(".")
        if top not in (package, tree.package):
            raise UsageError(f"{package} needs `{error.name}`; install that for {sys.executable}")
        if any(source.joinpath(*inner).with_suffix(".pyi").exists() for source in sources_of(config, tree)):
            fix = "build it in place, or for `check` name a `build` in hybridcheck.yaml"
            raise UsageError(f"{error.name} is native code; {fix}")
    if not (lacking := _lacking(error, tree.package)):
        return finding
    name, use = lacking
    message = f"{package} does not work with {tree.title}: it {use}, which that release lacks"
    return replace(finding, signature=f"crash.incompatible.{name}", message=message)


def _lacking(error: BaseException, engine: str) -> tuple[str, str] | None:
    """The name that the engine does not have, and how it was asked for."""
    if isinstance(error, ImportError) and str(error.name).partition(".")[0] == engine:
        if member := re.match(r"cannot import name '(\w+)'", str(error)):
            return member[1], f"imports `{member[1]}` from {error.name}"
        return str(error.name), f"imports {error.name}"
    if isinstance(error, AttributeError) and type(error.obj).__module__.partition(".")[0] == engine:
        return str(error.name), f"reads `{type(error.obj).__name__}.{error.name}`"
    return None


def _package_of(config: Any) -> str:
    return str(config.connector.rpartition(":")[0].partition(".")[0])
