"""What `check` does around its runs."""

import os
import shutil
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import msgspec
import typer

from hybridcheck.changes.change import Change
from hybridcheck.changes.repository import top_of
from hybridcheck.cli.mutants import add_mutants, bundled_for, check_changed_functions
from hybridcheck.cli.options import (
    BASE_RUNS,
    CORPUS,
    FAILURES,
    ReportOptions,
    RunOptions,
    SearchOptions,
    as_in_project,
    parse_settings,
)
from hybridcheck.cli.progress import announce, show_first_failure
from hybridcheck.cli.running import Invocation, finish, importing_once, in_jobs, invoke, replay_of
from hybridcheck.commands.check import Share, Work
from hybridcheck.commands.focus import focuses_of
from hybridcheck.commands.fuzz import Search, explore
from hybridcheck.commands.opening import check_device
from hybridcheck.commands.relevance import by_relevance
from hybridcheck.commands.sides import Request, Sides, against_base, home_of, target_in
from hybridcheck.commands.variations import Variation, deciding_words, notes_on, search_with_options, variations_for
from hybridcheck.commands.verify import verify
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import CannotStart, OnlyTheBaseStarts, Undrivable
from hybridcheck.core.findings import Finding
from hybridcheck.core.jobs import Flag, Turns, default_jobs, in_processes
from hybridcheck.core.progress import Progress
from hybridcheck.execution.target import Capabilities
from hybridcheck.reports.changes import annotations, render_lcov
from hybridcheck.reports.runs import check_output
from hybridcheck.schedule.connectors import connectors_in, known_connector
from hybridcheck.schedule.files import load_cases
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.subjects.base_runs import BaseRuns, digest_of_code
from hybridcheck.subjects.results import LooseFinding, Report
from hybridcheck.targets import open_target
from hybridcheck.targets.project import driver_folder, load_project
from hybridcheck.targets.spec import TargetSpec, parse_target

FRAMES_SHOWN = 3
INSTALLED = "lib/*/site-packages/*.dist-info"
MORE_REAL_CASES = Path(__file__).parents[1] / "servers/real/suite"  # each is played only if lines are still unrun


@dataclass(frozen=True)
class CheckOptions:
    path: Path
    target: str | None
    base: str | None
    min_changed: float
    allow_change: bool
    mutants: int | None
    annotations: bool
    lcov: Path | None
    cases: list[Path]
    is_verbose: bool


def check(
    own: CheckOptions, wanted: SearchOptions, options: RunOptions, files: ReportOptions, jobs: int | None
) -> NoReturn:
    """The seed is fixed unless one is given, so that a required check gives one change one verdict."""
    top = Path(os.path.relpath(top_of(own.path)))
    given, project = options, load_project(home_of(top, own.path))
    target, options, wanted = as_in_project(project, own.target, options, wanted)
    spec = target_in(top, parse_target(target) if target else None)
    if own.lcov:
        check_writable(own.lcov)
    failures = top / FAILURES if wanted.failures == FAILURES else wanted.failures
    search = replace(wanted, seed=wanted.seed or 0, failures=failures).search()
    search = replace(search, num_schedules=wanted.schedules, corpus=top / CORPUS, resumes=wanted.seed is None)
    running = replace(options, no_policy=options.no_policy or own.allow_change)
    request = Request(own.path, own.base, options.known, bool(own.cases), bool(own.lcov or own.mutants))
    request = replace(request, overrides=parse_settings(options.settings), python=options.python or sys.executable)
    with against_base(spec, request, announce) as sides:
        sides.reach.least_percent, sides.reach.keeps_visits = None if own.cases else own.min_changed, True
        sides = replace(sides, purpose="new policy" if own.allow_change else "refactor")
        change = sides.reach.change
        assert change
        if change.needs_runs or own.cases:
            with importing_once(sides.specs, options, sides):
                if not change.scope.is_built:  # or the runs would depend on the compiler, and leave no counts
                    sides = replace(sides, base_runs=_base_runs(top, change, spec, options))
                jobs = jobs or _default_jobs(spec, options)
                report = _judge(sides, own, search, running, jobs)
                if own.mutants:
                    add_mutants(report, sides, own.mutants, search.seed, options.python, jobs)
        else:
            report = _without_runs(sides, "no cache code changed, so nothing was run")
            report.mutants = [] if own.mutants else None
    report.notes += sides.notes
    if not own.allow_change:
        report.doubts += (f"{doubt}; if that is meant, add --allow-change" for doubt in sides.doubts)
    assert report.reach and report.reach.change
    if own.lcov:
        write_atomically(own.lcov, render_lcov(report.reach))
    words = _command_words(own, report.reach.change.base)
    replay = replace(replay_of(["bundled"], given, words), before_file=["--case"], findings=spec.kind.findings)
    try:
        finish(report, check_output(report, replay, own.allow_change, own.is_verbose), files)
    except typer.Exit:
        if own.annotations:
            typer.echo("".join(f"{line}\n" for line in annotations(report)), nl=False)
        raise


def _command_words(own: CheckOptions, base: str) -> list[str]:
    """How a replay's command begins."""
    words = ["check"]
    if own.path != Path():
        words.append(str(own.path))
    if own.target:
        words += ["--target", own.target]
    words += ["--base", base]
    if own.allow_change:
        words.append("--allow-change")
    return words


def _base_runs(top: Path, change: Change, spec: TargetSpec, options: RunOptions) -> BaseRuns:
    """Those of this commit, with this interpreter's packages, this driver, and marks in the same deleted code."""
    python = Path(shutil.which(options.python or sys.executable) or "").absolute()
    identity = [change.base, spec.head, *sorted(each.name for each in python.parent.parent.glob(INSTALLED))]
    if spec.kind.engine:
        identity.append(digest_of_code(driver_folder(spec)))
    return BaseRuns(top / BASE_RUNS, [*identity, repr(change.marks["base"])])


def _default_jobs(spec: TargetSpec, options: RunOptions) -> int:
    """The user's own code may hold a GPU, a port or a folder, which several jobs would contend for."""
    overrides = parse_settings(options.settings)
    is_unknown_connector = connector_of(overrides) and not known_connector(overrides)
    return default_jobs() if spec.kind.engine and not is_unknown_connector else 1


def _judge(sides: Sides, own: CheckOptions, search: Search, options: RunOptions, jobs: int) -> Report:
    """The cases that were named, or else all that there are and a search."""
    kind = sides.specs[-1].kind
    may_use_real = options.device in kind.real_model_devices and not (options.model or options.settings or own.cases)
    for_witness = options
    if may_use_real:
        check_device(options.device)  # before the witness has taken minutes
        for_witness = replace(options, device="cpu")
    try:
        if options.model_name == "real" and kind.engine:
            return _play_real(sides, own.cases, options)
        report = _play_witness(sides, own, search, for_witness, jobs)
        is_unfit = bool(report.missing_evidence)
        for add_runs in (_add_focused_search, _add_connectors, _add_variations):
            if not (is_unfit or report.has_findings or report.is_interrupted or own.cases):
                add_runs(report, sides, search, for_witness, jobs)
        assert report.reach
        sides.count_native_lines(report.reach)
    except Undrivable as error:
        if not may_use_real:
            raise
        report, is_unfit = _without_runs(sides, "the witness did not run"), True
        report.doubts.append(str(error))
    except OnlyTheBaseStarts as error:
        is_unfit = True
        report = _without_runs(sides, "the base starts, and your tree does not")
        if isinstance(cause := error.cause, CannotStart):
            frames = [
                f"{path}:{line}" for path, line in cause.frames if Path(path).is_relative_to(sides.reach.scope.root)
            ]
            message = f"your tree does not start, and the base does: {cause.summary}"
            finding = Finding("crash", f"crash.start.{cause.exception}", message, 0, tuple(frames[-FRAMES_SHOWN:]))
            report.loose_findings.append(LooseFinding("start", None, finding))
        elif isinstance(cause, Finding):
            report.loose_findings.append(LooseFinding("start", None, cause))
        elif cause:
            report.doubts.append(f"hybridcheck can drive the base, and not your tree: {cause}")
            report.notes += cause.details
    is_over = report.has_findings or report.is_interrupted
    if may_use_real and not is_over and (is_unfit or options.device == "cuda" or _has_unrun_lines(report)):
        _add_real(report, sides, options, search.budget_seconds)
    if report.verdict == "pass" and own.mutants != 0 and own.min_changed and not own.cases:
        if search.budget_seconds and report.seconds > search.budget_seconds:
            report.doubts.append("--budget ended before mutation testing began; give more, or leave it out")
        else:
            check_changed_functions(report, sides, search.seed, options.python, jobs)
    has_time = report.seconds < (search.budget_seconds or 0) and not search.num_schedules
    if has_time and report.seed is not None and not (report.has_findings or report.is_interrupted):
        _search_on(report, sides, search, for_witness, jobs)
    return report


def _add_focused_search(report: Report, sides: Sides, search: Search, options: RunOptions, jobs: int) -> None:
    assert report.reach
    if focuses := focuses_of(report.reach):
        rest = replace(_with_rest_of_budget(search, report), replays=False)
        report.absorb(_play(sides, Work([], [], rest, focuses), options, min(jobs, len(focuses))))


def _add_connectors(report: Report, sides: Sides, search: Search, options: RunOptions, jobs: int) -> None:
    """For a change to one of the engine's own connectors, which no schedule uses unless it is named."""
    assert report.reach and report.reach.change
    if options.settings or not sides.specs[-1].kind.engine:  # what the user has set may rule a connector out
        return
    for connector in connectors_in({need.path for need in report.reach.change.needs}):
        named = replace(options, settings=[f"{connector.key}={connector.name}"])
        rest = replace(_with_rest_of_budget(search, report), replays=False)
        own = _play(sides, Work([], [], rest), named, jobs)
        if not (own.has_findings or own.is_interrupted):
            _add_focused_search(own, sides, rest, named, jobs)
        report.absorb(own)
        report.notes.append(f"{connector.name} has changed, so your tree was also searched through it.")
        if report.has_findings or report.is_interrupted:
            return


def _add_variations(report: Report, sides: Sides, search: Search, options: RunOptions, jobs: int) -> None:
    """For changed lines that stand behind an option of the engine's that no schedule sets."""
    assert report.reach
    words = deciding_words(report.reach)
    if not (words and sides.specs[-1].kind.engine) or "engine_options" in parse_settings(options.settings):
        return
    # In a process that plays nothing, so that the code which defines the options does not count as having run.
    with closing(open_target(sides.specs[-1], options.python, options=sides.child_options[-1])) as target:
        if not (wanted := variations_for(words, target.options_to_vary())):
            return
    progress, turns = Progress(show_first_failure), Turns()

    def share(index: int) -> dict[int, Report]:
        reports = {}
        for turn in turns.numbers_below(len(wanted)):
            varied = replace(options, settings=[*(options.settings or ()), wanted[turn].setting])
            with invoke(sides.specs, varied, False, index > 0, replace(sides, is_tentative=True), progress) as job:
                search_with_options(job.subject, _with_rest_of_budget(search, report), job.selection, job.report)
            reports[turn] = job.report
            if job.report.is_interrupted:
                break
        return reports

    reports = {turn: each for own in in_processes(share, min(jobs, len(wanted))) for turn, each in own.items()}
    tried = dict[Variation, Report]()
    for turn in sorted(reports):
        tried[wanted[turn]] = reports[turn]
        report.absorb(reports[turn])
        if report.is_interrupted:  # another job may or may not have got further
            break
    report.notes += notes_on(tried)


def _search_on(report: Report, sides: Sides, search: Search, options: RunOptions, jobs: int) -> None:
    """A guided search, once all the planned work is done."""
    guided = replace(_with_rest_of_budget(search, report), seed=search.seed + 1, replays=False, found_one=Flag())

    def play(job: Invocation) -> Report:
        explore(job.subject, guided, job.selection, job.report)
        return job.report

    for each in in_jobs(sides.specs, options, jobs, play, sides):
        report.absorb(each)


def _with_rest_of_budget(search: Search, report: Report) -> Search:
    """It is below zero if none is left."""
    return replace(search, budget_seconds=search.budget_seconds and search.budget_seconds - report.seconds)


def _has_unrun_lines(*reports: Report) -> bool:
    first, *others = (report.reach for report in reports if report.reach)
    together = first.fresh()
    for reach in (first, *others):
        together.absorb(reach)
    lines = together.tally()
    return bool(lines and lines.ran < lines.total)


def _add_real(report: Report, sides: Sides, options: RunOptions, budget_seconds: float | None) -> None:
    """For changed code that the witness has not run, or a tree that its driver does not fit."""
    with invoke(sides.specs, replace(options, model="real"), sides=sides) as job:
        real = job.report
        for cases in ([], *([path] for path in sorted(MORE_REAL_CASES.glob("*.yaml")))):
            if cases and (real.has_findings or real.is_interrupted or not _has_unrun_lines(report, real)):
                break
            if budget_seconds and report.seconds > budget_seconds:
                report.doubts.append("--budget ended before the real model had run; give more, or leave it out")
                break
            if not any(job.subject.lacks(file.case) for file in load_cases(cases)):
                verify(job.subject, cases, job.selection, real)
    if not real.num_schedules:
        return
    witness = report.target
    report.absorb(real)
    if report.reach:
        report.reach.replaced = ()  # it has no stand-ins
    report.target = real.target
    if witness.families:
        both = f"{witness.description}, and then on its own server and layers"
        report.target = msgspec.structs.replace(witness, description=both, untested=real.target.untested)
    if real.num_passed and not real.has_findings:
        verified = f"{real.examined['tokens']} token IDs and their logprobs"
        report.notes.append(f"With its own layers and kernels, your tree gave the reference's {verified}.")


def _play_real(sides: Sides, cases: list[Path], options: RunOptions) -> Report:
    """In one job, since a server has processes enough."""
    with invoke(sides.specs, options, sides=sides) as job:
        verify(job.subject, cases, job.selection, job.report)
    return job.report


def _without_runs(sides: Sides, reason: str) -> Report:
    return Report(Capabilities(reason, (), (), (), frozenset()), needs_tokens=False, reach=sides.reach)


def _play_witness(sides: Sides, own: CheckOptions, search: Search, options: RunOptions, jobs: int) -> Report:
    change, overrides = sides.reach.change, parse_settings(options.settings)
    assert change
    paths = own.cases or [*bundled_for(sides.specs[-1], overrides), *sides.cases]
    files = by_relevance(load_cases(paths, overrides), change)
    if search.families and not own.cases and connector_of(overrides):  # it may not support the others
        files = [file for file in files if file.case.family in search.families or not file.is_bundled]
    if own.cases:
        return _play(sides, Work(files, paths, None), options, min(jobs, len(files)))
    if search.num_schedules or search.budget_seconds or own.min_changed < 100 or not change.may_be_out_of_reach:
        return _play(sides, Work(files, paths, search), options, jobs)
    report = _play(sides, Work(files, paths, None), options, jobs)
    if report.has_findings or report.is_interrupted:
        return report
    if report.reach and not report.reach.has_loaded_a_changed_file:
        report.notes.append("There was no search, since the witness loads none of the changed files.")
        return report
    searched = _play(sides, Work([], paths, search), options, jobs)
    report.absorb(searched)
    report.seed, report.required_paths = searched.seed, searched.required_paths
    return report


def _play(sides: Sides, work: Work, options: RunOptions, jobs: int) -> Report:
    def play(job: Invocation) -> Share:
        return work.play(job.subject, job.selection, job.report)

    return work.merge(in_jobs(sides.specs, options, jobs, play, sides))
