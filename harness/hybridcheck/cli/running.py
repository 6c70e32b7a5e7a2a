"""What the commands do around their work: open targets, show progress, and write reports."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from hybridcheck.cli.options import FOR_SERVERS, NOT_FOR_SERVERS, ReportOptions, RunOptions, parse_settings
from hybridcheck.commands.verify import Selection
from hybridcheck.core.documents import check_writable, write_atomically
from hybridcheck.core.errors import UsageError, redact
from hybridcheck.core.jobs import in_processes, take_a_gpu
from hybridcheck.reports.ci import render_junit, render_summary
from hybridcheck.reports.html import render_html
from hybridcheck.reports.output import Output, printable
from hybridcheck.reports.runs import runs_output
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import EngineOptions, open_target

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
LOG_SECONDS = 60


@dataclass(frozen=True)
class Invocation:
    checker: SingleTarget
    selection: Selection
    report: Report
    replay: list[str]

    def output(self) -> Output:
        return runs_output(self.report, self.replay)


@contextmanager
def invoke(
    names: list[str], options: RunOptions, records: bool = False, is_quiet: bool = False
) -> Iterator[Invocation]:
    """On one target, or on two that are compared. `records` is for a server's golden."""
    command = ["compare", *names] if len(names) > 1 else ["verify", *["--target", names[0]] * (names != ["bundled"])]
    if options.launch and names != ["bundled"]:
        raise UsageError("--launch is the target, so name no other; to compare, write each side as launch:COMMAND")
    names = [f"launch:{options.launch}"] if options.launch else names
    overrides = parse_settings(options.settings)
    known = load_known(options.known) if options.known else []
    with ExitStack() as stack, progress(is_quiet) as show:
        if any(map(is_server, names)):
            checker = _open_servers(names, options, records, stack, show)
        else:
            checker = _open_targets(names, options, overrides, stack)
        # A run makes millions of short-lived objects, and each full collection would go through all of torch's too.
        gc.freeze()
        gc.set_threshold(50_000)
        stack.callback(gc.unfreeze)
        report = Report(checker.capabilities, known)
        yield Invocation(
            checker, Selection(options.model, options.mode, overrides, show), report, command + options.words()
        )
        checker.conclude(report)


def run_jobs(names: list[str], options: RunOptions, num_jobs: int, work: Callable[[Invocation], None]) -> Output:
    """`work` does its job's share, and the reports are merged."""
    if num_jobs > 1 and any(name.startswith("http") for name in names):
        raise UsageError("jobs would evict each other's prompts on one server; drop --jobs, or use --launch")
    if num_jobs > 1 and "bundled" in names:
        import hybridcheck.targets.bundled  # noqa: F401 (once, before the fork)

    def share(index: int) -> tuple[Report, list[str]]:
        if num_jobs > 1 and options.device == "cuda":
            take_a_gpu(index)
        with invoke(names, options, is_quiet=index > 0) as job:
            work(replace(job, selection=replace(job.selection, job=index, num_jobs=num_jobs)))
        return job.report, job.replay

    (report, replay), *others = in_processes(share, num_jobs)
    for other, _ in others:
        report.absorb(other)
    return runs_output(report, replay)


def is_server(name: str) -> bool:
    return name.startswith(("http://", "https://", "launch:"))


def _open_targets(names: list[str], options: RunOptions, overrides: dict[str, Any], stack: ExitStack) -> SingleTarget:
    _refuse(options, FOR_SERVERS, "is for a live server; name one with --target URL or --launch")
    store_options = {key.removeprefix("store."): overrides.pop(key) for key in [*overrides] if key.startswith("store.")}
    engine = EngineOptions(options.device, options.ops, options.pd_processes, options.store, store_options)
    first, *others = (stack.enter_context(closing(open_target(name, options.python, engine))) for name in names)
    return Comparison(first, *others) if others else SingleTarget(first)


def _open_servers(
    names: list[str], options: RunOptions, records: bool, stack: ExitStack, show: Callable[[str], None]
) -> SingleTarget:
    from hybridcheck.servers.checker import ServerComparison, SingleServer
    from hybridcheck.servers.golden import DEFAULT_PATH, read_golden
    from hybridcheck.servers.recording import Recorder
    from hybridcheck.servers.server import Server, ServerOptions

    if not all(map(is_server, names)):
        raise UsageError("a live server has its own model, so it can be compared only with another server")
    _refuse(options, NOT_FOR_SERVERS, "does not reach a live server; give the server its own options")
    if options.golden and len(names) > 1:
        raise UsageError("`compare` holds B to A, not to a golden; drop --golden, or use `verify`")
    path = options.golden or DEFAULT_PATH
    if len(names) == 1 and (path.exists() or (options.golden and not records)):
        read_golden(path)  # before a server that may take minutes to start
    if records:
        check_writable(path)
    how = ServerOptions(
        options.api,
        options.mode,
        options.timeout,
        options.allow_flush,
        options.near_ties_pass,
        options.text,
        tuple(options.log or ()),
    )
    first, *others = (stack.enter_context(closing(Server(name, how, show))) for name in names)
    if others:
        return ServerComparison(first, *others)
    return Recorder(first, path) if records else SingleServer(first, path if options.golden or path.exists() else None)


def _refuse(options: RunOptions, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(RunOptions(), name):
            raise UsageError(f"--{'set' if name == 'settings' else name.replace('_', '-')} {reason}")


@contextmanager
def progress(is_quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Says what is running: on a terminal in a line that leaves nothing behind, and in a log once a minute."""
    console, last_logged = Console(stderr=True, quiet=is_quiet), time.monotonic()

    def show(message: str) -> None:
        nonlocal last_logged
        if console.is_terminal:
            status.update(Text(printable([message])))
        elif time.monotonic() > last_logged + LOG_SECONDS:
            last_logged = time.monotonic()
            console.out(printable([redact(message)]), highlight=False)

    with console.status("starting") as status:
        yield show


def finish(output: Output, files: ReportOptions) -> NoReturn:
    typer.echo(redact(output.text))
    renderers = {
        files.json_file: lambda output: output.json,
        files.junit_file: render_junit,
        files.html_file: render_html,
    }
    for path, render in renderers.items():
        if path:
            write_atomically(path, redact(render(output)))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(redact(render_summary(output)))
    raise typer.Exit(EXIT_STATUS[output.verdict])
