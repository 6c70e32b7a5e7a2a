"""What the target's own branches tell a search: which schedules to keep."""

from collections.abc import Hashable, Set
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash
from msgspec import Struct

from hybridcheck.core.documents import write_atomically
from hybridcheck.schedule.generate.recipe import Recipe, is_whole
from hybridcheck.subjects.reach import Reach

# Tracing doubles a run's cost. So one schedule in so many is traced: the first
# number while that finds new branches, and up to the second while it does not.
LEAST_GAP, MOST_GAP = 4, 16
NEAR_WEIGHT = 10  # of a schedule that is the first to take a branch of a changed file
LATE_WEIGHT, LATE_SCHEDULES = 5, 40  # of any other: the later a branch is first taken, the rarer it is
MAX_KEPT, MAX_REPLAYED = 200, 15


class Kept(Struct):
    recipe: Recipe
    files: list[str]  # the names of those in which it was the first to take a branch


class Guide:
    def __init__(self, reach: Reach | None, folder: Path | None) -> None:
        self._folder = folder
        self._near = {reach.scope.place(path) for path in reach.change.texts} if reach and reach.change else set()
        self._gap, self._num_untraced, self._num_run = LEAST_GAP, LEAST_GAP, 0

    def stored(self) -> list[Recipe]:
        """The newest of those that earlier searches kept, after all that bear on the changed files."""
        entries, changed = [], {Path(path).name for path in self._near}
        for path in self._files():
            with suppress(msgspec.DecodeError, OSError):  # it is only a cache
                entries.append(msgspec.json.decode(path.read_bytes(), type=Kept))
        entries.sort(key=lambda entry: changed.isdisjoint(entry.files))
        return [entry.recipe for entry in entries if is_whole(entry.recipe)][:MAX_REPLAYED]

    def traces_next(self) -> bool:
        self._num_run += 1
        self._num_untraced += 1
        if self._num_untraced < self._gap:
            return False
        self._num_untraced, self._gap = 0, min(2 * self._gap, MOST_GAP)
        return True

    def admit(self, recipe: Recipe, new_marks: Set[Hashable]) -> float:
        """Returns its weight as a parent."""
        if not (branches := [mark for mark in new_marks if isinstance(mark, tuple) and len(mark) == 3]):
            return 1
        self._gap = LEAST_GAP
        self._store(Kept(recipe, sorted({Path(path).name for path, *_ in branches})))
        if not any(path in self._near for path, *_ in branches):
            return max(1, LATE_WEIGHT * min(1, self._num_run / LATE_SCHEDULES))
        return NEAR_WEIGHT

    def _store(self, kept: Kept) -> None:
        if self._folder:
            name = xxhash.xxh3_64_hexdigest(msgspec.json.encode(kept.recipe))
            write_atomically(self._folder / f"{name}.json", msgspec.json.encode(kept).decode())
            for path in self._files()[MAX_KEPT:]:
                path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        if not self._folder:
            return []
        ages = {}
        for path in self._folder.glob("*.json"):
            with suppress(OSError):  # another job may have removed it
                ages[path] = -path.stat().st_mtime
        return sorted(ages, key=lambda path: (ages[path], path))
