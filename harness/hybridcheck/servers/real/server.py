"""A checkout's own server, started for one config, and what its processes say of themselves."""

import asyncio
import fcntl
import linecache
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from hybridcheck.core.child_process import environment_for
from hybridcheck.core.findings import Finding
from hybridcheck.core.jobs import visible_gpus
from hybridcheck.core.processes import Guard
from hybridcheck.execution.trace import Branches, Reached
from hybridcheck.execution.unmodified import ERRORS_FILE, LOCK_FILE, ORDER_FILE, REACHED_FILE, Launching, Raised
from hybridcheck.schedule.case import Mode
from hybridcheck.servers.alphabet import Alphabet
from hybridcheck.servers.apis.base import Facts
from hybridcheck.servers.apis.lightllm import LightLLM
from hybridcheck.servers.deployment import FORMAT, Deployment, Process
from hybridcheck.servers.http import Http
from hybridcheck.servers.launch import Launch
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.real import lightllm
from hybridcheck.servers.real.checkpoint import word_of, write_checkpoint
from hybridcheck.servers.replies import ServerError
from hybridcheck.servers.server import Server
from hybridcheck.targets.child_options import VARIABLE, ChildOptions
from hybridcheck.targets.project import load_project
from hybridcheck.targets.spec import TargetSpec
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.qwen import qwen_shape

POLL_SECONDS = 0.1
PATIENCE_SECONDS = 600  # for a request, or for the server to come to rest. Running out of it is no finding
FRAMES_SHOWN = 3
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


class Checkout:
    """What all of its servers share: a folder with the checkpoint, its compiled files and their notes. Close it."""

    def __init__(self, spec: TargetSpec, python: str | None, device: str, options: ChildOptions) -> None:
        assert spec.checkout
        self.top, self.device, self._guard = spec.checkout.resolve(), device, Guard()
        self.folder, self._python = self._guard.folder, python or sys.executable
        self._names = (load_project(self.top).names or {}) | options.names
        order = Launching(f"{spec.head}:{self.top}", lightllm.MODULE, device, lightllm.NEEDS)
        (self.folder / ORDER_FILE).write_bytes(msgspec.json.encode(order))
        (self.folder / "options.json").write_bytes(msgspec.json.encode(options))
        self._environment = environment_for(self.folder, options.imports)
        write_checkpoint(self.folder / "model", qwen_shape(LinearFullConfig()))

    def has_pd(self) -> bool:
        flag = self._flag(lightllm.PD_FLAG.removeprefix("--")).encode()
        return any(flag in path.read_bytes() for path in self.top.glob("lightllm/server/*.py"))

    def deployment(self, config: LinearFullConfig, mode: Mode) -> Deployment:
        processes = [*map(self._process, lightllm.roles(config, mode, self.device, self.folder / "model"))]
        return Deployment(format=FORMAT, processes=(*processes,), entry=processes[0].name, ready=lightllm.READY_ROUTE)

    def errors(self) -> list[Raised]:
        return [msgspec.json.decode(line, type=Raised) for line in self._lines(ERRORS_FILE)]

    def forget_errors(self) -> None:
        (self.folder / ERRORS_FILE).unlink(missing_ok=True)

    def take_reached(self) -> Reached:
        """A mark is a number, and a file a path."""
        noted = {*map(msgspec.json.decode, self._lines(REACHED_FILE))}
        (self.folder / REACHED_FILE).unlink(missing_ok=True)
        marks = frozenset(each for each in noted if isinstance(each, int))
        return Reached(Branches(), marks, frozenset(noted - marks))

    def await_janitors(self) -> None:
        with (self.folder / LOCK_FILE).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)

    def close(self) -> None:
        self._guard.close()

    def _flag(self, name: str) -> str:
        return f"--{self._names.get(name, name)}"

    def _process(self, role: lightllm.Role) -> Process:
        python = str(Path(self._python).absolute()) if os.sep in self._python else self._python
        words = [python, "-u", "-m", "hybridcheck.targets.unmodified", str(self.folder), "{dir}"]
        for name, value in role.flags.items():
            words += [self._flag(name)] if value is True else [self._flag(name), str(value)]
        environment = {key: value for key, value in self._environment.items() if os.environ.get(key) != value}
        environment |= OFFLINE | {"TMPDIR": "{dir}", VARIABLE: str(self.folder / "options.json")}
        if self.device == "cpu":
            environment["OMP_NUM_THREADS"] = "1"
        else:
            gpus = visible_gpus()  # with too few, the nodes share them
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index % len(gpus)] for index in role.gpus or [0])
        command = shlex.join(words)
        return Process(name=role.name, command=command, env=environment, ready=lightllm.ALIVE_ROUTE, host=role.host)

    def _lines(self, name: str) -> list[bytes]:
        return (self.folder / name).read_bytes().splitlines() if (self.folder / name).exists() else []


class WatchedLaunch(Launch):
    """A server that has lost a thread or one of its processes may only hang."""

    grace_seconds = 0  # its janitors remove what it leaves
    starts_all_at_once = True  # the master is up long before the nodes look for it

    def __init__(self, checkout: Checkout, deployment: Deployment, show: Callable[[str], None]) -> None:
        super().__init__(deployment, show)
        self._checkout = checkout

    def death(self) -> ServerError | None:
        fatal = next((error for error in self._checkout.errors() if error.is_fatal), None)
        return ServerError("server-died", f"it raised {fatal.name}") if fatal else super().death()

    def stop(self) -> None:
        super().stop()
        self._checkout.await_janitors()


class RealServer(Server):
    """We have chosen its model and its options, so it is asked nothing about itself."""

    launch: WatchedLaunch

    def __init__(self, checkout: Checkout, config: LinearFullConfig, mode: Mode, show: Callable[[str], None]) -> None:
        self.facts = Facts("the reference's Qwen3.5", config.max_request_tokens, mode=mode, vocab_size=VOCAB_SIZE)
        self.alphabet, self.witness = Alphabet(words=tuple(map(word_of, range(VOCAB_SIZE)))), None
        launch = WatchedLaunch(checkout, checkout.deployment(config, mode), show)
        super().__init__(launch, ServerOptions("lightllm", mode, PATIENCE_SECONDS), show)

    @property
    def is_isolated(self) -> bool:
        return True

    async def is_alive(self) -> bool:
        return not self.launch.death()

    async def rest(self) -> None:
        """A request enters the caches only some steps after its answer has left."""
        for name in (name for name in self.launch.logs if name != "master"):
            http = Http(self.launch.url_of(name), PATIENCE_SECONDS)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while (await http.call(lightllm.LOAD_ROUTE))[lightllm.LOAD_FIELD]:
                        await asyncio.sleep(POLL_SECONDS)
            except TimeoutError:
                raise ServerError("hung", f"{name} still has a load after {PATIENCE_SECONDS} s") from None
            finally:
                await http.close()

    async def until_dead(self) -> ServerError:
        while not (death := self.launch.death()):
            await asyncio.sleep(POLL_SECONDS)
        return death

    async def _meet(self) -> None:
        self._http = Http(await self.launch.start(), PATIENCE_SECONDS)
        self.api = LightLLM(self._http, [*self.launch.logs.values()])


def crash_finding(error: Raised, step: int) -> Finding:
    path, _, function = error.frames[-1]
    place = f"{Path(path).name}:{function}"
    frames = (f"{file}:{line} in {name}: {linecache.getline(file, line).strip()}" for file, line, name in error.frames)
    details = (error.message, *[*frames][-FRAMES_SHOWN:])
    return Finding("crash", f"crash.{error.name}.{place}", f"{error.name} in {place}", step, details)
