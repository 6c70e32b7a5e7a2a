"""HTTP between an engine's processes, with no socket: httpx's requests go to the app that uvicorn was given."""

import socket
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.world import world


class _Apps(dict[int, Any]):
    """By port."""


class Server:
    run = do_nothing

    def __init__(self, config: Any) -> None:
        world.shared(_Apps)[config.port] = config.app
        self.started, self.should_exit = True, False


def install() -> None:
    patch(socket, create_server=_listener)
    patch(import_module("uvicorn"), Config=SimpleNamespace, Server=Server)
    for name in filter(find_spec, ("httpx", "httpx2")):
        _install_client(import_module(name))


def _listener(address: tuple[str, int], **options: object) -> Any:
    return SimpleNamespace(getsockname=lambda: address, close=do_nothing)


def _install_client(httpx: Any) -> None:
    async def handle(transport: object, request: Any) -> Any:
        if not (app := world.shared(_Apps).get(request.url.port)):
            raise httpx.ConnectError(f"nothing serves {request.url}")
        return await httpx.ASGITransport(app).handle_async_request(request)

    base = httpx.AsyncBaseTransport
    patch(httpx.AsyncHTTPTransport, __init__=do_nothing, handle_async_request=handle)
    patch(httpx.AsyncHTTPTransport, __aenter__=base.__aenter__, __aexit__=base.__aexit__, aclose=base.aclose)
