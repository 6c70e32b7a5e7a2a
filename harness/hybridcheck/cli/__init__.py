"""The command line. Commands import what they need when they run, so that `--help` does not wait for torch."""

import os
import signal
import sys
import traceback
from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from hybridcheck.cli.options import (
    FAILURES,
    STORES,
    TARGETS,
    Failures,
    Jobs,
    Python,
    ReportOptions,
    RunOptions,
    SearchOptions,
    Seed,
    Settings,
    TargetName,
    fresh_or,
    parse_settings,
    with_groups,
)
from hybridcheck.errors import UsageError, redact

app = typer.Typer(
    help="Check an LLM server's hybrid-attention cache: tokens, state, hits and slot accounting.",
    epilog="Exit status: 0 verified, 1 a finding, 2 bad usage or input, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Paths = Annotated[
    list[Path] | None, Argument(help="Case files or folders. Default: the bundled cases.", show_default=False)
]


class GoldenAction(StrEnum):
    record = "record"
    diff = "diff"


@app.command()
@with_groups
def verify(
    *, paths: Paths = None, target: TargetName = "bundled", jobs: Jobs = 1, options: RunOptions, files: ReportOptions
) -> None:
    """Run cases against the reference and their goldens."""
    from hybridcheck.cli.running import finish, run_jobs
    from hybridcheck.verify import verify

    finish(
        run_jobs([target], options, jobs, lambda job: verify(job.checker, paths or [], job.selection, job.report)),
        files,
    )


@app.command()
@with_groups
def fuzz(
    *, target: TargetName = "bundled", jobs: Jobs = 1, search: SearchOptions, options: RunOptions, files: ReportOptions
) -> None:
    """Generate schedules; shrink and save those that fail."""
    from hybridcheck.cli.running import finish, run_jobs
    from hybridcheck.fuzz import fuzz

    plan = search.search()
    finish(run_jobs([target], options, jobs, lambda job: fuzz(job.checker, plan, job.selection, job.report)), files)


@app.command()
@with_groups
def compare(
    *,
    a: Annotated[str, Argument(help=f"The baseline: {TARGETS}.")],
    b: Annotated[str, Argument(help="The target that should behave just as it does.")],
    paths: Annotated[list[Path] | None, Argument(help="Default: the bundled cases, then a search.")] = None,
    jobs: Jobs = 1,
    search: SearchOptions,
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Run the same cases and generated schedules on two targets. Any difference is a finding."""
    from hybridcheck.cli.running import Job, finish, run_jobs
    from hybridcheck.fuzz import fuzz
    from hybridcheck.verify import verify

    plan = search.search()

    def work(job: Job) -> None:
        verify(job.checker, paths or [], job.selection, job.report)
        if (not paths or search.schedules or search.budget) and not job.report.is_interrupted:
            fuzz(job.checker, plan, job.selection, job.report)

    finish(run_jobs([a, b], options, jobs, work), files)


@app.command()
@with_groups
def bisect(
    *,
    case: Annotated[Path, Argument(help="A case that fails.")],
    target: TargetName = "bundled",
    git: Annotated[str | None, Option(metavar="GOOD..BAD", help="Also find the commit that broke or fixed it.")] = None,
    failures: Failures = FAILURES,
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Go from a divergent token to the cell, the steps, the features and the commit."""
    from hybridcheck.bisect import bisect_report
    from hybridcheck.bisect.commits import search_history
    from hybridcheck.cli.running import finish, open_job
    from hybridcheck.findings import lead

    with open_job([target], options) as job:
        failure = bisect_report(job.checker, case, job.selection, job.report, failures)
        if git and not job.checker.targets:
            raise UsageError(
                "--git cannot rebuild a live server; run `git bisect run hybridcheck verify ...` in your build"
            )
        if git:
            # Each commit runs in another folder, so paths must not be relative.
            python = options.python and (
                str(Path(options.python).absolute()) if os.sep in options.python else options.python
            )
            words = replace(options, python=python, known=options.known and options.known.absolute()).words()
            model, mode = (failure.model, failure.mode) if failure else (options.model, options.mode)
            words += ["--model", model] if model else []
            words += ["--mode", mode] if mode else []
            signature = lead(failure.findings).signature if failure else None
            job.report.history = search_history(
                git, target, [str(case.absolute()), *words], signature, job.selection.on_progress
            )
    finish(job.output(), files)


@app.command()
@with_groups
def golden(
    *,
    action: GoldenAction,
    paths: Paths = None,
    target: TargetName = "bundled",
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Record the reference's tokens or a server's as goldens, or show what recording would change."""
    from hybridcheck.cli.running import finish, is_server, open_job
    from hybridcheck.servers.golden import DEFAULT_PATH
    from hybridcheck.servers.recording import Recorder
    from hybridcheck.verify import verify

    if not (options.launch or is_server(target)):
        if (target, options, files) != ("bundled", RunOptions(), ReportOptions()):
            raise UsageError(
                "goldens come from the reference, which takes no options, or from --target URL or --launch"
            )
        _reference_goldens(action, paths)
    options = options if action == "record" else replace(options, golden=options.golden or DEFAULT_PATH)
    with open_job([target], options, records=action == "record") as job:
        verify(job.checker, paths or [], job.selection, job.report)
        if isinstance(job.checker, Recorder):
            job.checker.write(job.report)
    finish(job.output(), files)


def _reference_goldens(action: GoldenAction, paths: list[Path] | None) -> NoReturn:
    from hybridcheck.case_files import bundled_cases
    from hybridcheck.recording import propose
    from hybridcheck.targets.bundled import Bundled

    changes = propose(paths or [bundled_cases()], Bundled())
    for change in changes:
        typer.echo("\n  ".join([str(change.path), *change.lines]))
        if action == "record":
            change.apply()
    typer.echo(f"{len(changes)} goldens {'changed' if action == 'record' else 'would change'}.")
    raise typer.Exit(1 if changes and action == "diff" else 0)


@app.command()
@with_groups
def faults(
    *,
    names: Annotated[list[str] | None, Argument(help="Default: all.", show_default=False)] = None,
    families: Annotated[list[str] | None, Option("--family", help="Only this family's. Repeatable.")] = None,
    seed: Seed = None,
    schedules: Annotated[int | None, Option(min=1, help="The most to try on each fault.")] = None,
    budget: Annotated[str | None, Option(help="Or the longest. Default: 60s.")] = None,
    baselines: Annotated[bool, Option(help="Also try fixed cases with the real model, which is slow.")] = True,
    failures: Failures = Path(".hybridcheck/faults"),
    jobs: Jobs = 1,
    files: ReportOptions,
) -> None:
    """Plant each known fault in the bundled engine, and score what is found."""
    from hybridcheck.cli.running import finish, progress
    from hybridcheck.jobs import in_processes
    from hybridcheck.reports.faults import faults_output
    from hybridcheck.scorecard import Scorecard, score_faults
    from hybridcheck.targets.faults import choose_faults

    search = SearchOptions(None, seed, schedules, budget or (None if schedules else "60s"), failures).search()
    chosen = choose_faults(names or (), families or ())

    def share(index: int) -> Scorecard:
        with progress(is_quiet=index > 0) as show:
            return score_faults(chosen[index::jobs], search, baselines, show)

    card, *others = in_processes(share, jobs)
    for other in others:
        card.absorb(other)
    card.scores.sort(key=lambda score: [fault.name for fault in chosen].index(score.fault.name))
    finish(faults_output(card), files)


@app.command()
@with_groups
def store(
    *,
    name: Annotated[str, Argument(metavar="STORE", help=f"{STORES}.")],
    paths: Annotated[list[Path] | None, Argument(help="Saved cases to replay. Default: a search.")] = None,
    seed: Seed = None,
    schedules: Annotated[int, Option(min=1, help="How many cases to generate.")] = 200,
    layout: Annotated[
        Literal["page_first", "page_first_direct", "page_first_kv_split"] | None, Option(help="Default: all.")
    ] = None,
    failures: Failures = Path(".hybridcheck/store-failures"),
    python: Python = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the store.")] = None,
    files: ReportOptions,
) -> None:
    """Check a storage backend's conformance, in a scratch folder."""
    from hybridcheck.cli.running import finish, progress
    from hybridcheck.reports.stores import store_output
    from hybridcheck.stores.remote import RemoteStores
    from hybridcheck.stores.strategies import LAYOUTS
    from hybridcheck.stores.suite import Suite

    with closing(RemoteStores(name, python, parse_settings(settings))) as stores, progress() as show:
        suite = Suite(stores, failures, show)
        if paths:
            suite.replay(paths)
        else:
            suite.search(fresh_or(seed), schedules, [layout] if layout else LAYOUTS)
    in_engine = RunOptions(python, store=name, settings=[f"store.{text}" for text in settings or ()])
    replay = ["store", name, *RunOptions(python, settings=settings).words()]
    finish(store_output(suite.report, replay, ["verify", *in_engine.words()]), files)


@app.command()
@with_groups
def trace(
    *,
    file: Annotated[Path, Argument(help="One request on each line, in Mooncake's format.")],
    limit: Annotated[int | None, Option(min=1, help="Replay only this many requests.")] = None,
    family: Annotated[str, Option(help="linear_full, deepseek_v4, mla or full.")] = "linear_full",
    max_new_tokens: Annotated[int, Option(min=1, max=10_000, help="The most output tokens of a request.")] = 4,
    mode: Annotated[Literal["normal", "pd"], Option()] = "normal",
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
    settings: Settings = None,
    files: ReportOptions,
) -> None:
    """Replay a production trace on the bundled engine, with the witness."""
    from rich.console import Console
    from rich.progress import Progress

    from hybridcheck.cli.running import finish
    from hybridcheck.paths import possible_paths
    from hybridcheck.reports.runs import runs_output
    from hybridcheck.results import Report
    from hybridcheck.targets import EngineOptions, open_target
    from hybridcheck.traces import Replay, read_trace

    replay = Replay(read_trace(file, limit), family, parse_settings(settings), max_new_tokens, mode)
    console = Console(stderr=True)
    with (
        closing(open_target("bundled", engine=EngineOptions(device))) as target,
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        report, task = Report(target.capabilities, num_schedules=1), bar.add_task("requests", total=len(replay.lines))
        replay.run(target, report, lambda count: bar.update(task, completed=count))
    report.possible_paths.update(
        path for path in possible_paths(target.capabilities, family, (mode,)) if report.paths[path]
    )
    report.loose_findings = [(file, finding) for _, finding in report.loose_findings]
    finish(runs_output(report, []), files)


def main() -> None:
    # The models are tiny, so more threads only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", ".hybridcheck/hypothesis")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was started here is stopped here too
    try:
        app()
    except UsageError as error:
        typer.echo(redact(f"error: {error}"), err=True)
        sys.exit(2)
    except Exception:
        typer.echo(redact(traceback.format_exc()), err=True)
        typer.echo("error: hybridcheck itself failed, which says nothing about the target; please report it", err=True)
        sys.exit(2)
