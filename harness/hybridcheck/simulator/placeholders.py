"""Modules that an engine imports on the way to its cache, and that no cache code uses."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class Anything:
    """A stream, an event or a process group on which everything has already happened."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., bool]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: True


class _AnyClass(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return unmodelled() if issubclass(cls, Exception) else any_class()


def any_class() -> type:
    """For a name that is subclassed, or whose own attributes are read."""
    return _AnyClass("Placeholder", (Anything,), {})


def unmodelled() -> type:
    """For a compiled function. If it did nothing, the engine would be blamed for what follows."""
    return _AnyClass("Unmodelled", (Exception,), {"__init__": _refuse})


def _refuse(*arguments: object, **keywords: object) -> None:
    raise NotImplementedError("it calls compiled code that is not simulated")


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages: Sequence[str], make: Callable[[], object]) -> None:
        self._prefixes, self._make = tuple(f"{package}." for package in packages), make

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self._prefixes) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._member

    def _member(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._make()


def install_placeholders(*packages: str, make: Callable[[], object] = lambda: Anything) -> None:
    """Each of them then has every submodule, and every name, as whatever `make` gives."""
    sys.meta_path.insert(0, _Finder(packages, make))
