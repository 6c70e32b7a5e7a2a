"""What `check` and `faults --mutants` do around their runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import msgspec
import typer

from hybridcheck.changes.repository import top_of
from hybridcheck.changes.slips import Slip
from hybridcheck.cli.options import CORPUS, FAILURES, ReportOptions, RunOptions, SearchOptions
from hybridcheck.cli.running import Invocation, finish_runs, progress, replay_of, run_jobs
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.mutants import choose_sites, plant
from hybridcheck.commands.sides import Sides, against_base, alone, as_installed, target_in
from hybridcheck.commands.verify import verify
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.jobs import in_processes
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.reports.changes import annotations, render_lcov
from hybridcheck.schedule.files import known_defects
from hybridcheck.subjects.results import Mutant, Report
from hybridcheck.targets import open_target
from hybridcheck.targets.project import load_project
from hybridcheck.targets.spec import parse_target

CHECK_BUDGET = "75s"
CASES_SHARE = 0.6  # of a budget, at most. They take a tenth of it unless kernels have to be interpreted
SURVEY_SCHEDULES = 120


@dataclass(frozen=True)
class CheckOptions:
    path: Path
    target: str | None
    base: str | None
    min_changed: float
    allow_change: bool
    mutants: int
    annotations: bool
    lcov: Path | None
    cases: list[Path]


def check(own: CheckOptions, wanted: SearchOptions, options: RunOptions, files: ReportOptions, jobs: int) -> NoReturn:
    """The seed is fixed unless one is given, so that a required check gives one change one verdict."""
    top = Path(os.path.relpath(top_of(own.path)))
    spec = target_in(top, parse_target(own.target) if own.target else None, options.python)
    if own.lcov:
        check_writable(own.lcov)
    failures = top / FAILURES if wanted.failures == FAILURES else wanted.failures
    budget = wanted.budget or (None if wanted.schedules else CHECK_BUDGET)
    search = replace(wanted, seed=wanted.seed or 0, budget=budget, failures=failures, stop_at_first=True).search()
    search = replace(search, corpus=top / CORPUS, resumes=wanted.seed is None)
    known = options.known or (top / name if (name := load_project(top).known) else None)
    running = replace(options, known=known, no_policy=options.no_policy or own.allow_change)
    with against_base(spec, top.resolve(), own.base, bool(own.cases), bool(own.target)) as sides:
        sides.reach.least_percent, sides.reach.keeps_visits = own.min_changed * (not own.cases), own.mutants > 0
        sides.reach.stops_early = not (wanted.budget or wanted.schedules)
        sides = replace(sides, purpose="new policy" if own.allow_change else "refactor")
        report = _judge(sides, own.cases, search, running, jobs)
    if own.mutants:
        _add_mutants(report, sides, own.mutants, search.seed, options.python, jobs)
    assert report.reach and report.reach.change
    if own.lcov:
        write_atomically(own.lcov, render_lcov(report.reach))
    for line in annotations(report) if own.annotations else ():
        typer.echo(line)
    words = ["check", *[str(own.path)] * (own.path != Path()), *["--target", str(own.target)] * bool(own.target)]
    words += ["--base", report.reach.change.base, *["--allow-change"] * own.allow_change]
    replay = replay_of(["bundled"], options, words)
    finish_runs(report, replace(replay, before_file=["--case"]), files)


def score_slips(
    target: str, count: int, wanted: SearchOptions, options: RunOptions, files: ReportOptions, jobs: int
) -> NoReturn:
    """A survey first finds which runs go through which lines. The code's own defects are set aside."""
    spec = as_installed(target_in(Path(), parse_target(target)), options.python)
    sides = alone(spec, spec.checkout or Path())
    sides.reach.keeps_visits = True
    schedules = wanted.schedules or (None if wanted.budget else SURVEY_SCHEDULES)
    search = replace(replace(wanted, schedules=schedules).search(), corpus=None, replays=False)
    report = _judge(replace(sides, purpose="survey"), (), search, options, jobs)
    _add_mutants(report, sides, count, search.seed, options.python, jobs)
    finish_runs(report, replay_of([target], options), files)


def _judge(sides: Sides, cases: Sequence[Path], search: Search, options: RunOptions, jobs: int) -> Report:
    """The cases, or else the bundled ones and a search."""
    change = sides.reach.change
    if change and not (change.needs_runs or cases):
        nothing = Capabilities("no cache code changed, so nothing was run", (), (), (), frozenset())
        return Report(nothing, needs_tokens=False, reach=sides.reach)

    def work(job: Invocation) -> None:
        if cases:
            verify(job.subject, [*cases], job.selection, job.report)
            return
        # Each job's base must have shown the engine's known defects before any is laid to the change.
        if name := sides.specs[-1].kind.findings:
            verify(job.subject, [known_defects() / name], replace(job.selection, job=0, num_jobs=1), job.report)
        seconds = search.budget_seconds
        verify(job.subject, [], job.selection, job.report, seconds and seconds * CASES_SHARE)
        if not (job.report.is_interrupted or job.report.has_findings):
            left = seconds and max(seconds - job.report.seconds, seconds * (1 - CASES_SHARE))
            fuzz(job.subject, replace(search, budget_seconds=left), job.selection, job.report)

    return run_jobs([*map(str, sides.specs)], options, jobs, work, sides)


def _add_mutants(report: Report, sides: Sides, count: int, seed: int, python: str | None, jobs: int) -> None:
    """Slips in code that already fails would prove nothing."""
    if report.has_findings or report.is_interrupted or not report.reach:
        return
    sites, visits = choose_sites(report.reach, count, seed), report.reach.visits

    def start(slip: Slip | None) -> Target:
        probe = msgspec.structs.replace(sides.probes[-1], always_traces=False, slip=slip)
        return open_target(sides.specs[-1], python, probe=probe)

    def share(index: int) -> list[Mutant]:
        mutants = list[Mutant]()
        with progress(is_quiet=index > 0) as show, report.until_stopped():
            mutants.extend(plant(sites[index::jobs], visits, start, show))
        return mutants

    shares = in_processes(share, jobs) if sites else []
    report.mutants = sorted((each for own in shares for each in own), key=lambda each: (each.path, each.line))
