"""Removes the shared memory, lock files and sockets that a server has made, however its processes end."""

import ctypes
import fcntl
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.synchronize import SemLock
from pathlib import Path
from typing import Any

from hybridcheck.simulator.patching import patch

SHARED_FOLDERS = ("/tmp", "/dev/shm")
IPC_CREAT, IPC_RMID = 0o1000, 0
_libc = ctypes.CDLL(None)


def start(lock: Path) -> None:
    """Must come before any thread. The janitor has a shared lock on that file until it has done its work."""
    source, sink = os.pipe()
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fork() == 0:
            try:
                os.setsid()  # so that it outlives the kill of the server's group
                os.close(sink)
                _sweep(source)
            finally:
                os._exit(0)
    os.close(source)
    _watch(lambda made: os.write(sink, f"{json.dumps(made)}\n".encode()))


def _sweep(source: int) -> None:
    """Its input ends when the last of the server's processes does. A number is a System V segment's."""
    with os.fdopen(source) as lines:
        for made in [*map(json.loads, lines)]:
            if isinstance(made, int):
                _libc.shmctl(made, IPC_RMID, None)
            else:
                with suppress(OSError):
                    Path(made).unlink()


def _watch(note: Callable[[str | int], object]) -> None:
    def before_making(path: object) -> None:
        if isinstance(path, str) and path.rpartition("/")[0] in SHARED_FOLDERS and not os.path.lexists(path):
            note(path)

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_CREAT and not isinstance(arguments[0], int):
            before_making(os.fsdecode(arguments[0]))
        elif event == "socket.bind":
            before_making(arguments[1])

    def open_segment(name: str, flags: int, mode: int = 0o600) -> Any:
        if flags & os.O_CREAT:
            before_making(f"/dev/shm/{name.lstrip('/')}")
        return shm_open(name, flags, mode)

    def name_semaphore() -> str:
        name: str = make_name()
        before_making(f"/dev/shm/sem.{name.lstrip('/')}")
        return name

    def bind(socket: object, url: str) -> Any:
        before_making(url.removeprefix("ipc://"))
        return zmq_bind(socket, url)

    def get_segment(key: int, size: int, flags: int) -> int:
        is_new = flags & IPC_CREAT and _libc.shmget(key, ctypes.c_size_t(0), 0) < 0
        number: int = _libc.shmget(key, ctypes.c_size_t(size), flags)
        if is_new and number >= 0:
            note(number)
        return number

    def look_up(library: Any, name: str) -> Any:
        return (lambda *arguments: get_segment(*arguments)) if name == "shmget" else function_of(library, name)

    segments, zmq_socket = import_module("_posixshmem"), import_module("zmq").Socket
    shm_open, make_name, zmq_bind = segments.shm_open, SemLock._make_name, zmq_socket.bind  # type: ignore[attr-defined]
    function_of = ctypes.CDLL.__getitem__
    _libc.shmget  # noqa: B018 (which it then keeps, as the real one)
    sys.addaudithook(on_event)
    patch(segments, shm_open=open_segment)
    patch(SemLock, _make_name=staticmethod(name_semaphore))
    patch(zmq_socket, bind=bind)
    patch(ctypes.CDLL, __getitem__=look_up)
