"""Which files of a repository are the code under test."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

PROSE = (".md", ".mdx", ".rst", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf")  # which cannot matter to a run
ENVIRONMENTS = {"site-packages", "node_modules", ".hybridcheck"}  # which are nobody's change, even if not ignored
# A file of an engine's package whose path has one of these is its cache's, whatever folder it is in.
CACHE_WORDS = re.compile(
    r"cache|(?<![a-z])(kv|pd|mem|spec|mtp)(?![a-z])|sched|runner|draft|eagle|nextn|connector|disagg"
)


def matches(path: str, entries: Sequence[str]) -> bool:
    """Entries are folders, files and patterns."""
    return any(fnmatch(path, entry) or fnmatch(path, f"{entry.rstrip('/')}/*") for entry in entries)


def is_test(path: str) -> bool:
    return bool(re.search(r"(?<![a-z])(conf)?test(s|ing)?(?![a-z])", path))


@dataclass(frozen=True)
class Scope:
    """A file that a run loads is always in it, unless the user has excluded it."""

    root: Path
    package: str = ""  # the folder of an engine's Python package. An adapter has none
    traced: tuple[str, ...] = ()  # the heart of its cache, for which LCOV is written and in which mutants are planted
    unrelated: tuple[str, ...] = ()  # what is known to be no part of that engine's cache
    included: tuple[str, ...] = ()  # by hybridcheck.yaml, as is the next
    excluded: tuple[str, ...] = ()
    import_folders: tuple[str, ...] = (".",)
    untracked: frozenset[str] = frozenset()
    drivers: tuple[str, ...] = ()  # folders that test the engine, and so are no part of it
    is_connector: bool = False  # whether `package` is a connector's, which runs under an installed engine
    is_built: bool = False  # whether `root` is a copy in which the native code has been built

    def holds(self, path: str, loaded: Set[str]) -> bool:
        if matches(path, (*self.excluded, *self.drivers)) or path.endswith(PROSE):
            return False
        if path in loaded or matches(path, self.included):
            return True
        if self.package:
            is_related = not matches(path, self.unrelated)
            if matches(path, [self.package]):
                return is_related or bool(CACHE_WORDS.search(path) and not is_test(path))
            return is_related and "/" in path and path not in self.untracked
        packages = [*filter(self._is_package, PurePosixPath(path).parents[:-1])]
        return bool(packages) and any(each.startswith(f"{packages[-1]}/") and each.endswith(".py") for each in loaded)

    def _is_package(self, folder: PurePosixPath) -> bool:
        """It need not have an `__init__.py`, unless it holds tests, among which an adapter may stand."""
        if (self.root / folder / "__init__.py").exists():
            return True
        holds_import_folder = any(matches(each, [str(folder)]) for each in self.import_folders)
        is_importable = str(folder.parent) in self.import_folders and not holds_import_folder
        return is_importable and not folder.name.startswith("test")

    def may_matter(self, path: str) -> bool:
        """Whether it may turn out to be in the scope, once the runs have shown what they load."""
        if (
            path.endswith(PROSE)
            or matches(path, self.drivers)
            or not ENVIRONMENTS.isdisjoint(PurePosixPath(path).parts)
        ):
            return False
        return not self.package or matches(path, [self.package]) or self.holds(path, frozenset())

    def place(self, path: str) -> str:
        """As a tracer names it."""
        return str((self.root / path).resolve())
