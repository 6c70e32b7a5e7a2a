"""NIXL between processes. A write or a notification goes over a Unix socket, and has landed when its call returns."""

import ctypes
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import ClassVar
from zlib import crc32

from hybridcheck.simulator import nixl


class Agent(nixl.nixl_agent):
    folder: ClassVar[Path]

    def __init__(self, agent_name: str, nixl_conf: object = None, instantiate_all: bool = False) -> None:
        super().__init__(agent_name)
        self._lock = threading.Lock()
        listener = Listener(self._address(agent_name), backlog=64)
        threading.Thread(target=self._listen, args=[listener], daemon=True).start()

    def transfer(self, handle: nixl.Handle, notif_msg: bytes = b"") -> str:
        if handle.is_read:
            raise NotImplementedError("between processes, only NIXL's writes are simulated")
        writes = [(target, ctypes.string_at(source, size)) for target, source, size in handle.transfer.pieces]
        self._send(handle.peer, writes, notif_msg or handle.transfer.note)
        handle.state = "DONE"
        return handle.state

    def send_notif(self, remote_agent_name: str | bytes, notif_msg: bytes, backend: str | None = None) -> None:
        self._send(self.known_peer(remote_agent_name), [], notif_msg)

    def get_new_notifs(self, backends: object = ()) -> dict[str, list[bytes]]:
        with self._lock:
            return super().get_new_notifs()

    def _address(self, name: str) -> str:
        return str(self.folder / f"nixl-{crc32(name.encode())}")  # a socket's path must be short

    def _send(self, peer: str, writes: list[tuple[int, bytes]], note: bytes) -> None:
        with Client(self._address(peer)) as connection:
            connection.send((self.name, writes, note))
            connection.recv()

    def _listen(self, listener: Listener) -> None:
        while True:
            with listener.accept() as connection:
                sender, writes, note = connection.recv()
                for target, content in writes:
                    ctypes.memmove(target, content, len(content))
                if note:
                    with self._lock:
                        self.receive(sender, note)
                connection.send(None)


def install(scratch: Path) -> None:
    Agent.folder = scratch
    nixl.install(Agent)
