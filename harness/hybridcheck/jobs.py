"""`--jobs`: the same work in several processes, each with its share of it and of the GPUs."""

import multiprocessing
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from hybridcheck.errors import AdapterFault, UsageError

T = TypeVar("T")


def in_processes(work: Callable[[int], T], count: int) -> list[T]:
    """`work(0)` runs here, where it can show its progress. Forked, so that the others need not import torch again."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(1, count)]
    children = [context.Process(target=_serve, args=(work, index, pipe[1])) for index, pipe in enumerate(pipes, 1)]
    for child, (_, theirs) in zip(children, pipes, strict=True):
        child.start()
        theirs.close()
    try:
        results = [work(0)]
        for ours, _ in pipes:
            results.append(_receive(ours))
    except BaseException:
        for child in children:
            child.terminate()  # which it takes as Ctrl-C, and so stops what it has started
        raise
    finally:
        for (ours, _), child in zip(pipes, children, strict=True):
            ours.close()
            child.join()
    return results


def take_a_gpu(index: int) -> None:
    """Before this process first uses CUDA. Workers take the visible GPUs in turn."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        with suppress(OSError):
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            listed = ",".join(subprocess.run(query, capture_output=True, text=True).stdout.split())
    if listed:
        gpus = listed.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]


def _serve(work: Callable[[int], T], index: int, pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            pipe.send(work(index))
        except UsageError as error:
            pipe.send(error)


def _receive(pipe: Connection) -> Any:
    """On Ctrl-C the other processes have had it too, and are about to send what they found."""
    with suppress(KeyboardInterrupt):
        pipe.poll(None)
    try:
        result = pipe.recv()
    except EOFError:
        raise AdapterFault("a job ended without a result") from None
    if isinstance(result, UsageError):
        raise result
    return result
