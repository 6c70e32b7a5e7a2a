"""Other programs, which end when hybridcheck does, whatever it dies of."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from hybridcheck.core.errors import MachineFault, clip
from hybridcheck.core.forks import Fork

Process = subprocess.Popen[Any]
SHORT_GRACE_SECONDS = 2
LOG_TAIL_BYTES = 1 << 16
LEAST_FREE_BYTES, LEAST_FREE_FILES = 4 << 20, 16  # a write that fails often gives back a little
MARKER = ".in-use"  # a target may make its scratch folder anew, and would not make this
# Each line of its input lists the groups that are running. The input ends when we do, even by SIGKILL.
WATCH = f"""
while read -r line && [ "$line" != end ]; do groups=$line; done
if [ -n "$groups" ]; then kill -s TERM -- $groups; sleep {SHORT_GRACE_SECONDS}; kill -s KILL -- $groups; fi
rm -rf -- "$1"
"""


class Guard:
    """A scratch folder and some process groups, with a small shell that is left to remove them if we cannot."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hybridcheck-"))
        self._running: list[Process | Fork] = []
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", WATCH, "hybridcheck-guard", self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        (self.folder / MARKER).touch()
        _open_guards.add(self)

    def start(self, command: Sequence[str], **options: Any) -> Process:
        """In a session of its own: Ctrl-C is ours to handle, and one signal reaches all that it starts."""
        try:
            # The new process names itself, so there is no moment at which it runs unwatched.
            options |= {"stdin": subprocess.DEVNULL, "preexec_fn": lambda: self._update_guard(os.getpid())}
            self._running.append(process := subprocess.Popen(command, start_new_session=True, **options))
        finally:
            self._update_guard()
        return process

    def adopt(self, fork: Fork) -> None:
        """Before it is given any work. Until then it would end with its pipe."""
        self._running.append(fork)
        self._update_guard()

    def kill(self, process: Process | Fork) -> None:
        signal_group(process, signal.SIGKILL)
        process.wait()
        self._running.remove(process)
        self._update_guard()

    def close(self) -> None:
        _open_guards.discard(self)
        for process in self._running[::-1]:
            self.kill(process)
        assert self._watcher.stdin
        if not self._watcher.stdin.closed:
            # An end of input would not come while a fork of this process has the pipe.
            self._write("end")
            self._watcher.stdin.close()
        self._watcher.wait()

    def _update_guard(self, *others: int) -> None:
        self._write(" ".join(f"-{group}" for group in (*(process.pid for process in self._running), *others)))

    def _write(self, line: str) -> None:
        assert self._watcher.stdin
        with suppress(BrokenPipeError):
            self._watcher.stdin.write(f"{line}\n".encode())


_open_guards = WeakSet[Guard]()


def check_scratch_folders() -> None:
    """Raises MachineFault if one is gone or full, since whatever ran meanwhile may have failed for that alone."""
    for folder in [guard.folder for guard in _open_guards]:
        try:
            disk = os.statvfs(folder / MARKER)
        except OSError:
            fix = "run it again, with TMPDIR set to a folder that nothing cleans"
            raise MachineFault(f"the scratch folder {folder} was removed during the run; {fix}") from None
        # A file system that does not count its blocks or its files says that it has none.
        has_no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES
        if has_no_bytes or (disk.f_files and disk.f_favail < LEAST_FREE_FILES):
            raise MachineFault(f"the disk of {folder.parent} is full; make room, or set TMPDIR to another")


def signal_group(process: Process | Fork, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def ending(status: int) -> str:
    if status >= 0:
        return f"status {status}"
    return next((each.name for each in signal.Signals if each == -status), f"signal {-status}")


def last_lines(log: Path, count: int, mask: Callable[[str], str] = str) -> tuple[str, ...]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return tuple(map(clip, mask(file.read().decode(errors="replace")).splitlines()[-count:]))
