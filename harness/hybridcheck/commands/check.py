"""The work of `check`, in parts that give the same result on any machine and with any number of jobs."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hybridcheck.commands.fuzz import Search, families_of, fuzz, replay_failures
from hybridcheck.commands.verify import verify
from hybridcheck.core.jobs import Flag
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


def play_share(
    subject: Subject,
    cases: Sequence[Path],
    search: Search | None,
    selection: Selection,
    report: Report,
    failures: Failures,
) -> dict[int, Report]:
    """One job's. `report` gets its share of the cases, and each part of the search has a report of its own."""
    budget = search.budget_seconds if search else None
    verify(subject, [*cases], selection, report, budget)
    failures.update(0, report.has_findings)
    reports = {0: report}
    if not search or report.is_interrupted:
        return reports
    parts = parts_of(families_of(subject, search, selection), search)
    for index, part in [*enumerate(parts, 1)][selection.job :: selection.num_jobs]:
        if failures.update(index, False):
            return reports
        own = reports[index] = report.fresh()
        if budget is None or report.seconds < budget:
            # What guides a search depends on what its process has run before, so these are not guided.
            plan = Search(part.seed, (part.family,), part.num_schedules, budget and budget - report.seconds)
            plan = replace(plan, failures=search.failures, replays=False, found_one=_UpTo(failures, index))
            title = f"search {index} of {len(parts)}, {part.family}"
            alone = replace(selection, job=0, num_jobs=1, on_progress=_titled(selection, title))
            fuzz(subject, plan, alone, own)
        failures.update(index, own.has_findings)
        if own.is_interrupted:
            return reports
        if own.num_schedules < part.num_schedules and not own.has_findings:
            own.doubts.append("--budget ended before the planned schedules had run; give more, or leave it out")
    last = len(parts) + 1 + selection.job
    if not failures.update(last, False):
        own = reports[last] = report.fresh()
        _go_beyond(subject, replace(search, found_one=_UpTo(failures, last)), selection, own, report.seconds)
    return reports


def merge_shares(shares: Sequence[dict[int, Report]], search: Search | None) -> Report:
    """A part counts only if none before it has failed, since a job may or may not have got to it by then."""
    report, *others = (share[0] for share in shares)
    for other in others:
        report.absorb(other)
    report.results.sort(key=lambda result: str(result.file))
    parts = {index: part for share in shares for index, part in share.items() if index}
    for index in sorted(parts):
        if report.has_findings:
            break
        report.absorb(parts[index])
        report.required_paths = report.required_paths or parts[index].required_paths
    report.seed = search.seed if search else None
    return report


def _go_beyond(subject: Subject, search: Search, selection: Selection, report: Report, spent_seconds: float) -> None:
    """Failures that earlier runs saved, and a guided search for what is left of a budget."""
    if not selection.job:
        with report.until_stopped():
            replay_failures(subject, families_of(subject, search, selection), search, selection, report)
    left = (search.budget_seconds or 0) - spent_seconds
    if left > 0 and not search.num_schedules and not report.is_interrupted:
        fuzz(subject, replace(search, seed=search.seed + 1, budget_seconds=left, replays=False), selection, report)


def _titled(selection: Selection, title: str) -> Callable[[str], None]:
    return lambda message: selection.on_progress(f"{title}: {message}")
