"""Outside code, kept in a child process so that its patches, imports and crashes cannot touch the harness."""

import os
import signal
import subprocess
import tempfile
from contextlib import AbstractContextManager, suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from hybridcheck.errors import AdapterFault, UsageError
from hybridcheck.findings import Finding
from hybridcheck.runner import Session
from hybridcheck.target import Capabilities, Target
from hybridcheck.trace import Frame, Plan, Trace

PACKAGES = ("hybridcheck", "hybridcheck_engine", "hybridcheck_kernels", "hybridcheck_reference")
START_SECONDS = 300
SILENCE_SECONDS = 120
LOG_LINES = 20


class Child(Target):
    """The runner itself runs over there (see `serve`), so a scheduler step costs no round trip."""

    def __init__(self, name: str, python: str) -> None:
        self.name, self.python = name, python
        self._folder = tempfile.TemporaryDirectory(prefix="hybridcheck-")
        self._process: subprocess.Popen[bytes] | None = None
        # Only our own packages go on the child's path. Our site-packages would hide the user's torch.
        for package in PACKAGES:
            spec = find_spec(package)
            assert spec and spec.origin
            Path(self._folder.name, package).symlink_to(Path(spec.origin).parent)
        self._log = Path(self._folder.name, "output.log")
        try:
            self.capabilities = self._start()
        except BaseException:
            self.close()
            raise

    def open(self, plan: Plan) -> AbstractContextManager[Session]:
        raise NotImplementedError("the session lives in the child process")

    def run(self, plan: Plan) -> Trace:
        if not self._process:
            self._start()
        trace = Trace()
        try:
            self._pipe.send(plan)
            while isinstance(message := self._receive(SILENCE_SECONDS), Frame):
                trace.frames.append(message)
            trace.failure = message
        except (EOFError, OSError) as error:
            step = trace.frames[-1].step if trace.frames else 0
            ending = self._stop()
            if isinstance(error, TimeoutError):
                message = f"the target has not answered for {SILENCE_SECONDS} s"
                trace.failure = Finding("hang", "hang.silent", message, step, self._last_output())
            else:
                message = f"the target's process ended with {ending}"
                trace.failure = Finding(
                    "crash", f"crash.{ending}".replace(" ", "-"), message, step, self._last_output()
                )
        except BaseException:
            self._stop()  # or the rest of this run would be read as the next one's
            raise
        return trace

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self) -> Capabilities:
        self._pipe, theirs = Pipe()
        path = os.pathsep.join(filter(None, [self._folder.name, os.environ.get("PYTHONPATH")]))
        command = [self.python, "-u", "-m", "hybridcheck.targets.serve", str(theirs.fileno()), self.name]
        # Bytecode would litter the user's checkout, and the child's scratch files should go when we do.
        environment = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": self._folder.name}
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
            capabilities: Capabilities = self._receive(START_SECONDS)
        except (EOFError, OSError):
            cause = "".join([self._stop(), *(f", {line}" for line in self._last_output()[-1:])])
            fix = "it needs Python 3.11 or later, msgspec, numpy, xxhash and torch"
            raise UsageError(f"{self.name} did not start under {self.python} ({cause}); {fix}") from None
        return capabilities

    def _receive(self, timeout_seconds: float) -> Any:
        if not self._pipe.poll(timeout_seconds):
            raise TimeoutError
        if isinstance(message := self._pipe.recv(), UsageError | AdapterFault):
            raise message
        return message

    def _stop(self) -> str:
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

    def _last_output(self) -> tuple[str, ...]:
        return tuple(self._log.read_text(errors="replace").splitlines()[-LOG_LINES:])
