"""A child process for outside code, so that its patches, imports and crashes cannot touch the harness."""

import errno
import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from hybridcheck.core.errors import KEY_VARIABLE, AdapterFault, MachineFault, UsageError
from hybridcheck.core.forks import Fork
from hybridcheck.core.pipe import Pipe, open_pipe
from hybridcheck.core.processes import Guard, Process, check_scratch_folders, ending, last_lines, signal_group
from hybridcheck.core.watchdog import wait_for

PACKAGES = ("hybridcheck", "hybridcheck_engine", "hybridcheck_kernels", "hybridcheck_reference")
START_SECONDS, EXIT_SECONDS = 300, 1  # as the watchdog counts them
KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)  # that come from outside, and not of a fault in the process
LOG_LINES, STACK_LINES = 20, 6
DUMP_LINES = 200  # faulthandler prints at most 100 frames
STACK_SIGNAL = signal.SIGRTMAX  # which no engine uses
STACK_TITLE = "Stack (most recent call first):"  # as faulthandler prints it
# Or glibc returns each large temporary array to Linux, and a kernel over logits spends most of its time in page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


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
    return KEEP_FREED_MEMORY | {key: value for key, value in os.environ.items() if key != KEY_VARIABLE} | own


class ChildProcess:
    """Runs `python -m module PIPE name`. It can be started again after it has died."""

    def __init__(self, python: str, module: str, name: str, needs: str) -> None:
        self.variables: dict[str, str] = {}  # of its environment
        self.imports: list[str] = []
        self.working_folder: str | None = None
        self.python, self.module, self.name, self.needs = python, module, name, needs
        self._guard = Guard()
        self._folder = str(self._guard.folder)
        self._process: Process | Fork | None = None
        self.slowest_seconds = 0.0  # of its answers since its first message, as the watchdog counts them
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

    def launch(self) -> None:
        """Returns at once."""
        self._pipe, far_end = open_pipe()
        python = str(Path(self.python).absolute()) if os.sep in self.python else self.python
        command = [python, "-u", "-m", self.module, str(far_end.fileno()), self.name]
        environment = environment_for(self._guard.folder, self.imports) | self.variables
        try:
            with far_end, self._log.open("wb") as log:
                self._process = self._guard.start(
                    command,
                    cwd=self.working_folder,
                    env=environment,
                    pass_fds=[far_end.fileno()],
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise UsageError(f"--python {self.python} cannot be run ({error.strerror}); name an interpreter") from None

    def start_as_fork(self, template: "ChildProcess", greeting: object) -> Any:
        """Returns the fork's answer to the greeting. None if the template has died, or the fork declines."""
        assert template._process
        self._pipe, far_end = open_pipe()
        try:
            with far_end, self._log.open("wb") as log:
                fork = Fork(template._pipe, far_end, log.fileno())
            wait_for(fork.has_started, template._process.pid, START_SECONDS)
            self._guard.adopt(fork)
            self._process = fork
            self.send(greeting)
            if answer := self.receive(START_SECONDS):
                return answer
        except TimeoutError:
            raise template._hung_as_it_started() from None
        except (EOFError, OSError):
            pass  # a plain start says why
        self.stop()
        return None

    def start(self) -> Any:
        """Returns the child's first message."""
        check_scratch_folders()
        self.launch()
        slowest_seconds = self.slowest_seconds
        try:
            return self.receive(START_SECONDS)
        except TimeoutError:
            self.stop()
            raise self._hung_as_it_started() from None
        except (EOFError, OSError):
            cause = "".join([self.cause_of_death(), *(f", {line}" for line in self.last_output()[-1:])])
            fix = f"it needs Python 3.11 or later, {self.needs}"
            raise UsageError(f"{self.name} did not start under {self.python} ({cause}); {fix}") from None
        finally:
            self.slowest_seconds = slowest_seconds

    def receive(self, allowance_seconds: float) -> Any:
        """Raises TimeoutError once the watchdog has counted that long. A MachineFault comes before all else."""
        assert self._process
        try:
            seconds = wait_for(self._pipe.poll, self._process.pid, allowance_seconds)
            message = self._pipe.recv()
        finally:
            check_scratch_folders()
        self.slowest_seconds = max(self.slowest_seconds, seconds)
        if isinstance(message, UsageError | AdapterFault):
            refuse_if_disk_is_full(str(message))
            raise message
        return message

    def cause_of_death(self) -> str:
        """For when its pipe has closed. Raises MachineFault if it was killed."""
        process = self._process
        assert process
        with suppress(TimeoutError):
            wait_for(partial(_has_ended, process), process.pid, EXIT_SECONDS)
        status = process.poll()
        self.stop()
        check_scratch_folders()
        if status is None:
            return "a closed pipe"
        if -status in KILLS:
            fix = "if memory ran out, lower --jobs or use a larger machine"
            raise MachineFault(f"the process of {self.name} was killed by {ending(status)}; {fix}")
        refuse_if_disk_is_full("".join(self.last_output()[-1:]))
        return ending(status)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            self._pipe.close()
            _has_ended(process, EXIT_SECONDS)  # one that is idle closes its target and leaves
            self._guard.kill(process)

    def stop_hung(self) -> tuple[str, ...]:
        """Returns its last output, which ends with where it was."""
        assert self._process
        output = self.last_output()
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, STACK_SIGNAL)
        self.stop()
        _, title, stack = "\n".join(last_lines(self._log, DUMP_LINES)).rpartition(STACK_TITLE)
        return (*output, *(title + stack).splitlines()[: 1 + STACK_LINES]) if title else output

    def interrupt(self) -> None:
        """Wakes another thread that waits in `receive`."""
        if process := self._process:
            signal_group(process, signal.SIGKILL)

    def last_output(self) -> tuple[str, ...]:
        return last_lines(self._log, LOG_LINES)

    def _hung_as_it_started(self) -> UsageError:
        last = "".join(f" ({line})" for line in self.last_output()[-1:])
        return UsageError(f"{self.name} hung as it started{last}; see whether {self.python} can import it")


def refuse_if_disk_is_full(error: str) -> None:
    """For what a child says. It may write to other disks than that of the scratch folder."""
    if any(f"[Errno {number}]" in error for number in (errno.ENOSPC, errno.EDQUOT)):
        raise MachineFault(f"a disk is full ({error.strip().splitlines()[-1]}); make room on it")


def _has_ended(process: Process | Fork, timeout_seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout_seconds)
    return process.returncode is not None


def run_as_child(serve: Callable[[Pipe, str], int | None]) -> NoReturn:
    """Leaves at once, since outside code's threads and exit hooks may take long, and would hide how it ended."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    pipe = Pipe(int(sys.argv[1]))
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
