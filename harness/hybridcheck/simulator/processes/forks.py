"""A server's new processes are forks of this one as it is now. So they have the fakes, and need not import torch."""

import gc
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from multiprocessing import forkserver, popen_fork, popen_forkserver, resource_tracker, spawn
from multiprocessing.context import SpawnProcess
from pathlib import Path
from typing import Any

from hybridcheck.simulator.patching import patch


class Script:
    """One of this interpreter's commands, such as an ASGI server, with as much of `Popen` as supervising takes."""

    def __init__(self, script: EntryPoint, words: Sequence[str]) -> None:
        self._process = SpawnProcess(target=_run_script, args=(script.name, [*words]))
        self._process.start()
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


class Popen(subprocess.Popen[Any]):
    def __new__(cls, args: Any, *others: Any, **options: Any) -> Any:
        if not (others or options):
            for script in entry_points(group="console_scripts", name=args[0]):
                return Script(script, args)
        return super().__new__(cls)


def install(scratch: Path) -> None:
    """Must come last, and before any thread. Nothing of the engine's is imported yet, just as after a real spawn."""
    describe, prepare = spawn.get_preparation_data, spawn.prepare

    def restore(data: dict[str, Any]) -> None:
        os.environ.update(data["environ"])
        prepare(data)

    patch(spawn, get_preparation_data=lambda name: describe(name) | {"environ": dict(os.environ)}, prepare=restore)
    patch(SpawnProcess, _Popen=staticmethod(popen_forkserver.Popen))
    patch(subprocess, Popen=Popen)
    gc.freeze()
    _start_fork_server(str(scratch / f"forks-{os.getpid()}"))


def _start_fork_server(address: str) -> None:
    """The standard library's, which would otherwise be a fresh interpreter, and another for each process's children."""
    alive_source, alive_sink = os.pipe()
    client = forkserver._forkserver
    patch(client, ensure_running=resource_tracker.ensure_running)
    patch(client, _forkserver_address=address, _forkserver_alive_fd=alive_sink)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        if os.fork() == 0:
            try:
                os.close(alive_sink)
                forkserver.main(listener.detach(), alive_source, [])
            finally:
                os._exit(0)
    os.close(alive_source)


def _run_script(name: str, words: list[str]) -> None:
    """Its workers are its own children, since an engine may count them by their parent."""
    patch(SpawnProcess, _Popen=staticmethod(popen_fork.Popen))
    [script], sys.argv = entry_points(group="console_scripts", name=name), words
    sys.exit(script.load()())
