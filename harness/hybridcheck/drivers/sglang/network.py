"""ZeroMQ, the bootstrap server's HTTP and Mooncake's byte copy, inside one process."""

import ctypes
import json
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.concurrency import Queue
from hybridcheck.simulator.cpu_torch import patch
from hybridcheck.simulator.placeholders import Anything
from hybridcheck.simulator.threads import world


class Network:
    """One run's."""

    def __init__(self) -> None:
        self.inboxes: list[Queue] = []  # by port, from 1
        self.buffers: dict[int, int] = {}  # the sizes of those that are registered, by address
        self.bootstrap_server: Any = None
        self.on_generate: Callable[[dict[str, Any]], None] = lambda body: None
        self.may_write: Callable[[], bool] = lambda: True


def _network() -> Network:
    network: Network = world.task.process.callbacks["network"]
    return network


class Socket(Anything):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._messages, self._address = Queue(), ""

    def bind_to_random_port(self, *arguments: object, **keywords: object) -> int:
        _network().inboxes.append(self._messages)
        return len(_network().inboxes)

    def connect(self, address: str) -> None:
        self._address = address

    def send_multipart(self, frames: list[bytes], *arguments: object, **keywords: object) -> None:
        _network().inboxes[int(self._address.rpartition(":")[2]) - 1].put([*map(bytes, frames)])

    def recv_multipart(self, flags: int = 0, **keywords: object) -> Any:
        if flags and self._messages.empty():
            raise import_module("zmq").Again
        return self._messages.get()

    socket = get_monitor_socket = classmethod(lambda kind, *_, **__: kind())  # so it serves as the context too


class TransferEngine(Anything):
    def initialize(self, *arguments: object) -> int:
        return 0

    batch_unregister_memory = send_probe = initialize

    def get_rpc_port(self) -> int:
        return 1

    def batch_register_memory(self, addresses: list[int], sizes: list[int]) -> int:
        _network().buffers.update(zip(addresses, sizes, strict=True))
        return 0

    def batch_transfer_sync_write(self, peer: str, sources: list[int], targets: list[int], sizes: list[int]) -> int:
        network = _network()
        if not network.may_write():
            return -1
        for source, target, size in zip(sources, targets, sizes, strict=True):
            if not (is_inside(network.buffers, source, size) and is_inside(network.buffers, target, size)):
                network.may_write = _outside  # SGLang swallows what is raised here
                return -1
            ctypes.memmove(target, source, size)
        return 0


def is_inside(buffers: dict[int, int], address: int, size: int) -> bool:
    return any(base <= address and address + size <= base + length for base, length in buffers.items())


def _outside() -> bool:
    raise TargetFault("transfer-out-of-range", "a transfer reaches outside the registered buffers")


def _request(session: object, method: str, url: str, **options: Any) -> Any:
    network, parts, body = _network(), urlsplit(url), options.get("json") or {}
    reply = import_module("requests").Response()
    reply.status_code, reply._content = 200, b"{}"
    if parts.path == "/generate":
        network.on_generate(body)
        return reply

    async def read_json() -> Any:
        return json.loads(json.dumps(body))

    query = dict(parse_qsl(parts.query)) | {key: str(value) for key, value in (options.get("params") or {}).items()}
    route = next(each for each in network.bootstrap_server.app.router.routes() if each.resource.canonical == parts.path)
    try:
        route.handler(SimpleNamespace(method=method.upper(), query=query, json=read_json)).send(None)
    except StopIteration as done:
        reply.status_code, reply._content = done.value.status, done.value.body
    return reply


def install() -> None:
    import_module("zmq.asyncio")  # which builds on the real context
    patch(import_module("zmq"), Context=Socket)
    patch(import_module("requests").Session, request=_request)
    patch(import_module("mooncake.engine"), TransferEngine=TransferEngine)
