"""What the runs have reached of the target's own code, and what that says of a change."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from msgspec import Struct

from hybridcheck.changes.change import Change
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.needs import Need, Side
from hybridcheck.changes.scope import Scope, matches
from hybridcheck.changes.sources import Source, read_source
from hybridcheck.changes.statements import Module
from hybridcheck.changes.tally import ChangedLines, Replaced, tally
from hybridcheck.core.findings import Finding
from hybridcheck.core.merging import add_fields
from hybridcheck.execution.trace import Reached
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.generate.recipe import Recipe

FRAME = re.compile(r"(/.+?):(\d+)\b")  # in a finding's details


@dataclass(frozen=True)
class Visit:
    case: Case
    mode: Mode
    lines: dict[str, set[int]]
    marks: frozenset[tuple[Side, Mark]] = frozenset()
    recipe: Recipe | None = None  # of a generated schedule


class Suspect(Struct, frozen=True):
    path: str
    line: int
    deleted: bool  # then `line` is the base's
    text: str


class UncheckedFunction(Struct, frozen=True):
    """A changed function that ran, and in which no mutant was noticed."""

    path: str
    line: int
    name: str
    num_changed_lines: int  # that ran
    mutants: tuple[str, ...] = msgspec.field(name="slips")  # the key in the JSON report


@dataclass
class Reach:
    scope: Scope
    change: Change | None = None
    base_is_head: bool = False
    least_percent: float | None = None  # of the changed lines. None if the runs were not meant to reach them
    keeps_visits: bool = False  # for searching near a change, and for mutation testing
    replaced: Replaced = ()
    unchecked: list[UncheckedFunction] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # the changed functions in which no mutant could be judged
    native: set[tuple[Side, Mark]] = field(default_factory=set)  # the lines that gcov has counted, in any run
    # These add up across jobs.
    lines: dict[str, set[int]] = field(default_factory=dict)  # by absolute path, in the runs that were traced
    passes: Counter[tuple[Side, Mark]] = field(default_factory=Counter)  # how many passing runs reached each
    failures: Counter[tuple[Side, Mark]] = field(default_factory=Counter)
    visits: list[Visit] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)  # of the change, that the driver has had to follow

    def fresh(self) -> "Reach":
        return replace(self, lines={}, passes=Counter(), failures=Counter(), visits=[], renames={})

    def count(
        self,
        case: Case,
        model: str,
        mode: Mode,
        recipe: Recipe | None,
        tree: Reached | None,
        base: Reached | None,
        has_passed: bool,
    ) -> None:
        marks = frozenset(self._marks(tree, base))
        (self.passes if has_passed else self.failures).update(marks)
        if not tree:
            return
        self.renames |= tree.renames
        for path, own in (lines := tree.branches.lines()).items():
            self.lines.setdefault(path, set()).update(own)
        if self.keeps_visits and model != "real":  # a visit is made again with the witness
            for side, mark in marks:
                if side == "tree" and mark.kind == "statement":
                    lines.setdefault(self.scope.place(mark.path), set()).add(mark.position[0])
            self.visits.append(Visit(case, mode, lines, marks, recipe))

    def absorb(self, other: "Reach") -> None:
        add_fields(self, other, ("lines", "passes", "failures", "visits", "renames"))

    def tally(self) -> ChangedLines | None:
        if not self.change:
            return None
        reached: dict[Side, set[Mark]] = {"tree": set(), "base": set()}
        for side, mark in (*self.passes, *self.failures, *self.native):
            reached[side].add(mark)
        return tally(self.change, reached, self.replaced)

    @property
    def has_loaded_a_changed_file(self) -> bool:
        assert self.change
        loaded = {mark.path for _, mark in (*self.passes, *self.failures) if mark.kind == "file"}
        return not self.change.within_reach(loaded).isdisjoint({*self.change.paths, *self.change.texts})

    def doubts(self) -> list[str]:
        if self.least_percent is None or not (self.change and (lines := self.tally())):
            return []
        if self.base_is_head and not self.change.paths:
            return ["the base is HEAD itself, so there is no change to judge; name what you merge into with --base"]
        num_unchecked = min(lines.ran, sum(each.num_changed_lines for each in self.unchecked))
        if 100 * (lines.ran - num_unchecked) >= self.least_percent * lines.total:
            return []
        if self.unchecked:
            first, *others = self.unchecked
            where = f"`{first.name}` and {len(others)} more of the changed functions" if others else f"`{first.name}`"
            return [f"no check caught any mutant (a deliberate one-line bug) in {where}"]
        if not lines.ran:
            return [
                "the changed line did not run" if lines.total == 1 else f"none of the {lines.total} changed lines ran"
            ]
        return [f"only {lines.ran} of the {lines.total} changed lines ran"]

    def modules(self) -> dict[str, Module]:
        """The files of the scope that runs are traced in, whether or not they were loaded."""
        root = self.scope.root
        loaded = {str(Path(place).relative_to(root)) for place in self.lines if Path(place).is_relative_to(root)}
        if self.scope.package:
            files = (str(path.relative_to(root)) for path in (root / self.scope.package).rglob("*.py"))
            paths = sorted({*loaded, *(path for path in files if matches(path, self.scope.traced))})
        else:
            folders = {(root / path).parent for path in loaded}
            paths = sorted(str(path.relative_to(root)) for folder in folders for path in folder.glob("*.py"))
        sources = (Source(path, read_source(root / path)) for path in paths if self.scope.holds(path, loaded))
        return {source.path: Module(source.tree) for source in sources if source.tree}

    def suspects(self, findings: Sequence[Finding], tree: Reached | None, base: Reached | None) -> list[Suspect]:
        """The changed lines that a failing run went through, the likeliest first.

        Those in a traceback lead. Then come those that most failing runs took, and fewest passing ones.
        """
        if not (change := self.change):
            return []
        marks = self._marks(tree, base) | self.native
        frames = [found.groups() for each in findings for line in each.details if (found := FRAME.match(line))]
        depths = {(str(Path(place).resolve()), int(line)): depth for depth, (place, line) in enumerate(frames, 1)}
        ranks: dict[Suspect, tuple[float, ...]] = {}
        for need in change.needs:
            taken = [(need.side, proof) for proof in need.proofs if (need.side, proof) in marks]
            depth = self._depth(need, depths) if depths else 0
            if depth or (taken and need.is_required and not need.is_import):
                number = change.edited_line(need)
                text = change.line(need.side, need.path, number)
                suspect = Suspect(need.path, number, need.side == "base", text)
                failed = max((self.failures[each] for each in taken), default=0)
                passed = min((self.passes[each] for each in taken), default=0)
                is_header = text.startswith(("def ", "async def ", "class "))
                rank = (-depth, is_header, -(failed**2) / (failed + passed or 1))
                ranks[suspect] = min(rank, ranks.get(suspect, rank))
        return sorted(ranks, key=ranks.__getitem__)

    def _depth(self, need: Need, depths: dict[tuple[str, int], int]) -> int:
        """Of the innermost frame that is in the statement."""
        if need.side == "base":
            return 0
        assert self.change
        lines, place = {need.line}, self.scope.place(need.path)
        for proof in need.proofs:
            if proof.kind != "call" and not self.change.line("tree", need.path, need.line).endswith(":"):
                lines.update(range(proof.position[0], proof.position[2] + 1))
        return max(depths.get((place, line), 0) for line in lines)

    def _marks(self, tree: Reached | None, base: Reached | None) -> set[tuple[Side, Mark]]:
        marks: set[tuple[Side, Mark]] = set()
        sides: dict[Side, Reached | None] = {"tree": tree, "base": base}
        for side, reached in sides.items():
            if reached and self.change:
                marks.update((side, self.change.marks[side][index]) for index in reached.marks)
                marks.update((side, Mark(path, "file")) for path in reached.files)
        return marks
