"""Streams on a CPU. A copy that is put on one lands when something waits for it, or when its time has come."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything


class Stream:
    """A wait is served at once. So a missing wait can show, and one that is there never misleads."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._copies: deque[Callable[[], object]] = deque()
        self.num_queued = self.num_landed = 0

    def queue(self, copy: Callable[[], object]) -> None:
        self._copies.append(copy)
        self.num_queued += 1

    def land(self, count: int) -> None:
        while self.num_landed < count:
            self.num_landed += 1
            self._copies.popleft()()

    def synchronize(self) -> None:
        self.land(self.num_queued)

    def query(self) -> bool:
        return not self._copies

    def wait_stream(self, other: "Stream") -> None:
        other.synchronize()

    def wait_event(self, event: "Event") -> None:
        event.synchronize()

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event


class Event:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._stream, self._count = _DEFAULT, 0

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or current_stream()
        self._count = self._stream.num_queued

    def query(self) -> bool:
        return self._stream.num_landed >= self._count

    def synchronize(self, stream: Stream | None = None) -> None:
        self._stream.land(self._count)

    wait = synchronize

    def elapsed_time(self, other: object) -> float:
        return 0.0


_DEFAULT = Stream()


def current_stream() -> Stream:
    stream: object = torch.cpu.current_stream()
    return stream if isinstance(stream, Stream) else _DEFAULT


def install() -> None:
    for device in (torch.cpu, torch.cuda):
        patch(device, Stream=Stream, Event=Event)
    patch(torch.cuda, current_stream=lambda *_: current_stream())
    patch(torch.cpu, _current_stream=_DEFAULT, _default_cpu_stream=_DEFAULT)
    patch(Tensor, record_stream=Anything, pin_memory=lambda tensor, *_: tensor)
