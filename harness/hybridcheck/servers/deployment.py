"""A deployment: the processes that make a server, as a file or as one command."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from hybridcheck.core.documents import load_file
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.schedule.case import Mode, Strict
from hybridcheck.servers.options import LEAST_CONTEXT_TOKENS, is_loopback

FORMAT = 1
MAX_START_SECONDS = 86_400
# Any name in braces, so that a misspelt one is refused. JSON's braces, a shell's ${NAME} and {{name}} are left alone.
PLACEHOLDER = re.compile(r"(?<![${])\{(\w[\w.-]*)\}")
LOOPBACK = "127.0.0.1"
OWN_PORT = re.compile(r"(\w+_)?port")


class Process(Strict, frozen=True, kw_only=True):
    name: str
    command: str  # split as a shell would, and run without one
    env: dict[str, str] = field(default_factory=dict)
    ready: str = "/health"  # the next one starts when this answers 200 on {port}
    host: str = LOOPBACK  # where it listens. Some servers refuse the usual address

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w-]{0,39}", self.name):
            raise ValueError(f"{self.name!r} cannot name a log file; use up to 40 letters, digits, `_` and `-`")
        if any("=" in key for key in self.env) or "\0" in "".join([self.command, *self.env, *self.env.values()]):
            raise ValueError("a process cannot be given a NUL, or a variable with `=` in its name; remove it")
        try:
            shlex.split(self.command)
        except ValueError:
            raise ValueError("the command has an open quote or ends in a backslash; correct it") from None
        if not self.command.strip():
            raise ValueError("the command is empty; write one")
        if not {"port", f"{self.name}.port"} & set(self.placeholders):
            raise ValueError(f"`{self.name}` is never told its port; put {{port}} in its command")
        _check_route(self.ready)
        if not (is_loopback(self.host) and self.host.startswith("127.")):
            raise ValueError(f"`host` is {self.host!r}; use a loopback address, such as 127.0.0.2")

    @property
    def placeholders(self) -> list[str]:
        return PLACEHOLDER.findall(" ".join([self.command, *self.env.values()]))


class Deployment(Strict, frozen=True, kw_only=True):
    format: int
    processes: Annotated[tuple[Process, ...], Meta(min_length=1, max_length=64)]
    entry: str | None = None  # the process that takes requests. The last, if left out
    ready: str | None = None  # asked of the entry once all have started
    api: Literal["lightllm", "sglang", "vllm", "llama-server"] | None = None
    mode: Mode | None = None
    start_seconds: Annotated[int, Meta(ge=1, le=MAX_START_SECONDS)] = 1800
    context_tokens: Annotated[int, Meta(ge=LEAST_CONTEXT_TOKENS)] | None = None  # where a router does not say it

    def __post_init__(self) -> None:
        names = [process.name for process in self.processes]
        if len(set(names)) < len(names):
            raise ValueError("two processes have one name; give each its own")
        if self.entry_name not in names:
            raise ValueError(f"there is no process `{self.entry_name}`; {suggest(self.entry_name, names)}")
        if self.ready is not None:
            _check_route(self.ready)
        known = {"dir", "port", "host", *(f"{name}.{what}" for name in names for what in ("port", "host"))}
        for process in self.processes:
            for port in filter(OWN_PORT.fullmatch, process.placeholders):
                known |= {port, f"{process.name}.{port}"}
        for name in self.placeholders:
            if name not in known and not name.startswith("env."):
                raise ValueError(f"{{{name}}} stands for nothing; {suggest(name, known)}")

    @property
    def entry_name(self) -> str:
        return self.processes[-1].name if self.entry is None else self.entry

    @property
    def placeholders(self) -> list[str]:
        return [name for process in self.processes for name in process.placeholders]


def load_deployment(text: str) -> Deployment:
    """`text` is a file's path or a command. A command has {port}, and may well end in a config file's name."""
    if text.lower().endswith((".yaml", ".yml", ".json")) and "{port}" not in text:
        deployment = load_file(Path(text), Deployment, FORMAT)
    else:
        try:
            deployment = Deployment(format=FORMAT, processes=(Process(name="server", command=text),))
        except ValueError as error:
            raise UsageError(f"--launch cannot be used: {error}") from None
    for name in deployment.placeholders:
        if name.startswith("env.") and name.removeprefix("env.") not in os.environ:
            raise UsageError(f"the deployment uses {{{name}}}; set {name.removeprefix('env.')} in the environment")
    return deployment


def _check_route(route: str) -> None:
    if not (route.startswith("/") and route.isprintable()):
        raise ValueError(f"`ready` is {route!r}, which is no route; write it like /health")
