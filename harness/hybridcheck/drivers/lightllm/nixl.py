"""Stands in for NIXL, below LightLLM's transporter: notifications arrive at once, and a write when the wire says."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.threads import world

T = TypeVar("T")
Span = tuple[int, ...]  # an address, a number of bytes, and more that does not matter here
Pages = tuple[str, list[Span]]  # whose they are, with "" for one's own


@dataclass
class Write:
    source: NDArray[np.uint8]
    destination: NDArray[np.uint8]
    state: str = "PROC"
    is_released: bool = False


class Agent:
    def __init__(self, name: str, *arguments: object, **keywords: object) -> None:
        self._name, self._process = name, world.task.process
        self._agents: dict[str, Agent] = self._process.callbacks["agents"]
        self._send: Callable[[Callable[[bool], bool]], None] = self._process.callbacks["send_page"]
        self._agents[name] = self
        self._peers = {name}  # whose metadata it has been given. It can reach no other
        self._notifications: dict[str, list[bytes]] = {}
        self._regions: dict[int, NDArray[np.uint8]] = {}

    def get_agent_metadata(self, *arguments: object, **keywords: object) -> bytes:
        return self._name.encode()

    def add_remote_agent(self, metadata: bytes, *arguments: object, **keywords: object) -> str:
        self._peers.add(name := _checked(metadata, bytes).decode())
        return name

    def register_memory(self, tensor: torch.Tensor, *arguments: object, **keywords: object) -> list[tuple[Any, ...]]:
        self._regions[tensor.data_ptr()] = region = tensor.view(torch.uint8).view(-1).numpy()
        return [(tensor.data_ptr(), len(region), 0, "")]

    def get_serialized_descs(self, spans: list[Span], *arguments: object, **keywords: object) -> bytes:
        return pickle.dumps(spans)

    def deserialize_descs(self, serialized: bytes, *arguments: object, **keywords: object) -> Any:
        return pickle.loads(_checked(serialized, bytes))

    def get_xfer_descs(self, spans: list[Span], *arguments: object, **keywords: object) -> list[Span]:
        return spans

    def prep_xfer_dlist(self, name: str, spans: list[Span], *arguments: object, **keywords: object) -> Pages:
        return name, spans

    def send_notif(self, remote_agent_name: str, notif_msg: bytes, *arguments: object, **keywords: object) -> None:
        peer = self._agent(remote_agent_name)
        peer._notifications.setdefault(self._name, []).append(notif_msg)
        peer._process.stir()

    def get_new_notifs(self, *arguments: object, **keywords: object) -> dict[str, list[bytes]]:
        new, self._notifications = self._notifications, {}
        return new

    def make_prepped_xfer(
        self, verb: str, own: Pages, own_indexes: list[int], other: Pages, other_indexes: list[int], *_: Any, **__: Any
    ) -> Write:
        pages = self._page(own, own_indexes), self._page(other, other_indexes)
        if len(pages[0]) != len(pages[1]):
            raise LibraryError("transport", f"a page of {len(pages[0])} bytes is sent to one of {len(pages[1])}")
        return Write(*pages) if verb == "WRITE" else Write(*pages[::-1])

    def transfer(self, write: Write, *arguments: object, **keywords: object) -> None:
        def end(ok: bool) -> bool:
            if ok and not write.is_released:
                write.destination[:] = write.source
            write.state = "DONE" if ok else "ERR"
            self._process.stir()
            return not write.is_released

        self._send(end)

    def check_xfer_state(self, handle: Write, *arguments: object, **keywords: object) -> str:
        return _checked(handle, Write).state

    def release_xfer_handle(self, handle: Write, *arguments: object, **keywords: object) -> None:
        _checked(handle, Write).is_released = True

    def remove_remote_agent(self, agent: str, *arguments: object, **keywords: object) -> None:
        self._peers.discard(agent)

    def release_dlist_handle(self, *arguments: object, **keywords: object) -> None:
        pass

    deregister_memory = release_dlist_handle

    def _agent(self, name: str) -> "Agent":
        if name not in self._peers & self._agents.keys():
            raise LibraryError("transport", f"no agent called {name!r} has been added")
        return self._agents[name]

    def _page(self, pages: Pages, indexes: list[int]) -> NDArray[np.uint8]:
        (name, spans), [index] = _checked(pages, tuple), indexes
        if index in range(len(spans)):
            for base, region in self._agent(name or self._name)._regions.items():
                if 0 <= (start := spans[index][0] - base) <= len(region) - spans[index][1]:
                    return region[start : start + spans[index][1]]
        raise LibraryError("transport", f"page {index} of a transfer lies outside the memory that was registered")


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise LibraryError("transport", f"it was given {value!r:.60} in place of a {kind.__name__}")
    return value
