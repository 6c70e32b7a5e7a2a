"""Starts a deployment on free loopback ports, keeps its logs, and stops what it started."""

import asyncio
import errno
import math
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from hybridcheck.core.errors import UsageError, redact
from hybridcheck.core.processes import SHORT_GRACE_SECONDS, Guard, ending, last_lines, signal_group
from hybridcheck.core.signals import has_hung_up
from hybridcheck.servers.deployment import LOOPBACK, PLACEHOLDER, Deployment, Process
from hybridcheck.servers.http import Http
from hybridcheck.servers.replies import ServerError

LOGS = Path(".hybridcheck/logs")
POLL_SECONDS, PROBE_SECONDS = 0.02, 30
LOG_LINES = 12


class Launch:
    grace_seconds: float = 10
    starts_all_at_once = False

    def __init__(self, deployment: Deployment, show: Callable[[str], None]) -> None:
        self.deployment, self._show = deployment, show
        try:
            LOGS.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=LOGS))
        except OSError as error:
            raise UsageError(f"{LOGS}: cannot write ({error.strerror}); run from another folder") from None
        self.logs = {process.name: LOGS / folder.name / f"{process.name}.log" for process in deployment.processes}
        self.start_seconds = 0.0
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._hosts = {process.name: process.host for process in deployment.processes}
        self._guard: Guard | None = None

    async def start(self) -> str:
        """Returns the URL that takes requests. Ports are new each time, since an old one may linger."""
        self.stop()
        started = time.monotonic()
        self._guard = guard = Guard()
        self.scratch = guard.folder
        self._ports: dict[str, int] = defaultdict(self._free_port)
        processes = self.deployment.processes
        for group in [processes] if self.starts_all_at_once else [(each,) for each in processes]:
            for process in group:
                self._spawn(process, guard)
            for process in group:
                await self._await(process.name, process.ready, started)
        if self.deployment.ready:
            await self._await(self.deployment.entry_name, self.deployment.ready, started)
        self.start_seconds = time.monotonic() - started
        return self.url_of(self.deployment.entry_name)

    def stop(self) -> None:
        """Asks first, so that a server can give back its shared memory. Each has a process group of its own."""
        try:
            for process in reversed(self._running.values()):
                signal_group(process, signal.SIGTERM)
            deadline = time.monotonic() + min(self.grace_seconds, SHORT_GRACE_SECONDS if has_hung_up() else math.inf)
            for process in self._running.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            self._running.clear()
            if self._guard:
                self._guard.close()

    def death(self) -> ServerError | None:
        """How a process has ended, if one has, and the end of its log."""
        for name, process in self._running.items():
            if (status := process.poll()) is not None:
                message = f"{name} ended with {ending(status)} (its log is {self.logs[name]})"
                return ServerError("server-died", message, details=last_lines(self.logs[name], LOG_LINES, redact))
        return None

    def _spawn(self, process: Process, guard: Guard) -> None:
        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: self._value(process.name, found[1]), text)

        words = [fill(word) for word in shlex.split(process.command)]
        # Without this, llama-server starts a debugger when it aborts.
        environment = {"GGML_NO_BACKTRACE": "1", **os.environ, **{key: fill(text) for key, text in process.env.items()}}
        try:
            with self.logs[process.name].open("ab") as log:
                self._running[process.name] = guard.start(words, env=environment, stdout=log, stderr=log)
        except OSError as error:
            raise UsageError(f"{words[0]} cannot be run ({error.strerror}); check the command") from None

    def _value(self, own: str, name: str) -> str:
        if name.startswith("env."):
            return os.environ[name.removeprefix("env.")]
        if name == "dir":
            return str(self.scratch)
        owner, _, what = name.rpartition(".")
        return self._hosts[owner or own] if what == "host" else str(self._ports[f"{owner or own}.{what}"])

    async def _await(self, name: str, path: str, started: float) -> None:
        http = Http(self.url_of(name), PROBE_SECONDS)
        try:
            while not (death := self.death()):
                with suppress(ServerError):
                    await http.text(path)
                    if not await _has_no_workers(http):
                        return
                if (seconds := time.monotonic() - started) > self.deployment.start_seconds:
                    raise UsageError(f"{name} has not answered {path} in {seconds:.0f} s; see {self.logs[name]}")
                if seconds > 2:
                    self._show(f"waiting for {name}, {seconds:.0f} s; its log is {self.logs[name]}")
                await asyncio.sleep(max(POLL_SECONDS, min(1, seconds / 20)))
        finally:
            await http.close()
        raise UsageError(": ".join([f"before it was ready, {death}", *death.details[-1:]]))

    def url_of(self, name: str) -> str:
        return f"http://{self._hosts[name]}:{self._ports[f'{name}.port']}"

    def _free_port(self) -> int:
        """Free on each of the deployment's addresses."""
        while True:
            with ExitStack() as stack:
                port: int = stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1]
                try:
                    for host in {*self._hosts.values()} - {LOOPBACK}:
                        stack.enter_context(socket.create_server((host, port)))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        continue
                    raise UsageError(f"{host} cannot be used here ({error.strerror}); choose another `host`") from None
            if port not in self._ports.values():
                return port


async def _has_no_workers(http: Http) -> bool:
    """SGLang's router is healthy some time before it has registered them."""
    try:
        await http.text("/v1/models")
    except ServerError as error:
        return error.status == 503
    return False
