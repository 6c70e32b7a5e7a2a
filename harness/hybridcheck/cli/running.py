"""What the commands do around their work: open targets, show progress, and write reports."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import NoReturn, TypeVar

import typer

from hybridcheck.cli.options import FOR_SERVERS, NOT_FOR_SERVERS, ReportOptions, RunOptions, parse_settings
from hybridcheck.cli.progress import show_first_failure, showing
from hybridcheck.commands.opening import Setup, open_subject
from hybridcheck.commands.sides import Sides
from hybridcheck.core.documents import write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.core.jobs import Turns, in_processes, take_a_gpu
from hybridcheck.core.progress import Progress
from hybridcheck.reports.ci import render_junit, render_summary
from hybridcheck.reports.html import render_html
from hybridcheck.reports.output import Output, Replay, error_text, printable
from hybridcheck.reports.runs import runs_output
from hybridcheck.servers.options import ServerOptions
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.results import Report
from hybridcheck.targets import EngineOptions
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.project import known_file
from hybridcheck.targets.spec import BUNDLED, TargetSpec, launched, parse_target
from hybridcheck.targets.templates import sharing

T = TypeVar("T")
EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
STORE_PREFIX = "store."


@dataclass(frozen=True)
class Invocation:
    subject: Subject
    selection: Selection
    report: Report


def specs_of(names: list[str], options: RunOptions) -> list[TargetSpec]:
    specs = [*map(parse_target, names)]
    if options.launch and specs != [BUNDLED]:
        raise UsageError("--launch is the target, so name no other; to compare, write each side as launch:COMMAND")
    return [launched(options.launch)] if options.launch else specs


def replay_of(names: list[str], options: RunOptions, command: Sequence[str] = ("verify",)) -> Replay:
    if len(names) > 1:
        named = ["compare", *names]
    elif names == [str(BUNDLED)]:
        named = [*command]
    else:
        named = [*command, "--target", names[0]]
    settings = options.settings or []
    own = [text for text in settings if text.startswith(STORE_PREFIX)]
    config = [text for text in settings if text not in own]
    words, findings = named + replace(options, settings=own).words(), parse_target(names[-1]).kind.findings
    return Replay(words, RunOptions(settings=config).words(), findings=findings)


@contextmanager
def invoke(
    specs: list[TargetSpec],
    options: RunOptions,
    records: bool = False,
    is_quiet: bool = False,
    sides: Sides | None = None,
    progress: Progress | None = None,
) -> Iterator[Invocation]:
    """On one target, or on two that are compared. `records` is for a server's golden."""
    if all(spec.is_server for spec in specs):
        _refuse(options, NOT_FOR_SERVERS, "does not reach a live server; give the server its own options")
    elif not any(spec.is_server for spec in specs):
        _refuse(options, FOR_SERVERS, "is for a live server; name one with --target URL or --launch")
    if options.checkpoint:
        _refuse(options, ("settings",), "does not reach the server of a checkpoint of yours; drop it")
    overrides = parse_settings(options.settings)
    store = {key.removeprefix(STORE_PREFIX): overrides.pop(key) for key in [*overrides] if key.startswith(STORE_PREFIX)}
    if sides and sides.known is not None:
        known = sides.known
    else:
        known = load_known(path) if (path := options.known or known_file(specs)) else []
    engine = EngineOptions(options.device, options.ops, options.pd_processes, options.store, store)
    server = ServerOptions(
        options.api,
        options.mode,
        options.timeout,
        options.allow_flush,
        options.near_ties_pass,
        options.text,
        tuple(options.log or ()),
        options.context_tokens,
    )
    progress = progress or Progress()
    with showing(progress, is_quiet) as show:
        setup = Setup(options.python, engine, not options.no_policy, server, options.golden, records, show)
        setup = replace(setup, model=options.model_name, checkpoint=options.checkpoint)
        if sides:
            setup = replace(setup, child_options=sides.child_options, purpose=sides.purpose, overrides=overrides)
            setup = replace(setup, base_runs=sides.base_runs, is_tentative=sides.is_tentative)
        with open_subject(specs, setup) as subject, _seldom_collecting():
            reach = replace(sides.reach.fresh(), replaced=subject.capabilities.replaced) if sides else None
            report = Report(subject.capabilities, known, reach=reach)
            yield Invocation(subject, Selection(options.model_name, options.mode, overrides, show, progress), report)
            subject.conclude(report)


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A run makes millions of short-lived objects, and each full collection would go through all of torch's too."""
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.unfreeze()


def run_jobs(
    names: list[str],
    options: RunOptions,
    num_jobs: int,
    work: Callable[[Invocation], None],
    sides: Sides | None = None,
) -> Report:
    """`work` does its job's share, and the reports are merged."""
    specs = specs_of(names, options)
    if num_jobs > 1 and any(spec.is_server and not spec.launch for spec in specs):
        raise UsageError("jobs would evict each other's prompts on one server; drop --jobs, or use --launch")
    if num_jobs > 1 and BUNDLED in specs:
        import hybridcheck.targets.bundled  # noqa: F401 (once, before the fork)

    turns = Turns()

    def play(job: Invocation) -> Report:
        work(replace(job, selection=replace(job.selection, turns=turns)))
        return job.report

    with importing_once(specs, options, sides):
        report, *others = in_jobs(specs, options, num_jobs, play, sides, shares_gpus=options.device == "cuda")
    for other in others:
        report.absorb(other)
    if others:  # whichever job played them
        report.results.sort(key=lambda result: (result.is_from_search, str(result.file)))
        report.skipped.sort()
    return report


def in_jobs(
    specs: list[TargetSpec],
    options: RunOptions,
    num_jobs: int,
    play: Callable[[Invocation], T],
    sides: Sides | None,
    shares_gpus: bool = False,
) -> list[T]:
    """Each job opens its own targets. Only the first shows its progress."""
    progress = Progress(show_first_failure)

    def share(index: int) -> T:
        if num_jobs > 1 and shares_gpus:
            take_a_gpu(index)
        with invoke(specs, options, False, index > 0, sides, progress) as job:
            return play(replace(job, selection=replace(job.selection, job=index, num_jobs=num_jobs)))

    return in_processes(share, num_jobs)


@contextmanager
def importing_once(specs: list[TargetSpec], options: RunOptions, sides: Sides | None) -> Iterator[None]:
    """Starts to import each engine, for all the jobs that follow. The real model's server imports for itself."""
    with ExitStack() as stack:
        for spec, own in zip(specs, sides.child_options if sides else repeat(ChildOptions()), strict=False):
            if options.model_name != "real":
                stack.enter_context(sharing(spec, options.python or sys.executable, own))
        yield


def _refuse(options: RunOptions, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(RunOptions(), name):
            raise UsageError(f"--{'set' if name == 'settings' else name.replace('_', '-')} {reason}")


def finish_runs(report: Report, replay: Replay, files: ReportOptions, error_fails: bool = False) -> NoReturn:
    finish(report, runs_output(report, replay), files, error_fails)


def finish(report: Report, output: Output, files: ReportOptions, error_fails: bool = False) -> NoReturn:
    """An error that came after a finding comes after its report too."""
    report.raise_unless_failed()
    with suppress(OSError):  # the terminal may have gone, and the files are then all that is left
        typer.echo(output.text)
        if report.error:
            typer.echo(error_text(report.error), err=True)
    renderers = {
        files.json_file: lambda output: output.document.encode(),
        files.junit_file: render_junit,
        files.html_file: render_html,
    }
    for path, render in renderers.items():
        if path:
            write_atomically(path, render(output))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(render_summary(output))
        except OSError as error:  # nobody asked for it, and a container often cannot reach it
            typer.echo(printable([f"warning: no step summary was written to {summary} ({error.strerror})"]), err=True)
    raise typer.Exit(2 if report.error and error_fails else EXIT_STATUS[output.verdict])
