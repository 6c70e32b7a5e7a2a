"""Imports a driver from its folder, and through it the engine."""

import ast
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hybridcheck.core.errors import CannotStart, TargetFault, UsageError
from hybridcheck.core.releases import precedes
from hybridcheck.session import renames
from hybridcheck.session.driver import Driver
from hybridcheck.session.misfits import DRIVER, cause_of, is_missing_dependency, misfit, misuses_a_stand_in
from hybridcheck.session.tree import Tree


class _Importer(MetaPathFinder, Loader):
    def __init__(self, folder: Path, tree: Tree) -> None:
        self._folder, self._tree = folder, tree

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        place = self._folder.joinpath(*parts)
        if package == DRIVER and place.is_dir():
            file = place / "__init__.py"
            return spec_from_file_location(name, file, loader=self, submodule_search_locations=[str(place)])
        if package == DRIVER and place.with_suffix(".py").exists():
            return spec_from_file_location(name, place.with_suffix(".py"), loader=self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = str(module.__file__)
        try:
            parsed = ast.parse(Path(path).read_bytes(), path)
        except (OSError, SyntaxError) as error:
            raise UsageError(f"the driver's file {path} cannot be read ({error}); fix it") from None
        vars(module).update({renames.HELPERS: renames, "_tree": self._tree})
        exec(compile(renames.rewrite(parsed, self._tree.package), path, "exec"), vars(module))


def load_driver(folder: Path, tree: Tree) -> Driver:
    sys.meta_path.insert(0, _Importer(folder, tree))
    with importing(tree, folder):
        driver: Driver = import_module(DRIVER).DRIVER
    if precedes(tree.version, driver.oldest_release):
        raise UsageError(f"{tree.title} is too old for this driver; use {driver.oldest_release} or later")
    renames.add(driver.renames)
    return driver


def part(name: str) -> Any:
    """A module of the driver."""
    return import_module(f"{DRIVER}.{name}")


@contextmanager
def importing(tree: Tree, driver: Path) -> Iterator[None]:
    """Around the imports of the engine, and the stand-ins that are put in place with them."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        package, message = tree.package, f"{tree.title} cannot be imported ({cause_of(error, tree.package)})"
        if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != package:
            raise CannotStart(f"{message}; install `{error.name}` for {sys.executable}", cause=error) from None
        if not _was_raised_in(tree.folder, error) or misuses_a_stand_in(error):
            raise misfit(error, package, driver) from None
        if is_missing_dependency(error, package):
            raise UsageError(f"{message}; docs/{package}.md says what is needed") from None
        raise CannotStart(message, cause=error) from error


def _was_raised_in(folder: Path, error: BaseException) -> bool:
    """The innermost frame that is the engine's or ours decides. A file that does not parse has no frame."""
    if isinstance(error, TargetFault):
        return True
    if isinstance(error, SyntaxError) and Path(error.filename or "").resolve().is_relative_to(folder):
        return True
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        if str(frame.f_globals.get("__name__")).startswith("hybridcheck"):
            return False
        if Path(frame.f_code.co_filename).resolve().is_relative_to(folder):
            return True
    return False
