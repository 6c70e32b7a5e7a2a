"""How much of a change some runs have reached."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from msgspec import Struct

from hybridcheck.changes.change import UNPARSED, Change
from hybridcheck.changes.guards import guards_of
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.needs import NEVER_RAN, Need, Side

Replaced = Sequence[tuple[str, str]]  # functions that stand-ins take the place of, each after its absolute path
STAND_IN = "a stand-in runs in place of this function"


class Gap(Struct):
    """A changed line that has not run, or not in all of its branches."""

    path: str
    line: int
    deleted: bool  # then `line` is the base's, and it is the base that did not run it
    text: str
    reason: str
    guard: str = ""  # of a line that never ran: the innermost condition around it

    @property
    def is_python_in_tree(self) -> bool:
        return not self.deleted and self.path.endswith(".py") and self.reason != UNPARSED


class FileLines(Struct):
    path: str
    ran: list[int] = []
    never_ran: list[int] = []
    stand_in: list[int] = []
    moved: list[int] = []
    # These two are lines of the base.
    deleted_ran: list[int] = []
    deleted_never_ran: list[int] = []

    @property
    def num_ran(self) -> int:
        return len(self.ran) + len(self.deleted_ran)

    @property
    def total(self) -> int:
        return self.num_ran + len(self.never_ran) + len(self.stand_in) + len(self.deleted_never_ran)


class ChangedLines(Struct):
    ran: int
    total: int
    moved: int  # or renamed, or given a type. They are not in the total
    files: list[FileLines]
    outside: list[str]  # the changed files that are not in the scope
    not_run: list[Gap]
    not_required: list[Gap]  # they only log or raise, and did not run


def tally(change: Change, reached: Mapping[Side, Set[Mark]], replaced: Replaced) -> ChangedLines:
    scope, paths = change.scope, {*change.paths, *change.texts}
    loaded = change.within_reach({mark.path for marks in reached.values() for mark in marks if mark.kind == "file"})
    files = {path: FileLines(path) for path in sorted(paths) if scope.holds(path, loaded)}
    by_line: dict[tuple[str, Side, int], list[Need]] = defaultdict(list)
    for need in change.needs:
        if need.path in files:
            by_line[need.path, need.side, need.line].append(need)

    not_run, not_required = list[Gap](), list[Gap]()
    for (path, side, line), needs in by_line.items():
        file, is_deleted = files[path], side == "base"
        required = [need for need in needs if need.is_required]
        unmet = next((need for need in required or needs if reached[side].isdisjoint(need.proofs)), None)
        if not unmet:
            if required:
                (file.deleted_ran if is_deleted else file.ran).append(line)
            continue
        is_stand_in = not is_deleted and (scope.place(path), unmet.function) in replaced
        gap = Gap(path, line, is_deleted, change.line(side, path, line), STAND_IN if is_stand_in else unmet.shortfall)
        if gap.is_python_in_tree and gap.reason == NEVER_RAN:
            gap.guard = guards_of(change.texts[path][1]).nearest(line)
        if required:
            not_run.append(gap)
            (file.deleted_never_ran if is_deleted else file.stand_in if is_stand_in else file.never_ran).append(line)
        else:
            not_required.append(gap)
    for path, file in files.items():
        file.moved = sorted(line for line in change.moved.get(path, ()) if (path, "tree", line) not in by_line)
    own = [file for file in files.values() if file.total or file.moved]
    return ChangedLines(
        ran=sum(file.num_ran for file in own),
        total=sum(file.total for file in own),
        moved=sum(len(file.moved) for file in own),
        files=own,
        outside=[path for path in change.paths if path not in files],
        not_run=not_run,
        not_required=not_required,
    )
