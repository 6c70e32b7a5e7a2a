"""Starts a deployment on free loopback ports, keeps its logs, and stops what it started."""

import asyncio
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hybridcheck.core.errors import UsageError, redact
from hybridcheck.servers.deployment import PLACEHOLDER, Deployment, Process
from hybridcheck.servers.http import Http
from hybridcheck.servers.replies import ServerError

LOGS = Path(".hybridcheck/logs")
POLL_SECONDS, PROBE_SECONDS, GRACE_SECONDS = 0.02, 30, 10
LOG_LINES, LOG_TAIL_BYTES = 12, 1 << 16


class Launch:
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
        self.scratch: str | None = None

    async def start(self) -> str:
        """Returns the URL that takes requests. Ports are new each time, since an old one may linger."""
        self.stop()
        started = time.monotonic()
        self.scratch = tempfile.mkdtemp(prefix="hybridcheck-")
        self._ports: dict[str, int] = defaultdict(self._free_port)
        for process in self.deployment.processes:
            self._spawn(process)
            await self._await(process.name, process.ready, started)
        if self.deployment.ready:
            await self._await(self.deployment.entry_name, self.deployment.ready, started)
        self.start_seconds = time.monotonic() - started
        return self._url(self.deployment.entry_name)

    def stop(self) -> None:
        """Asks first, so that a server can give back its shared memory. Each has a process group of its own."""
        try:
            for process in reversed(self._running.values()):
                _signal(process, signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECONDS
            for process in self._running.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            for process in self._running.values():
                _signal(process, signal.SIGKILL)
                process.wait()
            self._running.clear()
            if self.scratch:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def death(self) -> ServerError | None:
        """How a process has ended, if one has, and the end of its log."""
        for name, process in self._running.items():
            if (status := process.poll()) is not None:
                ending = signal.Signals(-status).name if status < 0 else f"status {status}"
                with self.logs[name].open("rb") as log:
                    log.seek(max(0, self.logs[name].stat().st_size - LOG_TAIL_BYTES))
                    lines = redact(log.read().decode(errors="replace")).splitlines()[-LOG_LINES:]
                message = f"{name} ended with {ending} (its log is {self.logs[name]})"
                return ServerError("server-died", message, details=tuple(lines))
        return None

    def _spawn(self, process: Process) -> None:
        def fill(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: self._value(process.name, found[1]), text)

        words = [fill(word) for word in shlex.split(process.command)]
        # Without this, llama-server starts a debugger when it aborts.
        environment = {"GGML_NO_BACKTRACE": "1", **os.environ, **{key: fill(text) for key, text in process.env.items()}}
        try:
            with self.logs[process.name].open("ab") as log:
                self._running[process.name] = subprocess.Popen(
                    words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            raise UsageError(f"{words[0]} cannot be run ({error.strerror}); check the command") from None

    def _value(self, own: str, name: str) -> str:
        if name.startswith("env."):
            return os.environ[name.removeprefix("env.")]
        return f"{self.scratch}" if name == "dir" else str(self._ports[name if "." in name else f"{own}.{name}"])

    async def _await(self, name: str, path: str, started: float) -> None:
        http = Http(self._url(name), PROBE_SECONDS)
        try:
            while not (death := self.death()):
                with suppress(ServerError):
                    await http.text(path)
                    return
                if (seconds := time.monotonic() - started) > self.deployment.start_seconds:
                    raise UsageError(f"{name} has not answered {path} in {seconds:.0f} s; see {self.logs[name]}")
                if seconds > 2:
                    self._show(f"waiting for {name}, {seconds:.0f} s; its log is {self.logs[name]}")
                await asyncio.sleep(max(POLL_SECONDS, min(1, seconds / 20)))
        finally:
            await http.close()
        raise UsageError(": ".join([f"before it was ready, {death}", *death.details[-1:]]))

    def _url(self, name: str) -> str:
        return f"http://127.0.0.1:{self._ports[f'{name}.port']}"

    def _free_port(self) -> int:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        return self._free_port() if port in self._ports.values() else port


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
