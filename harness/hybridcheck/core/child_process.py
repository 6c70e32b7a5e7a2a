"""A child process for outside code, so that its patches, imports and crashes cannot touch the harness."""

import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from hybridcheck.core.errors import KEY_VARIABLE, AdapterFault, UsageError
from hybridcheck.core.processes import Guard, Process, ending, last_lines, signal_group

PACKAGES = ("hybridcheck", "hybridcheck_engine", "hybridcheck_kernels", "hybridcheck_reference")
START_SECONDS = 300
LOG_LINES = 20


def folder_of(package: str) -> Path:
    """Found without importing it."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).resolve().parent


def environment_for(scratch: Path, imports: Sequence[str] = ()) -> dict[str, str]:
    """Only our own packages go on a child's path. Our site-packages would hide the user's torch."""
    for package in (each for each in PACKAGES if not (scratch / each).exists()):
        (scratch / package).symlink_to(folder_of(package))
    path = os.pathsep.join(filter(None, [str(scratch), *imports, os.environ.get("PYTHONPATH")]))
    # Bytecode would litter the user's checkout, and the child's scratch files should go when we do.
    own = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": str(scratch)}
    own["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")  # engines free requests in the order of a set
    own["UCM_LOG_PATH"] = str(scratch)  # UCM opens its log as the interpreter starts
    return {key: value for key, value in os.environ.items() if key != KEY_VARIABLE} | own


class ChildProcess:
    """Runs `python -m module PIPE name`. It can be started again after it has died."""

    def __init__(self, python: str, module: str, name: str, needs: str) -> None:
        self.variables: dict[str, str] = {}  # of its environment
        self.imports: list[str] = []
        self.working_folder: str | None = None
        self.python, self.module, self.name, self.needs = python, module, name, needs
        self._guard = Guard()
        self._folder = str(self._guard.folder)
        self._process: Process | None = None
        self._log = Path(self._folder, "output.log")

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def leave_file(self, name: str, content: bytes) -> str:
        """For what is too long for its environment. Returns the path."""
        (path := Path(self._folder, name)).write_bytes(content)
        return str(path)

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def close(self) -> None:
        self.stop()
        self._guard.close()

    def start(self) -> Any:
        """Returns the child's first message."""
        self._pipe, theirs = Pipe()
        python = str(Path(self.python).absolute()) if os.sep in self.python else self.python
        command = [python, "-u", "-m", self.module, str(theirs.fileno()), self.name]
        environment = environment_for(self._guard.folder, self.imports) | self.variables
        try:
            with theirs, self._log.open("wb") as log:
                self._process = self._guard.start(
                    command,
                    cwd=self.working_folder,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise UsageError(f"--python {self.python} cannot be run ({error.strerror}); name an interpreter") from None
        try:
            return self.receive(START_SECONDS)
        except (EOFError, OSError):
            cause = "".join([self.stop(), *(f", {line}" for line in self.last_output()[-1:])])
            fix = f"it needs Python 3.11 or later, {self.needs}"
            raise UsageError(f"{self.name} did not start under {self.python} ({cause}); {fix}") from None

    def receive(self, timeout_seconds: float) -> Any:
        if not self._pipe.poll(timeout_seconds):
            raise TimeoutError
        if isinstance(message := self._pipe.recv(), UsageError | AdapterFault):
            raise message
        return message

    def stop(self) -> str:
        """Says how the process ended."""
        process, self._process = self._process, None
        if not process:
            return ""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)  # one that is already on its way out has its own status to give
        status = process.poll()
        self._guard.kill(process)
        return "a closed pipe" if status is None else ending(status)

    def interrupt(self) -> None:
        """Wakes another thread that waits in `receive`."""
        if process := self._process:
            signal_group(process, signal.SIGKILL)

    def last_output(self) -> tuple[str, ...]:
        return last_lines(self._log, LOG_LINES)


def run_as_child(serve: Callable[["Connection[Any, Any]", str], int | None]) -> NoReturn:
    """Leaves at once, since outside code's threads and exit hooks may take long, and would hide how it ended."""
    faulthandler.enable(all_threads=False)
    pipe = Connection(int(sys.argv[1]))
    try:
        status: object = serve(pipe, sys.argv[2])
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    if not isinstance(status, int | None):
        print(status, file=sys.stderr)
    os._exit(status or 0 if isinstance(status, int | None) else 1)
