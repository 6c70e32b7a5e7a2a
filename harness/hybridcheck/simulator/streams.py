"""CUDA's streams and events, as a graph of the work that has not ended.

A copy lands as late as the schedule and the graph allow. A wait on the host ends all that it waits for. A wait on the
device orders only what the device sees: a copy to the host has then read its source, and has not yet written the host.
Tensor operations run at once, on whichever stream is current.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.transfers import Kind, Piece, Transfer, move, scribble
from hybridcheck.simulator.world import Task, world

Span = tuple[int, int]  # an address, and a number of bytes
Write = Callable[[], object]
Written = Callable[[], Iterable[Span]]
MAX_POLLS = 1000  # of one event in one step. Whoever asks more often is waiting for it

_by_handle: "WeakValueDictionary[int, Stream]" = WeakValueDictionary()


class CudaError(LibraryError, RuntimeError):
    pass


class Work:
    """A node of the graph. `read` runs when the device gets to it, and returns what then writes the result."""

    def __init__(self, before: Sequence["Work"], read: Callable[[], Write], writes_host: bool, num_steps: int) -> None:
        self.before, self._read, self._writes_host = before, read, writes_host
        self.is_due = self.is_done = False
        self._write: Write | None = None
        self.written: list[Written] = []  # by kernels, which have run although they have not ended
        self.pieces: Sequence[Piece] = ()  # of a copy that is yet to move them, if they are known
        (device := _device()).pending.append(self)
        world.later(num_steps, lambda: device.on_due(self))

    def finish(self) -> None:
        if not self.is_done:
            for each in self.before:
                each.finish()
            write, read = self._write, self._read
            self.forget()
            (write or read())()

    def forget(self) -> None:
        """An engine may keep an event from one run to the next, which must not keep that run's memory."""
        self.is_done, self.before, self.written = True, (), []
        self._read, self._write = lambda: tuple, None

    def order_on_device(self) -> None:
        """What the device does next must see this one's effects there."""
        if self.is_done or self._write:
            return
        for each in self.before:
            if self._writes_host:
                each.order_on_device()
            else:  # it may read what they write to the host
                each.finish()
        self._write = self._read()
        if not self._writes_host:
            self._write()
            self._write = tuple


class _Device:
    """Each node has its own."""

    def __init__(self) -> None:
        self.pending: list[Work] = []  # in the order of their launch, and so each after all that it waits for
        self.current: dict[Task, Stream] = {}
        self.default_last: Sequence[Work] = ()
        self.kernels_copy: Kind | None = None
        world.at_end.callback(self._forget)

    def on_due(self, due: Work) -> None:
        due.is_due = True
        for work in self.pending:
            if work.is_due and all(each.is_done for each in work.before):
                work.finish()
        self.pending = _unfinished(self.pending)

    def _forget(self) -> None:
        """An engine may keep a stream from one run to the next."""
        for work in self.pending:
            work.forget()


class _Devices(dict[object, _Device]):
    pass


class _SharedEvents(list["Event"]):
    pass


class Stream:
    device, cuda_stream, priority, made_by = torch.device("cpu"), 0, 0, ""
    is_followed = False  # by `side_streams`, which holds back each tensor operation only as far as it must

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.last: Sequence[Work] = ()  # what anything that is put on it comes after
        self.runs_kernels = False
        self.made_by = str(sys._getframe(1).f_globals.get("__name__"))  # a module
        self.cuda_stream, _by_handle[id(self)] = id(self), self
        self._context = StreamContext(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def wait_stream(self, other: "Stream") -> None:
        self._wait_for(other.last)

    def wait_event(self, event: "Event") -> None:
        self._wait_for(event.last)

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def query(self) -> bool:
        return not _unfinished(self.last)

    def synchronize(self) -> None:
        for work in self.last:
            work.finish()

    def catch_up(self) -> None:
        """Before something runs on it at once."""
        for work in self.last:
            work.order_on_device()

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    def _wait_for(self, works: Sequence[Work]) -> None:
        self.last = _unfinished(dict.fromkeys([*self.last, *works]))
        if self.runs_kernels or (self is current_stream() and not self.is_followed):  # tensor operations may follow
            self.catch_up()


class Event:
    def __init__(self, *arguments: object, interprocess: bool = False, **options: object) -> None:
        self.last: Sequence[Work] = ()
        self._polls = (0, 0)  # a step, and how often it was asked in that

    def ipc_handle(self) -> bytes:
        (shared := world.shared(_SharedEvents)).append(self)
        return (len(shared) - 1).to_bytes(8)

    @staticmethod
    def from_ipc_handle(device: object, handle: bytes) -> "Event":
        event: Event = world.shared(_SharedEvents)[int.from_bytes(handle)]
        return event

    def record(self, stream: Stream | None = None) -> None:
        self.last = (stream or current_stream()).last

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        step, count = self._polls
        self._polls = world.step, count + 1 if step == world.step else 1
        if self._polls[1] > MAX_POLLS:
            self.synchronize()
        return not _unfinished(self.last)

    def synchronize(self) -> None:
        for work in self.last:
            work.finish()

    def elapsed_time(self, other: "Event") -> float:
        return 1.0


class StreamContext:
    """An engine may keep one, and enter it again and again."""

    def __init__(self, stream: Stream | None) -> None:
        self._stream, self._outer = stream, list[Stream]()

    def __enter__(self) -> None:
        self._outer.append(current_stream())
        _switch_to(self._stream or self._outer[-1])

    def __exit__(self, *error: object) -> None:
        _switch_to(self._outer.pop())


class _DefaultStream(Stream):
    """An engine may keep it in a global, and it is still each node's own."""

    def __init__(self) -> None:
        self.runs_kernels, self._context = True, StreamContext(self)

    @property
    def last(self) -> Sequence[Work]:
        return _device().default_last

    @last.setter
    def last(self, works: Sequence[Work]) -> None:
        _device().default_last = works


DEFAULT_STREAM = _DefaultStream()


def current_stream(device: object = None) -> Stream:
    return _device().current.get(world.task, DEFAULT_STREAM)


def set_stream(stream: Stream) -> None:
    _device().current[world.task] = stream


def stream_of(handle: int | None) -> Stream:
    """By its `cuda_stream`, as native code knows it."""
    return _by_handle[handle] if handle else DEFAULT_STREAM


def synchronize(device: object = None) -> None:
    for work in _device().pending:
        work.finish()


def begin_kernel() -> None:
    """Before a kernel that runs at once."""
    (stream := current_stream()).runs_kernels = True
    stream.catch_up()


def end_kernel(written: Written) -> None:
    """For a long one, such as a forward pass. It counts as running until the host waits for it, or for two steps."""
    if world.process.owner:  # a server has no steps
        stream = current_stream()
        kernel = Work(_unfinished(stream.last), lambda: tuple, True, 1)
        kernel.written, stream.last = [written], [kernel]


def races_of(pieces: Sequence[Piece], after: Sequence[Work] = ()) -> list[Span]:
    """The targets that a copy cannot be sure of: a kernel that it does not wait for writes them, or their source."""
    ordered, pending = set[Work](), [*after]
    while pending:
        if (work := pending.pop()) not in ordered:
            ordered.add(work)
            pending += work.before
    races = []
    running = (work for device in world.shared(_Devices).values() for work in _unfinished(device.pending))
    for address, size in (span for work in running if work not in ordered for get in work.written for span in get()):
        for piece in pieces:
            for first in (piece.source, piece.target):
                if (low := max(first, address)) < (high := min(first + piece.size, address + size)):
                    races.append((piece.target + low - first, high - low))
    return races


def copy(kind: Kind, read: Callable[[], Write], pieces: Sequence[Piece] = ()) -> None:
    """Puts a copy on the current stream. `read` reads its source, and returns what writes its target."""
    transfer, stream = Transfer(kind, pieces), current_stream()
    transfer.announce()
    if transfer.failure:
        stream.synchronize()  # or its rubbish would land before the copies that are ahead of it
        scribble((piece.target, piece.size) for piece in pieces)
        transfer.end(False)
        raise CudaError("cuda", "CUDA error: the schedule makes this copy fail")
    races = races_of(pieces, stream.last) if pieces else []

    def start() -> Write:
        transfer.begin()
        write = read()

        def land() -> None:
            write()
            scribble(races)
            transfer.end(True)

        return land

    if not world.process.owner:  # a server has no steps
        start()()
        return
    work = Work(_unfinished(stream.last), start, kind == "to host", transfer.num_steps)
    work.pieces, stream.last = pieces, [work]
    if stream.runs_kernels:
        stream.catch_up()


def call_on_host(stream: Stream, action: Callable[[], object]) -> None:
    """Once all that is on the stream has ended."""
    work = Work(_unfinished(stream.last), lambda: action, True, -1)
    work.pieces, stream.last = [Piece(0, 0, 0)], [work]


def may_touch(stream: Stream, spans: Sequence[Span]) -> bool:
    """Whether a copy that is still on the stream reads or writes that memory."""
    pending, seen = [*stream.last], set[Work]()
    while pending:
        if (work := pending.pop()).is_done or work in seen:
            continue
        if not (work.pieces or work.written):
            return True
        for piece in work.pieces:
            for first in (piece.source, piece.target):
                if any(first < address + size and address < first + piece.size for address, size in spans):
                    return True
        seen.add(work)
        pending += work.before
    return False


def copy_bytes(kind: Kind, pieces: Sequence[Piece]) -> None:
    def read() -> Write:
        kept = [ctypes.create_string_buffer(ctypes.string_at(source, size), size) for _, source, size in pieces]
        return lambda: move(each._replace(source=ctypes.addressof(own)) for each, own in zip(pieces, kept, strict=True))

    copy(kind, read, pieces)


@contextmanager
def kernels_as_copies(kind: Kind) -> Iterator[None]:
    """Around code that copies with a Triton kernel, on a stream of its own."""
    _device().kernels_copy = kind
    try:
        yield
    finally:
        _device().kernels_copy = None


def launch(kernel: Callable[[], Written]) -> None:
    """A short one. It counts as running for as long as a long one is ahead of it."""
    if kind := _device().kernels_copy:
        copy(kind, lambda: kernel)
        return
    begin_kernel()
    written = kernel()
    for ahead in _unfinished(current_stream().last):
        if ahead.written:
            ahead.written.append(written)


def _switch_to(stream: Any) -> None:
    torch.cuda.set_stream(stream)  # which an engine may have wrapped


def _device() -> _Device:
    devices: _Devices = world.shared(_Devices)
    if (owner := world.process.owner) not in devices:
        devices[owner] = _Device()
    return devices[owner]


def _unfinished(works: Iterable[Work]) -> list[Work]:
    return [work for work in works if not work.is_done]
