"""Streams and graphs. Work is done at once, and counts as still running until its stream is waited for."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch

from cuda_model.memory import CudaError, span, tensors, unmodelled

counts = Counter()
live_graphs = weakref.WeakSet()
_captures = set()  # of all threads


class Stream:
    """It stands for its own events too."""

    def __init__(self, *_):
        self._outer = []

    def __enter__(self):
        self._outer.append(thread.stream)
        thread.stream = self

    def __exit__(self, *_):
        thread.stream = self._outer.pop()

    def record_event(self):
        return self

    def wait_event(self, other):
        thread.in_use = [use._replace(stream=self) if use.stream is other else use for use in thread.in_use]

    def synchronize(self):
        wait("synchronize", self)


class Use(NamedTuple):
    """Of pinned memory, by a kernel that may still be running."""

    stream: Stream
    tensor: torch.Tensor
    writes: bool


class _PerThread(threading.local):
    def __init__(self, stream):
        self.stream, self.capture, self.in_use = stream, None, []


thread = _PerThread(Stream())


def wait(why, stream=None):
    if _captures:  # by default a capture forbids this in every thread
        where = "" if thread.capture else " in another thread"
        raise CudaError(f"{why} waits for the device during a capture{where}")
    thread.in_use = [use for use in thread.in_use if use.stream is not (stream or thread.stream)]


def touch_on_host(tensor, why, writes):
    for use in thread.in_use:
        (start, end), (used_start, used_end) = span(tensor), span(use.tensor)
        if (writes or use.writes) and used_start < end and start < used_end:
            raise CudaError(f"the host uses pinned memory ({why}) before a kernel that uses it has been waited for")


def record(function, arguments, keywords, result):
    if thread.capture:
        thread.capture.steps.append((function, arguments, keywords, result))


class Graph:
    """It replays the recorded calls, so Python's values are baked in, as they are on a GPU."""

    def __init__(self):
        self.steps, self.is_tainted = [], False
        live_graphs.add(self)

    def replay(self):
        counts["replays"] += 1
        with unmodelled():
            for function, arguments, keywords, result in self.steps:
                for old, new in zip(tensors(result), tensors(function(*arguments, **keywords)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def __del__(self):
        if thread.capture:
            thread.capture.is_tainted = True


@contextmanager
def capture(graph):
    counts["captures"] += 1
    wait("starting a capture")
    thread.in_use, thread.capture = [], graph
    _captures.add(graph)
    try:
        with Stream():
            yield
    finally:
        thread.capture = None
        _captures.remove(graph)
    if graph.is_tainted:
        raise CudaError("another graph was destroyed during this capture")
