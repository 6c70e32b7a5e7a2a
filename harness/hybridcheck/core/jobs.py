"""`--jobs`: the same work in several processes, each with its share of it and of the GPUs."""

import mmap
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from hybridcheck.core.errors import AdapterFault, UsageError
from hybridcheck.core.signals import on_stop

T = TypeVar("T")
JOB_BYTES = 2 << 30
MOST_DEFAULT_JOBS = 16  # more would only wait for the longest part of the search
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Flag:
    """Made before `in_processes`, it is one flag for all jobs."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def update(self, is_set: bool) -> bool:
        """Returns whether any job has set it."""
        if is_set:
            self._byte[0] = 1
        return bool(self._byte[0])


class Turns:
    """Made before `in_processes`, it gives each number to one job, through the offset of a file that all share."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._fd)

    def numbers_below(self, count: int) -> Iterator[int]:
        """Those that fall to this job, which takes each only when it has finished with the last."""
        while (turn := os.lseek(self._fd, 1, os.SEEK_CUR) - 1) < count:
            yield turn


def default_jobs() -> int:
    """One for each core, as far as the machine's memory and a container's limit allow."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # "max"
            memory_bytes = min(memory_bytes, int(limit.read_text()))
    return max(1, min(cores, memory_bytes // JOB_BYTES, MOST_DEFAULT_JOBS))


def in_processes(work: Callable[[int], T], count: int) -> list[T]:
    """`work(0)` runs here, where it can show its progress. Forked, so that the others need not import torch again."""
    if count == 1:
        return [work(0)]
    context = multiprocessing.get_context("fork")
    children, pipes = [], []
    for index in range(1, count):
        near_end, far_end = context.Pipe(duplex=False)
        pipes.append(near_end)
        children.append(context.Process(target=_serve, args=(work, index, far_end, pipes)))
        children[-1].start()
        far_end.close()
    results: list[T] = []

    def interrupt(number: int) -> None:
        """The signal may have come to this process alone. Each job ends as after Ctrl-C, and sends what it found."""
        for child in children:
            if child.pid and child.is_alive():
                os.kill(child.pid, number)
        if not results:
            raise KeyboardInterrupt

    with on_stop(interrupt):
        try:
            results.append(work(0))
            return [*results, *map(_receive, pipes)]
        finally:
            for pipe, child in zip(pipes, children, strict=True):
                pipe.close()
                child.terminate()
                child.join()


def visible_gpus() -> list[str]:
    """Found without starting CUDA."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        with suppress(OSError):
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            answer = subprocess.run(query, capture_output=True, text=True)
            listed = "" if answer.returncode else ",".join(answer.stdout.split())
    return listed.split(",") if listed else []


def take_a_gpu(index: int) -> None:
    """Before this process first uses CUDA. Workers take the visible GPUs in turn."""
    if gpus := visible_gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]


def _serve(work: Callable[[int], T], index: int, pipe: Connection, inherited: list[Connection]) -> None:
    is_working = True

    def interrupt(_: int) -> None:
        """Once only, since the terminal and the parent may both send it, and the second would cut the clean-up."""
        nonlocal is_working
        if is_working:
            is_working = False
            raise KeyboardInterrupt

    threading.Thread(target=_end_with_parent, daemon=True).start()
    for other in inherited:
        other.close()  # or a send to a parent that has given up would wait for ever
    result: object
    with on_stop(interrupt):
        try:
            result = work(index)
        except (UsageError, KeyboardInterrupt) as error:
            result = error
        is_working = False
        with suppress(BrokenPipeError):
            pipe.send(result)
        os._exit(0)  # before the parent's handlers, which this process inherited, are put back


def _end_with_parent() -> None:
    """Nobody would read this job's result. What it has started is ended by its guards."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _receive(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except EOFError:
        raise AdapterFault("a job ended without a result") from None
    if isinstance(result, BaseException):
        raise result
    return result
