"""A change to a target's sources, and how much of it some runs have reached."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from msgspec import Struct

from hybridcheck.changes.diff import FileDiff, diff_trees
from hybridcheck.changes.statements import Statement

PROSE = (".md", ".rst", ".png", ".jpg", ".svg")  # which cannot matter to a run
Lines = Mapping[str, Set[int]]  # by absolute path
Replaced = Sequence[tuple[str, str]]  # functions that stand-ins take the place of, each after its absolute path


class FileLines(Struct):
    path: str
    ran: list[int]
    never_ran: list[int]
    stand_in: list[int]
    moved: list[int]

    @property
    def total(self) -> int:
        return len(self.ran) + len(self.never_ran) + len(self.stand_in)


class ChangedLines(Struct):
    ran: int
    total: int
    moved: int  # or renamed. They are not in the total
    files: list[FileLines]
    outside: list[str]  # the changed files that are not in the scope


@dataclass(frozen=True)
class Scope:
    root: Path
    entries: tuple[str, ...]  # folders, files and patterns, from the root
    takes_loaded: bool = False  # an adapter's has each file that it loads too, and the rest of that file's package

    def holds(self, path: str, lines: Lines) -> bool:
        if any(fnmatch(path, entry) or fnmatch(path, f"{entry.rstrip('/')}/*") for entry in self.entries):
            return True
        if not self.takes_loaded:
            return False
        packages = (self.root / parent for parent in PurePosixPath(path).parents[:-1])
        inner = next((folder for folder in packages if (folder / "__init__.py").exists()), None)
        return self.place(path) in lines or bool(inner and any(Path(each).parent == inner for each in lines))

    def may_read(self, path: str) -> bool:
        """Nothing shows which files are read as data."""
        tops = (entry.partition("/")[0] for entry in self.entries)
        return self.takes_loaded or any(fnmatch(path.partition("/")[0], top) for top in tops)

    def place(self, path: str) -> str:
        """As a tracer names it."""
        return str((self.root / path).resolve())


class Change:
    def __init__(self, old: Path, scope: Scope, paths: Sequence[str], sources: Sequence[str], base: str) -> None:
        """`paths` are the files that differ, and `sources` all the Python files that the new tree has."""
        self.scope, self.paths, self.base = scope, paths, base
        self.files, self.renames = diff_trees(old, scope.root, paths, sorted({*sources} - {*paths}))
        self._places = {file.path: scope.place(file.path) for file in self.files}

    @property
    def needs_runs(self) -> bool:
        return bool(self.files) or any(self.scope.may_read(path) for path in self.paths if not path.endswith(PROSE))

    def ran(self, lines: Lines) -> Iterator[tuple[FileDiff, Statement]]:
        for file in self.files:
            if file.module and file.changed and (own := lines.get(self._places[file.path])):
                ran = file.module.ran(own)
                yield from ((file, statement) for statement in file.changed if statement in ran)

    def surroundings(self) -> dict[str, set[int]]:
        """The lines of each function that has a changed one."""
        return {
            self._places[file.path]: {
                line
                for block in file.module.blocks
                if block.is_function and not {*file.changed}.isdisjoint(block.statements)
                for line in block.statements[0].proof
            }
            for file in self.files
            if file.module and file.changed
        }

    def tally(self, lines: Lines, replaced: Replaced) -> ChangedLines:
        reached, files = {(file.path, statement.line) for file, statement in self.ran(lines)}, []
        for file in (file for file in self.files if self.scope.holds(file.path, lines)):
            changed = {statement.line for statement in file.changed}
            ran = {line for line in changed if (file.path, line) in reached}
            stand_in = changed.intersection(self._lines_of(file, replaced)) - ran
            groups = ran, changed - ran - stand_in, stand_in, {statement.line for statement in file.moved} - changed
            files += [FileLines(file.path, *map(sorted, groups))] * any(groups)
        num_ran, num_moved = sum(len(each.ran) for each in files), sum(len(each.moved) for each in files)
        # What is left of a deleted module is its uses, which are counted.
        deleted = {file.path for file in self.files if self.scope.takes_loaded and not file.new_text}
        outside = [path for path in self.paths if not (self.scope.holds(path, lines) or path in deleted)]
        return ChangedLines(num_ran, sum(each.total for each in files), num_moved, files, outside)

    def _lines_of(self, file: FileDiff, replaced: Replaced) -> Iterator[int]:
        for block in file.module.blocks if file.module else ():
            if any((self._places[file.path], name) in replaced for name in block.name.split(".")):
                yield from (statement.line for statement in block.statements)
