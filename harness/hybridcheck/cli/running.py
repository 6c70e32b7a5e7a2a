"""What the commands do around their work: open targets, show progress, and write reports."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from hybridcheck.checker import Checker
from hybridcheck.cli.options import ReportOptions, RunOptions, parse_settings
from hybridcheck.comparison import Comparison
from hybridcheck.documents import write_atomically
from hybridcheck.known import load_known
from hybridcheck.reports.ci import render_junit, render_summary
from hybridcheck.reports.html import render_html
from hybridcheck.reports.output import Output
from hybridcheck.reports.runs import runs_output
from hybridcheck.results import Report
from hybridcheck.targets import EngineOptions, open_target
from hybridcheck.verify import Selection

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Job:
    checker: Checker
    selection: Selection
    report: Report
    replay: list[str]

    def output(self) -> Output:
        return runs_output(self.report, self.replay)


@contextmanager
def open_job(names: list[str], options: RunOptions) -> Iterator[Job]:
    """On one target, or on two that are compared."""
    overrides = parse_settings(options.settings)
    known = load_known(options.known) if options.known else []
    store_options = {key.removeprefix("store."): overrides.pop(key) for key in [*overrides] if key.startswith("store.")}
    engine = EngineOptions(options.device, options.ops, options.pd_processes, options.store, store_options)
    with ExitStack() as stack, progress() as show:
        first, *others = (stack.enter_context(closing(open_target(name, options.python, engine))) for name in names)
        checker = Comparison(first, *others) if others else Checker(first)
        command = ["compare", *names] if others else ["verify", *["--target", names[0]] * (names[0] != "bundled")]
        selection = Selection(options.model, options.mode, overrides, show)
        yield Job(checker, selection, Report(checker.capabilities, known), command + options.words())


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A line that says what is running. It shows only on a terminal, and leaves nothing behind."""
    with Console(stderr=True).status("starting") as status:
        yield lambda message: status.update(Text(message))


def finish(output: Output, files: ReportOptions) -> NoReturn:
    typer.echo(output.text)
    renderers = {
        files.json_file: lambda output: output.json,
        files.junit_file: render_junit,
        files.html_file: render_html,
    }
    for path, render in renderers.items():
        if path:
            write_atomically(path, render(output))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(render_summary(output))
    raise typer.Exit(EXIT_STATUS[output.verdict])
