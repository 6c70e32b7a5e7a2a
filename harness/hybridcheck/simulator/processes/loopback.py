"""Keeps a server on loopback. Its metrics and its ranks' store would listen on every interface, whatever its --host."""

import os
import socket
import subprocess
from collections.abc import Callable
from functools import partial
from importlib import import_module
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch

from hybridcheck.simulator.patching import patch

LOOPBACK = "127.0.0.1"
WILDCARDS = {"": LOOPBACK, "*": LOOPBACK, "0.0.0.0": LOOPBACK, "localhost": LOOPBACK, "::": "::1"}


def install(scratch: Path) -> None:
    """Native libraries open their own sockets, and are told which interface to take."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    for name in ("bind", "connect", "connect_ex"):
        setattr(socket.socket, name, _confined(getattr(socket.socket, name)))
    zmq_socket = import_module("zmq").Socket
    patch(zmq_socket, bind=_confined_url(zmq_socket.bind), connect=_confined_url(zmq_socket.connect))
    patch(socket, gethostname=lambda: "localhost")
    patch(subprocess, run=partial(_run, subprocess.run))
    distributed = torch.distributed
    patch(distributed, init_process_group=partial(_meet_in_a_file, distributed.init_process_group, scratch))


def on_loopback(host: str) -> str:
    own = WILDCARDS.get(host, host)
    try:
        if ip_address(own).is_loopback:
            return own
    except ValueError:
        pass
    raise PermissionError(f"{host} is not loopback, and a server under test may reach nothing else")


def _confined(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(own: socket.socket, address: Any) -> Any:
        if own.family in (socket.AF_INET, socket.AF_INET6):
            address = (on_loopback(address[0]), *address[1:])
        return method(own, address)

    return call


def _confined_url(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(own: object, url: str) -> Any:
        if url.startswith("tcp://"):
            host, _, port = url.removeprefix("tcp://").rpartition(":")
            url = f"tcp://{on_loopback(host)}:{port}"
        return method(own, url)

    return call


def _run(run: Callable[..., Any], command: Any, *arguments: Any, **keywords: Any) -> Any:
    """An engine asks `hostname` for the address that it tells its peers."""
    return run(["echo", LOOPBACK] if command[:1] == ["hostname"] else command, *arguments, **keywords)


def _meet_in_a_file(
    start: Callable[..., None], scratch: Path, backend: Any = None, init_method: str = "", **options: Any
) -> None:
    start(backend, f"file://{scratch}/ranks-{init_method.rpartition(':')[2]}", **options)
