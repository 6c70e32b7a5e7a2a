"""The work of `check`, in parts that give the same result on any machine and with any number of jobs."""

import itertools
import mmap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybridcheck.commands.focus import FOCUS_SCHEDULES, Focus, search_near
from hybridcheck.commands.fuzz import Search, explore, families_of, replay_failures
from hybridcheck.commands.verify import verify_case
from hybridcheck.core.jobs import Flag, Turns
from hybridcheck.schedule.files import CaseFile
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.results import Report

DEFAULT_SCHEDULES = 100  # of all families together
PART_SCHEDULES = 50  # at most. A part learns from its own schedules only, so it should not be much shorter
MAX_PARTS = 1 << 16


@dataclass(frozen=True)
class Part:
    family: str
    seed: int
    num_schedules: int
    focus: Focus | None = None


@dataclass(frozen=True)
class Share:
    """The reports of one job."""

    whole: Report
    cases: dict[Path, Report] = field(default_factory=dict)
    parts: dict[int, Report] = field(default_factory=dict)


class Failures:
    """Which parts have failed, in any job. The written cases are part 0."""

    def __init__(self) -> None:
        self._has_failed = mmap.mmap(-1, MAX_PARTS)

    def update(self, index: int, has_failed: bool) -> bool:
        """Returns whether that part or an earlier one has."""
        if has_failed:
            self._has_failed[index] = 1
        return self._has_failed.find(b"\1", 0, index + 1) >= 0


class _UpTo(Flag):
    def __init__(self, failures: Failures, index: int) -> None:
        self._failures, self._index = failures, index

    def update(self, is_set: bool) -> bool:
        return self._failures.update(self._index, is_set)


def parts_of(families: Sequence[str], search: Search) -> list[Part]:
    total = search.num_schedules or -(-DEFAULT_SCHEDULES // len(families))
    count = min(-(-total // PART_SCHEDULES), MAX_PARTS // (len(families) + 1))
    return [
        Part(family, search.seed + (index << 32), len(range(index, total, count)))
        for index in range(count)
        for family in families
    ]


class Work:
    """Made before the jobs are. Each takes the next case or part when it is free, and gives each its own report."""

    def __init__(
        self, files: Sequence[CaseFile], named: Collection[Path], search: Search | None, focuses: Sequence[Focus] = ()
    ) -> None:
        """`files` are in the order in which to play them, and `named` those that the user has asked for.

        With `focuses`, the search is of those alone.
        """
        self._files, self._named, self._search, self._focuses = files, named, search, focuses
        self._turns, self._failures = Turns(), Failures()

    def play(self, subject: Subject, selection: Selection, report: Report) -> Share:
        """One job's share. `report` keeps the time, and gets what is said of the subject as a whole."""
        search, share = self._search, Share(report)
        parts = self._parts(subject, selection)
        if not selection.job:
            selection.progress.plan(len(self._files) + sum(part.num_schedules for part in parts))
        for turn in self._turns.numbers_below(len(self._files) + len(parts)):
            own = report.fresh()
            if turn < len(self._files):
                share.cases[self._files[turn].path] = own
                self._play_case(subject, self._files[turn], selection, own, report.seconds)
            else:
                share.parts[index := turn - len(self._files) + 1] = own
                self._play_part(subject, parts, index, selection, own, report.seconds)
            if own.is_interrupted:
                return share
        last = len(parts) + 1
        if search and search.replays and not selection.job and not self._failures.update(last, False):
            own = share.parts[last] = report.fresh()
            with own.until_stopped():
                replay_failures(subject, families_of(subject, search, selection), search, selection, own)
        return share

    def merge(self, shares: Sequence[Share]) -> Report:
        """A part counts only if none before it has failed, since a job may or may not have got to it by then."""
        report, *others = (share.whole for share in shares)
        cases = {path: own for share in shares for path, own in share.cases.items()}
        for other in (*(cases[path] for path in sorted(cases, key=str)), *others):
            report.absorb(other)
        parts = {index: own for share in shares for index, own in share.parts.items()}
        for index in sorted(parts):
            if report.has_findings:
                break
            report.absorb(parts[index])
            report.required_paths = report.required_paths or parts[index].required_paths
        report.seed = self._search.seed if self._search else None
        return report

    def _parts(self, subject: Subject, selection: Selection) -> list[Part]:
        if not (search := self._search):
            return []
        if not self._focuses:
            return parts_of(families_of(subject, search, selection), search)
        seeds = (search.seed + (index << 32) for index in itertools.count())
        return [Part(focus.family, next(seeds), FOCUS_SCHEDULES, focus) for focus in self._focuses]

    def _play_case(self, subject: Subject, file: CaseFile, selection: Selection, report: Report, spent: float) -> None:
        budget = self._search.budget_seconds if self._search else None
        with report.until_stopped():
            if budget and spent > budget and not subject.lacks(file.case):
                report.skipped.append((file.name, "needs a longer --budget"))
                report.doubts.append("--budget ended before all the cases had run; give more, or leave it out")
            else:
                verify_case(subject, file, selection, report, is_named=file.path in self._named)
        self._failures.update(0, report.has_findings)

    def _play_part(
        self, subject: Subject, parts: Sequence[Part], index: int, selection: Selection, report: Report, spent: float
    ) -> None:
        if self._failures.update(index, False):
            return
        assert self._search
        part, budget = parts[index - 1], self._search.budget_seconds
        if budget is None or spent < budget:
            # What guides a search depends on what its process has run before, so these are not guided.
            plan = Search(part.seed, (part.family,), part.num_schedules, budget and budget - spent)
            plan = replace(plan, failures=self._search.failures, replays=False, found_one=_UpTo(self._failures, index))
            title = f"search {index} of {len(parts)}, {part.family}"
            alone = replace(selection, job=0, num_jobs=1, on_progress=_titled(selection, title))
            if part.focus:
                search_near(subject, part.focus, plan, alone, report)
            else:
                explore(subject, plan, alone, report)
        self._failures.update(index, report.has_findings)
        is_late = budget is not None and spent + report.seconds >= budget
        if is_late and report.num_schedules < part.num_schedules and not (report.has_findings or report.is_interrupted):
            report.doubts.append("--budget ended before the planned schedules had run; give more, or leave it out")


def _titled(selection: Selection, title: str) -> Callable[[str], None]:
    return lambda message: selection.on_progress(f"{title}: {message}")
