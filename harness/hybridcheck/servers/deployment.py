"""A deployment: the processes that make a server, as a file or as one command."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from hybridcheck.case import Mode, Strict
from hybridcheck.documents import load_file
from hybridcheck.errors import UsageError, suggest

FORMAT = 1
# {dir}, {port}, {nccl_port}, {prefill.port} and {env.MODEL}. Other braces, such as JSON's, are left alone.
PLACEHOLDER = re.compile(r"\{(dir|env\.\w+|(?:[\w-]+\.)?(?:\w+_)?port)\}")
Label = Annotated[str, Meta(pattern=r"^[A-Za-z][\w-]{0,39}\Z")]  # it names a log file


class Process(Strict, frozen=True, kw_only=True):
    name: Label
    command: str  # split as a shell would, and run without one
    env: dict[str, str] = field(default_factory=dict)
    ready: Annotated[str, Meta(pattern="^/")] = "/health"  # the next one starts when this answers 200 on {port}


class Deployment(Strict, frozen=True, kw_only=True):
    format: int
    processes: Annotated[tuple[Process, ...], Meta(min_length=1, max_length=64)]
    entry: Label | None = None  # the process that takes requests. The last, if left out
    ready: Annotated[str, Meta(pattern="^/")] | None = None  # asked of the entry once all have started
    api: str | None = None
    mode: Mode | None = None
    start_seconds: Annotated[int, Meta(ge=1)] = 1800

    def __post_init__(self) -> None:
        names = [process.name for process in self.processes]
        if len(set(names)) < len(names):
            raise ValueError("two processes have one name; give each its own")
        for name in {self.entry_name, *(name for process in self.processes for name in _named_by(process))} - {*names}:
            raise ValueError(f"there is no process `{name}`; {suggest(name, names)}")
        for process in self.processes:
            if not {"port", f"{process.name}.port"} & set(_placeholders(process)):
                raise ValueError(f"`{process.name}` is never told its port; put {{port}} in its command")
            if not shlex.split(process.command):
                raise ValueError(f"the command of `{process.name}` is empty; write one")

    @property
    def entry_name(self) -> str:
        return self.entry or self.processes[-1].name


def load_deployment(text: str) -> Deployment:
    """`text` is a file's path if it is one word that ends as a case file would, and otherwise a command."""
    if text.lower().endswith((".yaml", ".yml", ".json")) and ("{port}" not in text or Path(text).is_file()):
        deployment = load_file(Path(text), Deployment, FORMAT)
    else:
        try:
            deployment = Deployment(format=FORMAT, processes=(Process(name="server", command=text),))
        except ValueError as error:
            raise UsageError(f"--launch cannot be used: {error}") from None
    for name in (name for process in deployment.processes for name in _placeholders(process)):
        if name.startswith("env.") and name.removeprefix("env.") not in os.environ:
            raise UsageError(f"the deployment uses {{{name}}}; set {name.removeprefix('env.')} in the environment")
    return deployment


def _placeholders(process: Process) -> list[str]:
    return PLACEHOLDER.findall(" ".join([process.command, *process.env.values()]))


def _named_by(process: Process) -> list[str]:
    return [name.partition(".")[0] for name in _placeholders(process) if "." in name and not name.startswith("env.")]
