"""The command line. Commands import what they need when they run, so that `--help` does not wait for torch."""

import os
import re
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from hybridcheck.errors import UsageError

if TYPE_CHECKING:
    from hybridcheck.results import Report
    from hybridcheck.target import Target
    from hybridcheck.verify import Selection

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
DEFAULT_SCHEDULES = 300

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
TargetName = Annotated[str, Option("--target", help="The cache under test: bundled.")]
Model = Annotated[
    Literal["witness", "real"] | None, Option(help="Default: all that the target has; fuzz takes the witness.")
]
Mode = Annotated[Literal["normal", "pd"] | None, Option(help="Default: all that the target has.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Ops = Annotated[Literal["torch", "triton", "interpreted"] | None, Option(help="Default: torch on cpu, triton on cuda.")]
PdProcesses = Annotated[bool, Option("--pd-processes", help="Run PD as two processes, over torch.distributed.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable.")]
JsonFile = Annotated[Path | None, Option("--json", help="Also write the report to this file.")]


class GoldenAction(StrEnum):
    record = "record"
    diff = "diff"


@app.command()
def verify(
    paths: Paths = None,
    target: TargetName = "bundled",
    model: Model = None,
    mode: Mode = None,
    device: Device = "cpu",
    ops: Ops = None,
    pd_processes: PdProcesses = False,
    settings: Settings = None,
    json_file: JsonFile = None,
) -> None:
    """Run cases against the reference and their goldens."""
    from hybridcheck.verify import verify

    _run(lambda cache, selection: verify(cache, paths or [], selection), **locals())


@app.command()
def fuzz(
    family: Annotated[list[str] | None, Option(help="Repeatable. Default: all that the target has.")] = None,
    seed: Annotated[int | None, Option(help="Default: a fresh one.")] = None,
    schedules: Annotated[int | None, Option(min=1, help=f"For each family. Default: {DEFAULT_SCHEDULES}.")] = None,
    budget: Annotated[str | None, Option(help="Search for this long instead, such as 60s, 5m or 2h.")] = None,
    failures: Annotated[Path, Option(help="Shrunk cases go here, and replay first.")] = Path(".hybridcheck/failures"),
    target: TargetName = "bundled",
    model: Model = None,
    mode: Mode = None,
    device: Device = "cpu",
    ops: Ops = None,
    pd_processes: PdProcesses = False,
    settings: Settings = None,
    json_file: JsonFile = None,
) -> None:
    """Generate schedules; shrink and save those that fail."""
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", ".hybridcheck/hypothesis")
    from hybridcheck.fuzz import Search, fuzz

    search = Search(
        secrets.randbelow(1_000_000) if seed is None else seed,
        tuple(family or ()),
        schedules or (None if budget else DEFAULT_SCHEDULES),
        _seconds(budget) if budget else None,
        failures,
    )
    _run(lambda cache, selection: fuzz(cache, search, selection), **locals())


@app.command()
def golden(action: GoldenAction, paths: Paths = None) -> None:
    """Record the reference's tokens as goldens, or show what recording would change."""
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


def main() -> None:
    # The models are tiny, so more threads only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        app()
    except UsageError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        typer.echo("error: hybridcheck itself failed, which says nothing about the target; please report it", err=True)
        sys.exit(2)


def _run(command: Callable[["Target", "Selection"], "Report"], **options: Any) -> None:
    from hybridcheck.documents import write_atomically
    from hybridcheck.reports.json_report import render_json
    from hybridcheck.reports.terminal import render_text
    from hybridcheck.targets.bundled import Bundled
    from hybridcheck.verify import Selection

    if options["target"] != "bundled":
        raise UsageError(f"--target {options['target']} is not known; use bundled")
    overrides = dict(map(_setting, options["settings"] or ()))
    with closing(Bundled(options["device"], options["ops"], options["pd_processes"])) as target, _progress() as show:
        report = command(target, Selection(options["model"], options["mode"], overrides, show))
    typer.echo(render_text(report, _replay_options(options)))
    if options["json_file"]:
        write_atomically(options["json_file"], render_json(report))
    raise typer.Exit(EXIT_STATUS[report.verdict])


def _replay_options(options: dict[str, Any]) -> list[str]:
    words = [word for setting in options["settings"] or () for word in ("--set", setting)]
    for name, default in (("target", "bundled"), ("device", "cpu"), ("ops", None)):
        if options[name] != default:
            words += [f"--{name}", options[name]]
    return words + ["--pd-processes"] * options["pd_processes"]


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A line that says what is running. It shows only on a terminal, and leaves nothing behind."""
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as status:
        yield lambda message: status.update(Text(message))


def _setting(text: str) -> tuple[str, Any]:
    import yaml

    key, equals, value = text.partition("=")
    try:
        if key and equals:
            return key, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise UsageError(f"--set {text} cannot be read; write KEY=VALUE, such as host_pages=8")


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text)
    if not found or not float(found[1]):
        raise UsageError(f"--budget {text} is not a length of time; write it like 60s, 5m or 2h")
    return float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[found[2]]
