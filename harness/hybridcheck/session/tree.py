"""An engine's sources: a checkout, an unpacked wheel or an installed package."""

import re
import sys
from functools import cached_property
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from hybridcheck.core.errors import UsageError


class Tree:
    def __init__(self, engine: str, marker: str, folder: str) -> None:
        """`marker` is a folder that its repository has. Without a `folder`, the installed package is taken."""
        self.engine, self.package, self.is_named = engine, engine.lower(), bool(folder)
        self.top = Path(folder).expanduser().resolve()
        if folder:
            inner = marker[marker.index(self.package) :]
            roots = [self.top / marker.removesuffix(inner), self.top]
            if not (root := next((each for each in roots if (each / inner).is_dir()), None)):
                raise UsageError(f"{folder} has no {inner} folder; name the top of a checkout or an unpacked wheel")
            sys.path.insert(0, str(root))
        if not (spec := find_spec(self.package)) or not spec.submodule_search_locations:
            raise UsageError(f"{sys.executable} has no {self.package}; name an interpreter that has it with --python")
        self.folder = Path(next(iter(spec.submodule_search_locations))).resolve()
        self.version = released_version(self.folder)
        place = "in this checkout" if str(folder) == "." else folder and f"at {folder}"
        self.title = " ".join(filter(None, [engine, self.version, place]))

    def files_with(self, text: str) -> list[Path]:
        return [path for path, source in self._sources.items() if text in source]

    def modules_defining(self, name: str) -> list[str]:
        """At their top level, or as one of their submodules."""
        pattern = re.compile(rf"^(?:(?:class|def|async def) {name}\b|{name} *[:=])", re.MULTILINE)
        paths = [path for path in self.files_with(name) if pattern.search(self._sources[path])]
        return [*map(self.module_name, paths or (path.parent for path in self._sources if path.stem == name))]

    def module_name(self, path: Path) -> str:
        return ".".join(path.relative_to(self.folder.parent).with_suffix("").parts).removesuffix(".__init__")

    @cached_property
    def _sources(self) -> dict[Path, str]:
        return {path: path.read_text("utf-8", "replace") for path in sorted(self.folder.rglob("*.py"))}


def released_version(package: Path) -> str:
    """That of the wheel that it came from. A checkout's egg-info is as old as its last build, and so proves nothing."""
    found = distributions(name=package.name, path=[str(package.parent)])
    return next((each.version for each in found if each.read_text("WHEEL")), "")
