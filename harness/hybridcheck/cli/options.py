"""The options that commands share, in groups. They mean the same wherever they appear."""

import inspect
import os
import re
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from hybridcheck.core.errors import UsageError
from hybridcheck.core.jobs import Flag

if TYPE_CHECKING:
    from hybridcheck.commands.fuzz import Search
    from hybridcheck.targets.project import Project

DEFAULT_SCHEDULES = 300
TARGETS = "bundled, fault:NAME, lightllm:PATH, sglang[:PATH], vllm[:PATH], module:factory, a URL or launch:COMMAND"
MODELS = (
    "witness is a tiny model whose cache entries can be checked exactly, and real has real layers. "
    "FOLDER is a checkpoint, for an engine's own server. Default: all that the target has; a search uses witness."
)
STORES = "bundled, ucm, hicache:CLASS or module:factory"

TargetName = Annotated[
    str | None, Option("--target", help=f"The cache under test: {TARGETS}. Default: hybridcheck.yaml's, or bundled.")
]
Python = Annotated[
    str | None, Option(help="The Python that has the engine or your adapter installed. Default: this one.")
]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable.")]
Seed = Annotated[int | None, Option(help="Default: 0 in `check`, and elsewhere a random one.")]
Jobs = Annotated[int, Option(min=1, max=256, help="Processes to share the work, and the GPUs, between.")]
Known = Annotated[Path | None, Option(help="A file of known defects, which do not fail the run.")]
Failures = Annotated[Path, Option(help="Failing cases are saved here.")]
FAILURES = Path(".hybridcheck/failures")
CORPUS = Path(".hybridcheck/corpus")
BASE_RUNS = Path(".hybridcheck/base")
FOR_SERVERS = ("launch", "api", "golden", "timeout", "allow_flush", "near_ties_pass", "text", "log", "context_tokens")
FOR_THE_ENGINE = ("device", "ops", "pd_processes", "store")
NOT_FOR_SERVERS = ("python", *FOR_THE_ENGINE, "settings", "no_policy")


def _for_servers(text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Live servers", **more)


@dataclass(frozen=True)
class RunOptions:
    python: Python = None
    model: Annotated[str | None, Option(metavar="witness|real|FOLDER", help=MODELS)] = None
    mode: Annotated[Literal["normal", "pd"] | None, Option(help="pd is disaggregated prefill. Default: both.")] = None
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu"
    ops: Annotated[
        Literal["torch", "triton", "interpreted"] | None, Option(help="Default: torch on cpu, triton on cuda.")
    ] = None
    pd_processes: Annotated[bool, Option("--pd-processes", help="Run PD as two processes, over torch.distributed.")] = (
        False
    )
    store: Annotated[
        str, Option(help=f"The engine's storage tier: {STORES}. Its options are --set store.KEY=VALUE.")
    ] = "bundled"
    settings: Settings = None
    known: Known = None
    no_policy: Annotated[
        bool, Option("--no-policy", help="Check only the rules for any cache, not the exact caching policy.")
    ] = False
    launch: Annotated[
        str | None, _for_servers("Start the server: a command with {port} and {dir}, or a deployment file.")
    ] = None
    api: Annotated[str | None, _for_servers("lightllm, sglang, vllm or llama-server. Default: ask the server.")] = None
    golden: Annotated[
        Path | None, _for_servers("The server's golden. Default: server-golden.json, if it is there.")
    ] = None
    timeout: Annotated[float, _for_servers("The seconds after which a request has hung.", min=0.001)] = 120
    allow_flush: Annotated[
        bool,
        _for_servers("Let a server that was not started here be flushed, and its slots restored.", "--allow-flush"),
    ] = False
    near_ties_pass: Annotated[
        bool, _for_servers("Let a token flip pass if it is within the noise.", "--near-ties-pass")
    ] = False
    text: Annotated[bool, _for_servers("Send text, so that a golden suits LightLLM's PD master too.", "--text")] = False
    log: Annotated[list[Path] | None, _for_servers("LightLLM's logs, for its hits by tier. Repeatable.")] = None
    context_tokens: Annotated[
        int | None, _for_servers("The longest request, if a router does not say it, or to stay below it.", min=64)
    ] = None

    def __post_init__(self) -> None:
        if self.checkpoint and not (self.checkpoint / "config.json").is_file():
            raise UsageError(f"--model {self.model} has no config.json; give witness, real, or a checkpoint's folder")

    @property
    def checkpoint(self) -> Path | None:
        return None if self.model is None or self.model in ("witness", "real") else Path(self.model)

    @property
    def model_name(self) -> Literal["witness", "real"] | None:
        if self.model is None:
            return None
        return "witness" if self.model == "witness" else "real"

    def words(self) -> list[str]:
        """As they would be typed, less the defaults, the mode, and a model that is not a checkpoint."""
        words = [word for setting in self.settings or () for word in ("--set", setting)]
        words += [word for path in self.log or () for word in ("--log", str(path))]
        words += ["--model", str(self.checkpoint)] if self.checkpoint else []
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default and field.name not in ("settings", "log", "model", "mode"):
                words.append(f"--{field.name.replace('_', '-')}")
                if value is not True:
                    words.append(str(value))
        return words

    def from_anywhere(self) -> list[str]:
        """All of them, for a command that runs in another folder."""
        python = str(Path(self.python).absolute()) if self.python and os.sep in self.python else self.python
        words = replace(self, python=python, known=self.known and self.known.absolute(), model=None).words()
        model = self.checkpoint.absolute() if self.checkpoint else self.model
        if model:
            words += ["--model", str(model)]
        if self.mode:
            words += ["--mode", self.mode]
        return words


@dataclass(frozen=True)
class SearchOptions:
    families: Annotated[list[str] | None, Option("--family", help="A kind of model. Repeatable. Default: all.")] = None
    seed: Seed = None
    schedules: Annotated[
        int | None,
        Option(
            min=1, help=f"How many to generate for each family. Default: {DEFAULT_SCHEDULES}; for check, 100 in all."
        ),
    ] = None
    budget: Annotated[str | None, Option(help="Search for this long, such as 60s, 5m or 2h, and no longer.")] = None
    failures: Annotated[Path, Option(help="Failing schedules are saved here, and run again next time.")] = FAILURES
    stop_at_first: Annotated[bool, Option("--stop-at-first", help="End the search at its first new failure.")] = False
    guide: Annotated[bool, Option(help="Guide the search by branch coverage of the target's code.")] = True

    def search(self) -> "Search":
        from hybridcheck.commands.fuzz import Search
        from hybridcheck.core.documents import check_writable

        check_writable(self.failures / "case.yaml")
        num_schedules = self.schedules or (None if self.budget else DEFAULT_SCHEDULES)
        budget_seconds = parse_seconds(self.budget) if self.budget else None
        seed, found_one = fresh_or(self.seed), Flag() if self.stop_at_first else None
        search = Search(seed, tuple(self.families or ()), num_schedules, budget_seconds, self.failures, True, found_one)
        # A seed repeats a search only if nothing is carried over.
        return replace(search, is_guided=self.guide, corpus=CORPUS, resumes=self.seed is None)


@dataclass(frozen=True)
class ReportOptions:
    json_file: Annotated[Path | None, Option("--json", help="Also write the report as JSON.")] = None
    junit_file: Annotated[Path | None, Option("--junit", help="Also write it as JUnit XML.")] = None
    html_file: Annotated[Path | None, Option("--html", help="Also write it as one self-contained page.")] = None

    def __post_init__(self) -> None:
        """A path that cannot be written is refused before the run, whose report it would lose."""
        from hybridcheck.core.documents import check_writable

        paths = [path for path in (self.json_file, self.junit_file, self.html_file) if path]
        if len(set(paths)) < len(paths):
            raise UsageError("two reports would go to one file; give --json, --junit and --html a path each")
        for path in paths:
            check_writable(path)


def with_groups(command: Callable[..., None], without: tuple[str, ...] = ()) -> Callable[..., None]:
    """Shows each parameter that is a group as its fields, which is what Typer reads. Those `without` keep defaults."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def call(**values: Any) -> None:
        made = {
            name: group(*(values.pop(field.name, field.default) for field in fields(group)))
            for name, group in groups.items()
        }
        command(**values, **made)

    spread = [p for name, p in parameters.items() if name not in groups]
    spread += [
        p for group in groups.values() for p in inspect.signature(group).parameters.values() if p.name not in without
    ]
    vars(call)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in spread])
    call.__annotations__ = {p.name: p.annotation for p in spread}
    return call


def as_in_project(
    project: "Project", target: str | None, options: RunOptions, search: SearchOptions
) -> tuple[str | None, RunOptions, SearchOptions]:
    """With the defaults that hybridcheck.yaml gives, unless another target than its own is named."""
    if not project.target or target not in (None, project.target) or options.launch:
        return target, options, search
    given = parse_settings(options.settings)
    settings = [f"{key}={_flow(value)}" for key, value in (project.overrides or {}).items() if key not in given]
    options = replace(options, settings=[*settings, *(options.settings or ())] or None)
    return project.target, options, replace(search, families=search.families or project.families)


def as_here(
    target: str | None, options: RunOptions, search: SearchOptions | None = None
) -> tuple[str, RunOptions, SearchOptions]:
    """For a command that is run in the folder of a hybridcheck.yaml, or in one that has none."""
    from hybridcheck.commands.connector_repository import import_from
    from hybridcheck.targets.project import load_project

    target, options, search = as_in_project(project := load_project(Path()), target, options, search or SearchOptions())
    if target == project.target:
        import_from(Path(), project.overrides or {})
    return target or "bundled", options, search


def _flow(value: object) -> str:
    import yaml

    return yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize).strip()[1:-1]


def fresh_or(seed: int | None) -> int:
    return secrets.randbelow(1_000_000) if seed is None else seed


def parse_settings(texts: list[str] | None) -> dict[str, Any]:
    import yaml

    settings = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if key in settings:
            raise UsageError(f"--set gives {key} twice; keep one")
        try:
            settings[key] = yaml.safe_load(value)
        except (yaml.YAMLError, ValueError):
            equals = ""
        if not (key and equals):
            raise UsageError(f"--set {text} cannot be read; write KEY=VALUE, such as host_pages=8")
    return settings


def parse_seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text)
    if not found or not float(found[1]):
        raise UsageError(f"--budget {text} is not a length of time; write it like 60s, 5m or 2h")
    return float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[found[2]]
