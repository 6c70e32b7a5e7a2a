"""Waits for a process, and counts only the time that is its own: on a CPU, or asleep with nothing to do.

Time in the queue for a CPU, stopped, waiting for a disk or in a compiler is not counted, so load makes no hang.
It reads /proc itself, since a store's interpreter runs this too and has none of our dependencies. Where there is no
/proc every process looks asleep, which leaves the wall clock.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SECONDS = 0.25
ASLEEP = "SIZX"  # the last two have ended
# As the kernel has them, cut to 15 characters.
COMPILER = re.compile(
    r"(cc|c\+\+|gcc|g\+\+|clang(\+\+)?)(-\d+)?|cc1\w*|lto1|collect2|as|ld(\.\w+)?|\w+-linux-.*"
    r"|nvcc|cicc|ptxas|hipcc|rustc|cargo|ninja|c?make"
)
# Jobs are forks of this process. A target may be asleep on the lock of an extension that another one is building.
HARNESS_PID = os.getpid()


@dataclass(frozen=True)
class Task:
    """A process or a thread."""

    id: int
    name: str
    state: str
    parent: int
    session: int
    cpu_seconds: float


def wait_for(is_done: Callable[[float], object], pid: int, allowance_seconds: float) -> float:
    """Returns the seconds that were counted, or raises TimeoutError. `is_done` waits for the seconds it is given."""
    counted_seconds, before = 0.0, None
    while not is_done(SAMPLE_SECONDS):
        processes = [*_tasks_in(Path("/proc"))]
        family = _family(pid, processes)
        threads = {
            thread.id: thread
            for process in family
            for thread in _tasks_in(Path(f"/proc/{process.id}/task"))
            if thread.id != threading.get_native_id()
        }
        if before is not None and not any(map(_is_compiling, [*family, *_family(HARNESS_PID, processes)])):
            counted_seconds += _own_seconds(before, threads)
        before = threads
        if counted_seconds >= allowance_seconds:
            raise TimeoutError
    return counted_seconds


def _own_seconds(before: dict[int, Task], now: dict[int, Task]) -> float:
    """The busiest thread stands for all, or the count would depend on how many cores there are."""
    if all(thread.state in ASLEEP for thread in now.values()):
        return SAMPLE_SECONDS
    used = (each.cpu_seconds - (before[each.id].cpu_seconds if each.id in before else 0) for each in now.values())
    return max(0, *used)


def _is_compiling(process: Task) -> bool:
    return process.state != "Z" and bool(COMPILER.fullmatch(process.name))


def _family(pid: int, processes: list[Task]) -> list[Task]:
    """It and its descendants. Those whose parent has ended are still in its session."""
    found = {each.id: each for each in processes if pid in (each.id, each.session)}
    while children := {each.id: each for each in processes if each.parent in found and each.id not in found}:
        found |= children
    return [*found.values()]


def _tasks_in(folder: Path) -> Iterator[Task]:
    names = []
    with suppress(OSError):
        names = [entry.name for entry in folder.iterdir() if entry.name.isdigit()]
    for name in names:
        try:
            head, _, tail = (folder / name / "stat").read_text(errors="replace").rpartition(")")
        except OSError:  # it has just ended
            continue
        if fields := tail.split():
            cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            yield Task(int(name), head.partition("(")[2], fields[0], int(fields[1]), int(fields[3]), cpu_seconds)
