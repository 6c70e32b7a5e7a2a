"""Mutation testing, shared out between jobs: in each changed function, and as many as `--mutants` asks for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from hybridcheck.changes.mutations import Mutation
from hybridcheck.cli.options import ReportOptions, RunOptions, SearchOptions
from hybridcheck.cli.progress import showing
from hybridcheck.cli.running import Invocation, finish_runs, importing_once, replay_of, run_jobs
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.mutants import Planter, choose_sites, sites_in
from hybridcheck.commands.sides import Sides, alone, as_installed, target_in
from hybridcheck.commands.verify import verify
from hybridcheck.core.jobs import Turns, in_processes
from hybridcheck.execution.target import Target
from hybridcheck.schedule.connectors import known_connector
from hybridcheck.schedule.files import bundled_cases, known_defects
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.subjects.reach import UncheckedFunction
from hybridcheck.subjects.results import Report
from hybridcheck.targets import open_target
from hybridcheck.targets.spec import TargetSpec, parse_target

T = TypeVar("T")
SURVEY_SCHEDULES = 120


def score_mutants(
    target: str, count: int, wanted: SearchOptions, options: RunOptions, files: ReportOptions, jobs: int
) -> NoReturn:
    sides = sides_to_survey(target, options.python)
    schedules = wanted.schedules or (None if wanted.budget else SURVEY_SCHEDULES)
    search = replace(replace(wanted, schedules=schedules).search(), corpus=None, replays=False)
    with importing_once(sides.specs, options, sides):
        report = survey(sides, search, options, jobs)
        add_mutants(report, sides, count, search.seed, options.python, jobs)
    finish_runs(report, replay_of([target], options), files)


def sides_to_survey(target: str, python: str | None) -> Sides:
    spec = as_installed(target_in(Path(), parse_target(target)), python)
    sides = replace(alone(spec, spec.checkout or Path()), purpose="survey")
    sides.reach.keeps_visits = True
    return sides


def survey(sides: Sides, search: Search, options: RunOptions, jobs: int) -> Report:
    """Finds which runs go through which lines. The code's own defects are set aside."""
    [spec] = sides.specs

    def work(job: Invocation) -> None:
        verify(job.subject, bundled_for(spec), job.selection, job.report)
        if not job.report.is_interrupted:
            fuzz(job.subject, search, job.selection, job.report)

    return run_jobs([str(spec)], options, jobs, work, sides)


def bundled_for(spec: TargetSpec, overrides: Mapping[str, Any] = {}) -> list[Path]:
    """Through a connector, its own known defects are played in place of the engine's."""
    name = spec.kind.findings
    if connector_of(overrides):
        name = connector.findings if (connector := known_connector(overrides)) else ""
    return [bundled_cases(), known_defects() / name] if name else [bundled_cases()]


def add_mutants(report: Report, sides: Sides, count: int, seed: int, python: str | None, jobs: int) -> None:
    """Mutants of code that already fails would prove nothing."""
    if report.has_findings or report.is_interrupted or not report.reach:
        return
    tasks = [partial(Planter.plant, site=site) for site in choose_sites(report.reach, count, seed)]
    mutants = _share_out(tasks, report, sides, seed, python, jobs)
    report.mutants = sorted(mutants, key=lambda each: (each.path, each.line))


def check_changed_functions(report: Report, sides: Sides, seed: int, python: str | None, jobs: int) -> None:
    """One that ran is not verified if no mutant of it is caught."""
    reach = report.reach
    lines = reach.tally() if reach else None
    assert reach and reach.change and lines
    in_scope = {file.path: file for file in lines.files}
    functions = [function for function in reach.change.functions if function.path in in_scope]
    sites = {function: own for function in functions if (own := sites_in(function, reach, seed))}
    tasks = [partial(Planter.plant_until_noticed, sites=own) for own in sites.values()]
    outcomes = _share_out(tasks, report, sides, seed, python, jobs)
    if report.is_interrupted:
        return
    for function, mutants in zip(sites, outcomes, strict=True):
        judged = [each for each in mutants if not each.inconclusive]
        if not judged:
            reach.unjudged.append(function.name)
            report.notes.append(f"No mutant of `{function.name}` could be judged: {mutants[0].inconclusive}.")
        elif not any(each.noticed for each in judged):
            changes = tuple(f"line {each.line}: {each.change}" for each in judged)
            file = in_scope[function.path]
            num_lines = len(function.changed_lines & {*file.ran}) + len(function.deleted_lines & {*file.deleted_ran})
            reach.unchecked.append(
                UncheckedFunction(function.path, function.lines.start, function.name, num_lines, changes)
            )


def _share_out(
    tasks: Sequence[Callable[[Planter], T]], report: Report, sides: Sides, seed: int, python: str | None, jobs: int
) -> list[T]:
    """Their results, in their order."""
    if not tasks:
        return []
    assert report.reach
    visits, turns = report.reach.visits, Turns()

    def start(mutation: Mutation | None) -> Target:
        options = msgspec.structs.replace(sides.child_options[-1], always_traces=False, mutation=mutation)
        return open_target(sides.specs[-1], python, options=options)

    def share(index: int) -> tuple[dict[int, T], Report]:
        results, own = dict[int, T](), report.fresh()
        with showing(is_quiet=index > 0) as show, own.until_stopped(), closing(start(None)) as target:
            planter = Planter(target, start, visits, seed)
            for turn in turns.numbers_below(len(tasks)):
                show(f"testing mutants, {turn + 1} of {len(tasks)}")
                results[turn] = tasks[turn](planter)
        return results, own

    results = dict[int, T]()
    for found, own in in_processes(share, min(jobs, len(tasks))):
        results |= found
        report.absorb(own)
    return [results[turn] for turn in sorted(results)]
