"""A child process for outside code, so that its patches, imports and crashes cannot touch the harness."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from hybridcheck.core.errors import AdapterFault, UsageError

PACKAGES = ("hybridcheck", "hybridcheck_engine", "hybridcheck_kernels", "hybridcheck_reference")
START_SECONDS = 300
LOG_LINES = 20


def folder_of(package: str) -> Path:
    """Found without importing it."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).resolve().parent


class ChildProcess:
    """Runs `python -m module PIPE name`. It can be started again after it has died."""

    def __init__(self, python: str, module: str, name: str, needs: str) -> None:
        self.python, self.module, self.name, self.needs = python, module, name, needs
        self._folder = tempfile.TemporaryDirectory(prefix="hybridcheck-")
        self._process: subprocess.Popen[bytes] | None = None
        # Only our own packages go on the child's path. Our site-packages would hide the user's torch.
        for package in PACKAGES:
            Path(self._folder.name, package).symlink_to(folder_of(package))
        self._log = Path(self._folder.name, "output.log")

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()

    def start(self) -> Any:
        """Returns the child's first message."""
        self._pipe, theirs = Pipe()
        path = os.pathsep.join(filter(None, [self._folder.name, os.environ.get("PYTHONPATH")]))
        command = [self.python, "-u", "-m", self.module, str(theirs.fileno()), self.name]
        # Bytecode would litter the user's checkout, and the child's scratch files should go when we do.
        environment = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": self._folder.name}
        environment["UCM_LOG_PATH"] = self._folder.name  # UCM opens its log as the interpreter starts
        try:
            with theirs, self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    command,
                    env=os.environ | environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C is ours to handle, and one signal then ends all that it starts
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
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        return signal.Signals(-status).name if status < 0 else f"status {status}"

    def last_output(self) -> tuple[str, ...]:
        return tuple(self._log.read_text(errors="replace").splitlines()[-LOG_LINES:])
