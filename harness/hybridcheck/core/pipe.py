"""The pipe to a child process, whose Python may be of another version than ours."""

import io
import pickle
import socket
from multiprocessing.connection import Connection
from pathlib import Path, PurePath
from typing import Any

PROTOCOL = 4  # from 5 on, a NumPy array names a module that older releases of NumPy lack


class Pipe(Connection):
    def send(self, message: object) -> None:
        _Pickler(buffer := io.BytesIO(), PROTOCOL).dump(message)
        self.send_bytes(buffer.getbuffer())


def open_pipe() -> tuple[Pipe, Pipe]:
    near_end, far_end = socket.socketpair()
    for end in (near_end, far_end):
        end.setblocking(True)  # whatever default a library has set
    return Pipe(near_end.detach()), Pipe(far_end.detach())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A pickle names the module of each class, and the standard library moves `Path` between its modules."""
        return (_path, (str(value),)) if isinstance(value, PurePath) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)
