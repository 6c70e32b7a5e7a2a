"""The commands. They import what they need when they run, so that `--help` does not wait for torch."""

import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from hybridcheck.cli import driver
from hybridcheck.cli.help import CHECK, EXPLAIN, OTHER, SET_UP, Command, Group
from hybridcheck.cli.options import (
    FAILURES,
    FOR_SERVERS,
    STORES,
    TARGETS,
    Failures,
    Jobs,
    Known,
    Python,
    ReportOptions,
    RunOptions,
    SearchOptions,
    Seed,
    Settings,
    TargetName,
    as_here,
    fresh_or,
    parse_settings,
    with_groups,
)
from hybridcheck.core.errors import UsageError

app = typer.Typer(
    cls=Group,
    help="Check an LLM server's hybrid-attention cache: tokens, state, hits and slot accounting.",
    epilog="Exit status: 0 passed, 1 a failure was found, 2 bad usage or input, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(driver.app, name="driver", rich_help_panel=SET_UP)

Paths = Annotated[
    list[Path] | None, Argument(help="Case files or folders. Default: the bundled cases.", show_default=False)
]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"hybridcheck {version('hybridcheck')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(cls=Command, rich_help_panel=CHECK)
@partial(with_groups, without=(*FOR_SERVERS, "ops", "pd_processes", "store", "stop_at_first"))
def check(
    *,
    path: Annotated[Path, Argument(help="A folder of your repository.")] = Path(),
    target: Annotated[
        str | None, Option(help="What to test. Default: hybridcheck.yaml's target, or the engine there.")
    ] = None,
    base: Annotated[
        str | None, Option(metavar="REV", help="What you merge into. Default: upstream's main, origin's or yours.")
    ] = None,
    min_changed: Annotated[
        float,
        Option(min=0, max=100, metavar="PERCENT", help="The share of changed lines that must run, with all branches."),
    ] = 100,
    allow_change: Annotated[
        bool, Option("--allow-change", help="List differences from the base, and fail only on errors.")
    ] = False,
    mutants: Annotated[
        int | None,
        Option(min=0, help="Extra mutants (one-line bugs) to test, beyond a few per changed function. 0: none."),
    ] = None,
    annotations: Annotated[bool, Option("--annotations", help="Mark the lines in a GitHub pull request.")] = False,
    lcov: Annotated[Path | None, Option(help="Also write the lines that ran as LCOV.")] = None,
    cases: Annotated[list[Path] | None, Option("--case", help="Run only this file or folder. Repeatable.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Print everything that the JSON report has.")] = False,
    jobs: Annotated[
        int | None,
        Option(min=1, max=256, help="Processes. Default: one for each core; for your own adapter or connector, 1."),
    ] = None,
    search: SearchOptions,
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Test your working tree against its merge base, and say which changed lines ran."""
    from hybridcheck.cli.judging import CheckOptions, check

    own = CheckOptions(path, target, base, min_changed, allow_change, mutants, annotations, lcov, cases or [], verbose)
    check(own, search, options, files, jobs)


@app.command(cls=Command, rich_help_panel=CHECK)
@with_groups
def verify(
    *, paths: Paths = None, target: TargetName = None, jobs: Jobs = 1, options: RunOptions, files: ReportOptions
) -> None:
    """Run case files, and compare the results with the reference model and the goldens."""
    from hybridcheck.cli.running import finish_runs, replay_of, run_jobs
    from hybridcheck.commands.verify import verify

    target, options, _ = as_here(target, options)
    report = run_jobs([target], options, jobs, lambda job: verify(job.subject, paths or [], job.selection, job.report))
    finish_runs(report, replay_of([target], options), files)


@app.command(cls=Command, rich_help_panel=EXPLAIN)
@with_groups
def fuzz(
    *, target: TargetName = None, jobs: Jobs = 1, search: SearchOptions, options: RunOptions, files: ReportOptions
) -> None:
    """Run random request schedules; shrink and save those that fail."""
    from hybridcheck.cli.running import finish_runs, replay_of, run_jobs
    from hybridcheck.commands.fuzz import fuzz

    target, options, search = as_here(target, options, search)
    plan = search.search()
    report = run_jobs([target], options, jobs, lambda job: fuzz(job.subject, plan, job.selection, job.report))
    finish_runs(report, replay_of([target], options), files)


@app.command(cls=Command, rich_help_panel=CHECK)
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
    """Run the same cases and generated schedules on two targets. Any difference fails."""
    from hybridcheck.cli.running import Invocation, finish_runs, replay_of, run_jobs, specs_of
    from hybridcheck.commands.fuzz import fuzz
    from hybridcheck.commands.sides import of_checkouts
    from hybridcheck.commands.verify import verify

    plan = search.search()

    def work(job: Invocation) -> None:
        verify(job.subject, paths or [], job.selection, job.report)
        if (not paths or search.schedules or search.budget) and not job.report.is_interrupted:
            fuzz(job.subject, plan, job.selection, job.report)

    sides = of_checkouts(specs_of([a, b], options))
    finish_runs(run_jobs([a, b], options, jobs, work, sides), replay_of([a, b], options), files)


@app.command(cls=Command, rich_help_panel=EXPLAIN)
@with_groups
def bisect(
    *,
    case: Annotated[Path, Argument(help="A case that fails.")],
    target: TargetName = None,
    git: Annotated[str | None, Option(metavar="GOOD..BAD", help="Also find the commit that broke or fixed it.")] = None,
    failures: Failures = FAILURES,
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Narrow a failing case down to the first wrong cache entry, and the steps and features that it needs."""
    from hybridcheck.cli.running import finish_runs, invoke, replay_of, specs_of
    from hybridcheck.commands.bisect import bisect_report
    from hybridcheck.commands.bisect.commits import search_history
    from hybridcheck.core.findings import by_nearness
    from hybridcheck.targets.project import known_file

    target, options, _ = as_here(target, options)
    [spec] = specs_of([target], options)
    if git and spec.is_server:
        raise UsageError("--git cannot rebuild a live server; run `git bisect run hybridcheck verify` in your build")
    with invoke([spec], options) as job, job.report.until_stopped():
        failure = bisect_report(job.subject, case, job.selection, job.report, failures)
        if git:
            narrowed = replace(options, model=options.model or failure.model, mode=failure.mode) if failure else options
            narrowed = replace(narrowed, known=options.known or known_file([spec]))
            arguments = [str(case.absolute()), *narrowed.from_anywhere()]
            signature = by_nearness(failure.findings)[0].signature if failure else None
            job.report.history = search_history(git, spec, arguments, signature, job.selection.on_progress)
    # The case was known to fail, so an error is what the caller must hear of.
    finish_runs(job.report, replay_of([target], options), files, error_fails=True)


@app.command(cls=Command, rich_help_panel=EXPLAIN)
def export(
    case: Annotated[Path, Argument(help="A case that fails.")],
    output: Annotated[Path, Option(metavar="FOLDER", help="A new or an empty folder.", show_default=False)],
    target: Annotated[
        str | None, Option(help="vllm[:PATH], sglang[:PATH] or lightllm:PATH. Default: hybridcheck.yaml's.")
    ] = None,
    python: Python = None,
    mode: Annotated[Literal["normal", "pd"] | None, Option(help="Default: the first in which it fails.")] = None,
    settings: Settings = None,
) -> None:
    """Turn a failing case into a server command, a script and a draft report, which need no hybridcheck."""
    from hybridcheck.cli.running import invoke, specs_of
    from hybridcheck.commands.export import check_export, export
    from hybridcheck.reports.output import printable

    target, options, _ = as_here(target, RunOptions(python, mode=mode, settings=settings))
    [spec] = specs_of([target], options)
    check_export(spec, output)
    with invoke([spec], options) as job:
        lines = [*export(job.subject, spec, case, job.selection, python or sys.executable, output)]
    typer.echo(printable(lines))


@app.command(cls=Command, rich_help_panel=SET_UP)
@with_groups
def golden(
    *,
    action: Literal["record", "diff"],
    paths: Paths = None,
    target: Annotated[str, Option(help="A live server's URL. Default: goldens come from the reference.")] = "bundled",
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Record expected tokens (goldens) from the reference model or a server, or show what would change."""
    from hybridcheck.cli.running import finish_runs, invoke, replay_of, specs_of
    from hybridcheck.commands.verify import verify
    from hybridcheck.servers.golden import DEFAULT_PATH
    from hybridcheck.servers.recording import Recorder

    if not (specs := specs_of([target], options))[0].is_server:
        if (target, options, files) != ("bundled", RunOptions(), ReportOptions()):
            raise UsageError(
                "goldens come from the reference, which takes no options, or from --target URL or --launch"
            )
        _reference_goldens(action, paths)
    options = options if action == "record" else replace(options, golden=options.golden or DEFAULT_PATH)
    with invoke(specs, options, records=action == "record") as job:
        verify(job.subject, paths or [], job.selection, job.report)
        if isinstance(job.subject, Recorder):
            job.subject.write(job.report)
    finish_runs(job.report, replay_of([target], options), files)


def _reference_goldens(action: str, paths: list[Path] | None) -> NoReturn:
    from hybridcheck.cli.progress import showing
    from hybridcheck.commands.golden import propose
    from hybridcheck.reports.output import counted, printable
    from hybridcheck.schedule.files import bundled_cases
    from hybridcheck.targets.bundled import Bundled

    with showing() as show:
        changes = propose(paths or [bundled_cases()], Bundled(), show)
    for change in changes:
        typer.echo(printable([str(change.path), *(f"  {line}" for line in change.lines)]))
        if action == "record":
            change.apply()
    typer.echo(f"{counted(len(changes), 'golden')} {'changed' if action == 'record' else 'would change'}.")
    raise typer.Exit(1 if changes and action == "diff" else 0)


@app.command(cls=Command, rich_help_panel=OTHER)
@with_groups
def faults(
    *,
    names: Annotated[list[str] | None, Argument(help="Default: all.", show_default=False)] = None,
    families: Annotated[list[str] | None, Option("--family", help="Only this family's. Repeatable.")] = None,
    seed: Seed = None,
    schedules: Annotated[int | None, Option(min=1, help="The most schedules to try on each fault.")] = None,
    budget: Annotated[str | None, Option(help="The longest to search for each fault. Default: 60s.")] = None,
    baselines: Annotated[bool, Option(help="Also try fixed cases with the real model, which is slow.")] = True,
    failures: Failures = Path(".hybridcheck/faults"),
    target: Annotated[str, Option(help="With --mutants: an engine, or your adapter.")] = "bundled",
    mutants: Annotated[int, Option(min=0, help="Test this many mutants (one-line bugs) of the target's code.")] = 0,
    python: Python = None,
    known: Known = None,
    jobs: Jobs = 1,
    files: ReportOptions,
) -> None:
    """Measure how many deliberate bugs are caught: known faults in the bundled engine, or mutants of your code."""
    if mutants or target != "bundled":
        from hybridcheck.cli.mutants import score_mutants

        if names or not mutants:
            raise UsageError("the named faults are the bundled engine's; for --target, give only --mutants N")
        survey = SearchOptions(families, seed, schedules, budget, failures)
        score_mutants(target, mutants, survey, RunOptions(python, known=known), files, jobs)

    from hybridcheck.cli.progress import showing
    from hybridcheck.cli.running import finish
    from hybridcheck.commands.scorecard import Scorecard, score_faults
    from hybridcheck.core.jobs import in_processes
    from hybridcheck.reports.faults import faults_output
    from hybridcheck.targets.faults import choose_faults

    search = SearchOptions(None, seed, schedules, budget or (None if schedules else "60s"), failures).search()
    chosen = choose_faults(names or (), families or ())

    def share(index: int) -> Scorecard:
        with showing(is_quiet=index > 0) as show:
            return score_faults(chosen[index::jobs], search, baselines, show)

    card, *others = in_processes(share, jobs)
    for other in others:
        card.absorb(other)
    card.scores.sort(key=lambda score: [fault.name for fault in chosen].index(score.fault.name))
    finish(card.total, faults_output(card), files)


@app.command(cls=Command, rich_help_panel=OTHER)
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
    from hybridcheck.cli.progress import showing
    from hybridcheck.cli.running import finish
    from hybridcheck.commands.store import Suite
    from hybridcheck.reports.stores import store_output
    from hybridcheck.stores.remote import RemoteStores
    from hybridcheck.stores.strategies import LAYOUTS

    with closing(RemoteStores(name, python, parse_settings(settings))) as stores, showing() as show:
        suite = Suite(stores, failures, show)
        if paths:
            suite.replay(paths)
        else:
            suite.search(fresh_or(seed), schedules, [layout] if layout else LAYOUTS)
    in_engine = RunOptions(python, store=name, settings=[f"store.{text}" for text in settings or ()])
    replay = ["store", name, *RunOptions(python, settings=settings).words()]
    finish(suite.report, store_output(suite, replay, ["verify", *in_engine.words()]), files)


@app.command(cls=Command, rich_help_panel=EXPLAIN)
@partial(with_groups, without=FOR_SERVERS)
def trace(
    *,
    file: Annotated[Path, Argument(help="One request on each line, in Mooncake's format. It may be a .gz.")],
    limit: Annotated[int | None, Option(min=1, help="Replay only this many requests.")] = None,
    family: Annotated[str, Option(help="The kind of model: any family but `server`.")] = "linear_full",
    max_new_tokens: Annotated[int, Option(min=1, max=10_000, help="The most output tokens of a request.")] = 4,
    target: Annotated[str, Option(help="Any target but a live server.")] = "bundled",
    jobs: Annotated[int, Option(min=1, max=256, help="With 2, the modes are replayed side by side.")] = 1,
    options: RunOptions,
    files: ReportOptions,
) -> None:
    """Replay a production trace with the witness, a tiny model whose cache entries can be checked exactly."""
    from hybridcheck.cli.running import Invocation, finish_runs, replay_of, run_jobs, specs_of
    from hybridcheck.commands.mooncake import read_trace
    from hybridcheck.commands.replay import replay_trace

    if options.model_name == "real" or specs_of([target], options)[0].is_server:
        raise UsageError("a trace is replayed only with the witness, so not on a live server or with --model real")
    lines = read_trace(file, limit, max_new_tokens)

    def work(job: Invocation) -> None:
        replay_trace(job.subject, file, lines, family, job.selection, job.report)

    command = ["trace", "--family", family, "--max-new-tokens", str(max_new_tokens), "--limit", str(len(lines))]
    finish_runs(run_jobs([target], options, jobs, work), replay_of([target], options, command), files)


@app.command(cls=Command, rich_help_panel=OTHER)
def serve(
    target: Annotated[str, Argument(help="vllm[:PATH], sglang[:PATH] or lightllm:PATH.")],
    port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 30000,
    family: Annotated[str, Option(help="The kind of model.")] = "linear_full",
    mode: Annotated[Literal["normal", "pd"], Option(help="pd starts two SGLangs behind their router.")] = "normal",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A config key. Repeatable.")
    ] = None,
    python: Python = None,
) -> None:
    """Start an engine's own HTTP server on a CPU, with the witness (a tiny test model) as its model."""
    from hybridcheck.commands.serve import serve
    from hybridcheck.targets.spec import parse_target

    serve(parse_target(target), python, port, family, mode, parse_settings(settings))


@app.command(cls=Command, rich_help_panel=SET_UP)
def init(
    folder: Annotated[Path, Argument(help="The top of your repository.")] = Path(),
    target: Annotated[str | None, Option(help="Default: the engine in that folder, or else bundled.")] = None,
    python: Python = None,
    source: Annotated[
        str | None,
        Option(help="Where CI gets hybridcheck: git+URL@COMMIT, or a wheel's URL. Default: where pip got this one."),
    ] = None,
    gpu: Annotated[bool, Option("--gpu", help="Write only a workflow for a self-hosted runner with a GPU.")] = False,
) -> None:
    """Give a repository a first case, its golden and a CI workflow. Overwrites nothing."""
    from hybridcheck.cli.progress import showing
    from hybridcheck.commands.init import add_gpu_workflow, start_repository

    if gpu:
        typer.echo(add_gpu_workflow(folder, target, source))
        return
    with showing() as show:
        message = start_repository(folder, target, python, source, show)
    typer.echo(message)


@app.command(cls=Command, rich_help_panel=OTHER)
def schema() -> None:
    """Print the JSON Schema of a case, for editors and other tools."""
    from hybridcheck.commands.schema import case_schema

    typer.echo(case_schema(), nl=False)
