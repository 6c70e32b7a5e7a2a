"""The command line. Commands import what they need when they run, so that `--help` does not wait for torch."""

import os
import re
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from hybridcheck.errors import UsageError

if TYPE_CHECKING:
    from hybridcheck.fuzz import Search
    from hybridcheck.results import Report

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
DEFAULT_SCHEDULES = 300
FAILURES = Path(".hybridcheck/failures")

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
TARGETS = "bundled, lightllm:PATH, sglang or module:factory"
TargetName = Annotated[str, Option("--target", help=f"The cache under test: {TARGETS}.")]
Python = Annotated[str | None, Option(help="The interpreter for a target's own code. Default: this one.")]
Model = Annotated[
    Literal["witness", "real"] | None, Option(help="Default: all that the target has; fuzz takes the witness.")
]
Mode = Annotated[Literal["normal", "pd"] | None, Option(help="Default: all that the target has.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Ops = Annotated[Literal["torch", "triton", "interpreted"] | None, Option(help="Default: torch on cpu, triton on cuda.")]
PdProcesses = Annotated[bool, Option("--pd-processes", help="Run PD as two processes, over torch.distributed.")]
STORES = "bundled, ucm, hicache:CLASS or module:factory"
StoreName = Annotated[str, Option(help=f"The engine's storage tier: {STORES}. Its options are --set store.KEY=VALUE.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable.")]
KnownFile = Annotated[Path | None, Option("--known", help="A file of accepted findings, which then fail nothing.")]
JsonFile = Annotated[Path | None, Option("--json", help="Also write the report to this file.")]
Families = Annotated[list[str] | None, Option("--family", help="Repeatable. Default: all that the target has.")]
Seed = Annotated[int | None, Option(help="Default: a fresh one.")]
Schedules = Annotated[int | None, Option(min=1, help=f"For each family. Default: {DEFAULT_SCHEDULES}.")]
Budget = Annotated[str | None, Option(help="Search for this long instead, such as 60s, 5m or 2h.")]
Failures = Annotated[Path, Option(help="Shrunk cases go here, and replay first.")]


class GoldenAction(StrEnum):
    record = "record"
    diff = "diff"


@app.command()
def verify(
    paths: Paths = None,
    target: TargetName = "bundled",
    python: Python = None,
    model: Model = None,
    mode: Mode = None,
    device: Device = "cpu",
    ops: Ops = None,
    pd_processes: PdProcesses = False,
    store: StoreName = "bundled",
    settings: Settings = None,
    known: KnownFile = None,
    json_file: JsonFile = None,
) -> None:
    """Run cases against the reference and their goldens."""
    _run([target], paths or [], None, locals())


@app.command()
def fuzz(
    families: Families = None,
    seed: Seed = None,
    schedules: Schedules = None,
    budget: Budget = None,
    failures: Failures = FAILURES,
    target: TargetName = "bundled",
    python: Python = None,
    model: Model = None,
    mode: Mode = None,
    device: Device = "cpu",
    ops: Ops = None,
    pd_processes: PdProcesses = False,
    store: StoreName = "bundled",
    settings: Settings = None,
    known: KnownFile = None,
    json_file: JsonFile = None,
) -> None:
    """Generate schedules; shrink and save those that fail."""
    _run([target], None, _search(locals()), locals())


@app.command()
def compare(
    a: Annotated[str, Argument(help=f"The baseline: {TARGETS}.")],
    b: Annotated[str, Argument(help="The target that should behave just as it does.")],
    paths: Annotated[list[Path] | None, Argument(help="Default: the bundled cases, then a search.")] = None,
    families: Families = None,
    seed: Seed = None,
    schedules: Schedules = None,
    budget: Budget = None,
    failures: Failures = FAILURES,
    python: Python = None,
    model: Model = None,
    mode: Mode = None,
    device: Device = "cpu",
    ops: Ops = None,
    pd_processes: PdProcesses = False,
    store: StoreName = "bundled",
    settings: Settings = None,
    known: KnownFile = None,
    json_file: JsonFile = None,
) -> None:
    """Run the same cases and generated schedules on two targets. Any difference is a finding."""
    searches = not paths or schedules or budget
    _run([a, b], paths or [], _search(locals()) if searches else None, locals())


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


@app.command()
def store(
    name: Annotated[str, Argument(metavar="STORE", help=f"{STORES}.")],
    paths: Annotated[list[Path] | None, Argument(help="Saved cases to replay. Default: a search.")] = None,
    seed: Seed = None,
    schedules: Annotated[int, Option(min=1, help="How many cases to generate.")] = 200,
    layout: Annotated[
        Literal["page_first", "page_first_direct", "page_first_kv_split"] | None, Option(help="Default: all.")
    ] = None,
    failures: Annotated[Path, Option(help="Shrunk cases go here.")] = Path(".hybridcheck/store-failures"),
    python: Python = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the store.")] = None,
    json_file: JsonFile = None,
) -> None:
    """Check a storage backend's conformance, in a scratch folder."""
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", ".hybridcheck/hypothesis")
    from hybridcheck.documents import write_atomically
    from hybridcheck.reports.stores import render_store_json, render_store_text
    from hybridcheck.stores.remote import RemoteStores
    from hybridcheck.stores.strategies import LAYOUTS
    from hybridcheck.stores.suite import Suite

    with closing(RemoteStores(name, python, dict(map(_setting, settings or ())))) as stores, _progress() as show:
        suite = Suite(stores, failures, show)
        if paths:
            suite.replay(paths)
        else:
            suite.search(
                secrets.randbelow(1_000_000) if seed is None else seed, schedules, [layout] if layout else LAYOUTS
            )
    common = ["--python", python] if python else []
    own, prefixed = (
        [word for text in settings or () for word in ("--set", prefix + text)] for prefix in ("", "store.")
    )
    typer.echo(
        render_store_text(suite.report, ["store", name, *common, *own], ["verify", "--store", name, *common, *prefixed])
    )
    if json_file:
        write_atomically(json_file, render_store_json(suite.report))
    raise typer.Exit(EXIT_STATUS[suite.report.verdict])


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


def _search(options: dict[str, Any]) -> "Search":
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", ".hybridcheck/hypothesis")
    from hybridcheck.fuzz import Search

    return Search(
        secrets.randbelow(1_000_000) if options["seed"] is None else options["seed"],
        tuple(options["families"] or ()),
        options["schedules"] or (None if options["budget"] else DEFAULT_SCHEDULES),
        _seconds(options["budget"]) if options["budget"] else None,
        options["failures"],
    )


def _run(names: list[str], paths: list[Path] | None, search: "Search | None", options: dict[str, Any]) -> None:
    """Runs the cases if `paths` is a list, and then the search if there is one, on one target or on two."""
    from hybridcheck.checker import Checker
    from hybridcheck.comparison import Comparison
    from hybridcheck.fuzz import fuzz
    from hybridcheck.known import load_known
    from hybridcheck.results import Report
    from hybridcheck.targets import EngineOptions, open_target
    from hybridcheck.verify import Selection, verify

    overrides = dict(map(_setting, options["settings"] or ()))
    known = load_known(options["known"]) if options["known"] else []
    store_options = {key.removeprefix("store."): overrides.pop(key) for key in [*overrides] if key.startswith("store.")}
    engine = EngineOptions(options["device"], options["ops"], options["pd_processes"], options["store"], store_options)
    with ExitStack() as stack, _progress() as show:
        first, *others = (stack.enter_context(closing(open_target(name, options["python"], engine))) for name in names)
        checker = Comparison(first, *others) if others else Checker(first)
        selection = Selection(options["model"], options["mode"], overrides, show)
        report = Report(checker.capabilities, known)
        if paths is not None:
            verify(checker, paths, selection, report)
        if search:
            fuzz(checker, search, selection, report)
    _finish(report, _replay(names, options), options["json_file"])


def _finish(report: "Report", replay: list[str], json_file: Path | None) -> None:
    from hybridcheck.documents import write_atomically
    from hybridcheck.reports.json_report import render_json
    from hybridcheck.reports.terminal import render_text

    typer.echo(render_text(report, replay))
    if json_file:
        write_atomically(json_file, render_json(report))
    raise typer.Exit(EXIT_STATUS[report.verdict])


def _replay(names: list[str], options: dict[str, Any]) -> list[str]:
    words = ["compare", *names] if len(names) > 1 else ["verify"]
    defaults = {"target": "bundled", "store": "bundled", "python": None, "device": "cpu", "ops": None, "known": None}
    for name, default in defaults.items():
        if options.get(name, default) != default:
            words += [f"--{name}", str(options[name])]
    words += [word for setting in options["settings"] or () for word in ("--set", setting)]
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
