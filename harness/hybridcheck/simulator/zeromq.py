"""ZeroMQ's queues, with no socket. A message arrives as it is sent, and waits for an address that is not bound yet."""

import asyncio
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

from hybridcheck.simulator import polling
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import any_class, install_placeholders
from hybridcheck.simulator.stdlib import Queue
from hybridcheck.simulator.world import Process, world

PAIR, PUB, SUB, REQ, REP, DEALER, ROUTER, PULL, PUSH = range(9)
NOBLOCK = POLLIN = 1
POLLOUT = 2
RCVTIMEO, LAST_ENDPOINT = 27, 32
FIRST_PORT = 20_000


class Again(Exception):
    """Where pyzmq is not installed."""


class Frame(bytes):
    buffer = property(memoryview)


class _Network:
    def __init__(self) -> None:
        self.inboxes: dict[str, Queue] = defaultdict(Queue)  # by address
        self.receivers: dict[Queue, Process] = {}
        self.gates: dict[Queue, Callable[[], None]] = {}
        self.futures: dict[Queue, asyncio.Future[None]] = {}  # that receives in an event loop wait for
        self.next_port = FIRST_PORT


class Socket:
    close = set_hwm = disable_monitor = do_nothing

    def __init__(self, kind: int) -> None:
        self._kind, self._inbox = kind, Queue()
        self._timeout: float | None = None
        self._address = ""  # and not its queue, since an engine may keep a socket from one run to the next
        self.closed, self._is_drained = False, True
        self._envelope: list[Any] = []  # of the request that a REP is answering

    @property
    def has_message(self) -> bool:
        return not self._inbox.empty()

    def setsockopt(self, option: int, value: Any) -> None:
        if option == RCVTIMEO:
            self._timeout = None if value < 0 else value / 1000

    set = setsockopt_string = setsockopt

    def getsockopt(self, option: int) -> int:
        return 0

    def getsockopt_string(self, option: int) -> str:
        if option != LAST_ENDPOINT:
            raise NotImplementedError(f"the socket option {option} is not simulated")
        return self._address

    def bind(self, address: str) -> None:
        self._join(address, receives=self._kind not in (PUSH, PUB))

    def connect(self, address: str) -> None:
        self._join(address, receives=self._kind in (PULL, SUB))

    def bind_to_random_port(self, address: str) -> int:
        (network := world.shared(_Network)).next_port += 1
        self.bind(f"{address}:{network.next_port}")
        return int(network.next_port)

    def get_monitor_socket(self, events: int = 0) -> "Socket":
        return type(self)(PAIR)  # no connection is ever lost

    def send_multipart(self, frames: Sequence[Any], flags: int = 0, copy: bool = True, track: bool = False) -> None:
        """A ROUTER is given its peer's queue where the real one is given an identity."""
        if self._kind in (ROUTER, REP):
            peer, *rest = *self._envelope, *frames
            _deliver(peer, [*map(bytes, rest)])
            return
        envelopes: dict[int, list[object]] = {REQ: [self._inbox, b""], DEALER: [self._inbox]}
        _deliver(_inbox(self._address), [*envelopes.get(self._kind, []), *map(bytes, frames)])

    def recv_multipart(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        if not flags & NOBLOCK:
            world.wait(self._inbox.qsize, self._inbox.waiters, self._timeout)
        elif self._is_drained and (wait := world.shared(_Network).gates.get(self._inbox)):
            wait()
        self._is_drained = self._inbox.empty()
        if self._is_drained:
            raise import_module("zmq").Again
        frames = self._inbox.get()
        if self._kind == REP:
            self._envelope, frames = frames[:2], frames[2:]
            return frames if copy else [*map(Frame, frames)]
        return frames[1:] if self._kind == REQ else frames

    def send(self, data: Any, flags: int = 0, copy: bool = True, track: bool = False) -> None:
        Socket.send_multipart(self, [data])

    def recv(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        return Socket.recv_multipart(self, flags)[0]

    def send_pyobj(self, obj: object, flags: int = 0, protocol: int | None = None) -> None:
        Socket.send(self, pickle.dumps(obj, protocol))

    def recv_pyobj(self, flags: int = 0) -> Any:
        return pickle.loads(Socket.recv(self, flags))

    def poll(self, timeout: float | None = None, flags: int = POLLIN) -> int:
        if flags == POLLOUT:  # no queue is ever full
            return POLLOUT
        if timeout != 0:
            world.wait(self._inbox.qsize, self._inbox.waiters, None if timeout is None else timeout / 1000)
        return POLLIN if self._inbox.qsize() else 0

    def __enter__(self) -> Self:
        return self

    __exit__ = do_nothing

    def _join(self, address: str, receives: bool) -> None:
        queue, self._address = _inbox(address), address
        if receives:
            self._inbox, world.shared(_Network).receivers[queue] = queue, world.process


class AsyncSocket(Socket):
    def send(self, *arguments: Any, **keywords: Any) -> Any:
        Socket.send(self, *arguments, **keywords)
        return _Done()

    def send_multipart(self, *arguments: Any, **keywords: Any) -> Any:
        Socket.send_multipart(self, *arguments, **keywords)
        return _Done()

    def send_pyobj(self, *arguments: Any, **keywords: Any) -> Any:
        Socket.send_pyobj(self, *arguments, **keywords)
        return _Done()

    async def recv_multipart(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        while self._inbox.empty() and not flags & NOBLOCK:
            future = world.shared(_Network).futures[self._inbox] = asyncio.get_running_loop().create_future()
            await future
        return Socket.recv_multipart(self, NOBLOCK)

    async def recv(self, flags: int = 0, copy: bool = True, track: bool = False) -> Any:
        return (await self.recv_multipart(flags))[0]

    async def recv_pyobj(self, flags: int = 0) -> Any:
        return pickle.loads(await self.recv(flags))


class Poller:
    """Of sockets and file descriptors, for input."""

    def __init__(self) -> None:
        self._sources: dict[Socket | int, None] = {}

    def register(self, source: Socket | int, flags: int = POLLIN) -> None:
        self._sources[source] = None

    def unregister(self, source: Socket | int) -> None:
        del self._sources[source]

    def poll(self, timeout: float | None = None) -> list[tuple[Socket | int, int]]:
        return polling.wait_for(self._ready, timeout)

    def _ready(self) -> list[tuple[Socket | int, int]]:
        return [(each, POLLIN) for each in self._sources if _has_input(each)]


class Context:
    socket_class = Socket
    destroy = term = set = setsockopt = do_nothing

    def __init__(self, io_threads: int = 1) -> None:
        pass

    @classmethod
    def instance(cls) -> Self:
        return cls()

    def get(self, option: int) -> int:
        return 0

    def socket(self, kind: int) -> Socket:
        return self.socket_class(kind)


class AsyncContext(Context):
    socket_class = AsyncSocket


class _Done:
    def __await__(self) -> Any:
        return iter(())


def gate(address: str, wait: Callable[[], None]) -> Queue:
    """A loop that drains that queue in each iteration then calls `wait` before it does."""
    world.shared(_Network).gates[queue := _inbox(address)] = wait
    return queue


def _has_input(source: Socket | int) -> bool:
    return source.has_message if isinstance(source, Socket) else polling.is_readable(source)


def _deliver(queue: Queue, frames: list[object]) -> None:
    queue.put(frames)
    polling.wake()
    if receiver := (network := world.shared(_Network)).receivers.get(queue):
        receiver.wake_pollers()
    if (future := network.futures.pop(queue, None)) and not future.done():
        future.set_result(None)


def _inbox(address: str) -> Queue:
    """All is on one host, so a TCP address is known by its port."""
    queue: Queue = world.shared(_Network).inboxes[address.rpartition(":")[2]]
    return queue


def install() -> None:
    if not find_spec("zmq"):
        install_placeholders("zmq", make=any_class)
        constants = {name: value for name, value in globals().items() if name.isupper()}
        patch(import_module("zmq"), Again=Again, ZMQError=Again, **constants)
    patch(import_module("zmq.asyncio"), Context=AsyncContext)  # first, since it builds on the real context
    patch(import_module("zmq"), Context=Context, Poller=Poller)
