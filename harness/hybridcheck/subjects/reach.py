"""Which of the target's own lines the runs have reached, and what that says of a change."""

from collections import Counter
from dataclasses import dataclass, field

from hybridcheck.changes.change import Change, ChangedLines, Replaced, Scope
from hybridcheck.core.merging import add_fields
from hybridcheck.execution.trace import Branches
from hybridcheck.schedule.case import Case, Mode

LINES_NAMED = 4


@dataclass(frozen=True)
class Visit:
    case: Case
    mode: Mode
    lines: dict[str, set[int]]


@dataclass
class Reach:
    scope: Scope
    change: Change | None = None
    least_percent: float = 0
    stops_early: bool = False  # whether a search ends once all changed lines have run and nothing new appears
    keeps_visits: bool = False  # for planting slips
    replaced: Replaced = ()
    # These add up across jobs.
    lines: dict[str, set[int]] = field(default_factory=dict)
    passes: Counter[tuple[str, int]] = field(default_factory=Counter)  # by changed line, the passing runs that ran it
    visits: list[Visit] = field(default_factory=list)

    def count(self, case: Case, mode: Mode, branches: Branches, has_passed: bool) -> None:
        lines = branches.lines()
        for path, own in lines.items():
            self.lines.setdefault(path, set()).update(own)
        if self.change and has_passed:
            self.passes.update((file.path, statement.line) for file, statement in self.change.ran(lines))
        self.visits += [Visit(case, mode, lines)] * self.keeps_visits

    def absorb(self, other: "Reach") -> None:
        add_fields(self, other, ("lines", "passes", "visits"))

    def tally(self) -> ChangedLines | None:
        return self.change.tally(self.lines, self.replaced) if self.change else None

    def doubts(self) -> list[str]:
        if not (tally := self.tally()) or 100 * tally.ran >= self.least_percent * tally.total:
            return []
        return [f"only {tally.ran} of the {tally.total} changed lines ran; --min-changed is {self.least_percent:g}%"]

    def suspects(self, branches: Branches) -> list[str]:
        """The changed lines that a failing run went through. Those that passing runs seldom do come first."""
        ran = self.change.ran(branches.lines()) if self.change else ()
        ranked = sorted(ran, key=lambda each: self.passes[each[0].path, each[1].line])
        named = [f"{file.path}:{each.line}: {file.line(each.line).strip()}" for file, each in ranked[:LINES_NAMED]]
        more = [f"and {len(ranked) - LINES_NAMED} more"] * (len(ranked) > LINES_NAMED)
        return ["Changed lines on its path:", *(f"  {line}" for line in (*named, *more))] if named else []
