"""The `nixl` package's agents, in one process. `make test-vllm` holds them to the real ones.

A transfer lands in two halves, and its notification follows. Other notifications arrive at once.
"""

import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor

from hybridcheck.execution.blame import LibraryError
from hybridcheck.simulator.patching import do_nothing, patch
from hybridcheck.simulator.placeholders import unmodelled
from hybridcheck.simulator.streams import Span, races_of
from hybridcheck.simulator.transfers import Piece, Transfer, is_inside, move, scribble
from hybridcheck.simulator.world import world

T = TypeVar("T")
OWN = ("", "NIXL_INIT_AGENT")


class NixlError(LibraryError):
    def __init__(self, message: str) -> None:
        super().__init__("transport", message)


class nixlNotFoundError(NixlError):
    pass


class nixlInvalidParamError(NixlError):
    pass


class nixlBackendError(NixlError):
    pass


class nixlRemoteDisconnectError(NixlError):
    pass


class Descriptors(list[tuple[Any, ...]]):
    """Each is an address, a size and a device. One for registering also has a label."""

    def descCount(self) -> int:
        return len(self)


@dataclass
class Prepared:
    peer: str
    descriptors: Descriptors


class Handle:
    def __init__(self, agent: "nixl_agent", peer: str, pieces: list[Piece], note: bytes, is_read: bool) -> None:
        self.agent, self.peer, self.transfer = agent, peer, Transfer("network", pieces, note)
        self.state, self.is_cancelled, self.is_read = "NEW", False, is_read

    def post(self) -> None:
        transfer = self.transfer
        transfer.announce()
        if transfer.failure == "raise":
            transfer.end(False)
            raise nixlBackendError("the schedule makes this transfer fail")
        self.state, self._races = "PROC", races_of(transfer.pieces)
        first, second = transfer.halves()
        world.later(transfer.num_steps // 2, lambda: None if self.is_cancelled else move(first))
        world.later(transfer.num_steps, lambda: None if self.is_cancelled else self._land(second))
        if transfer.failure == "late":
            self._end("ERR")

    def release(self) -> None:
        self.is_cancelled = self.transfer.failure != "late"

    def _land(self, rest: list[Piece]) -> None:
        if self.transfer.failure == "status":
            self._end("ERR")
            return
        move(rest)
        scribble(self._races)
        if self.state == "PROC":
            self._end("DONE")
            if self.transfer.note:
                _agents()[self.peer].receive(self.agent.name, self.transfer.note)

    def _end(self, state: str) -> None:
        self.state = state
        self.transfer.end(state == "DONE")
        self.agent.process.wake_pollers()


class _Agents(dict[str, "nixl_agent"]):
    pass


class nixl_agent:
    """Its arguments have the real one's names. Those that only choose a backend or a kind of memory are ignored."""

    create_backend = release_dlist_handle = do_nothing

    def __init__(self, agent_name: str, nixl_conf: object = None, instantiate_all: bool = False) -> None:
        self.name, self.process, _agents()[agent_name] = agent_name, world.process, self
        self._regions: list[Span] = []
        self._peers: dict[str, list[Span]] = {}  # what each had registered when it gave its metadata
        self._notes: dict[str, list[bytes]] = defaultdict(list)

    def get_plugin_list(self) -> list[str]:
        return ["UCX"]

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Descriptors:
        return Descriptors((*each, "") for each in _descriptors(descs))

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Descriptors:
        return _descriptors(descs)

    def register_memory(self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()) -> Descriptors:
        descriptors = self.get_reg_descs(reg_list)
        self._regions += (each[:2] for each in descriptors)
        return descriptors

    def deregister_memory(self, dereg_list: Descriptors, backends: Sequence[str] = ()) -> None:
        self._regions = [each for each in self._regions if each not in {own[:2] for own in dereg_list}]

    def get_serialized_descs(self, descs: Descriptors) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return pickle.loads(_checked(serialized_descs, bytes))

    def get_agent_metadata(self) -> bytes:
        return pickle.dumps((self.name, self._regions))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        name, regions = pickle.loads(_checked(metadata, bytes))
        self._peers[name] = regions
        return str(name).encode()

    def remove_remote_agent(self, agent: str | bytes) -> None:
        self._peers.pop(_text(agent), None)

    def check_remote_metadata(self, agent: str | bytes, descs: object = None) -> bool:
        return _text(agent) in self._peers

    def prep_xfer_dlist(
        self, agent_name: str | bytes, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> Prepared:
        peer, descriptors = _text(agent_name), _descriptors(xfer_list)
        regions = self._regions if peer in OWN else self._peers[self.known_peer(peer)]
        if not all(is_inside(regions, address, size) for address, size, _ in descriptors):
            raise nixlNotFoundError("a descriptor lies outside the memory that was registered")
        return Prepared(peer, descriptors)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: Prepared,
        local_indices: Iterable[int],
        remote_xfer_side: Prepared,
        remote_indices: Iterable[int],
        notif_msg: bytes = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> Handle:
        near, far = _chosen(local_xfer_side, local_indices), _chosen(remote_xfer_side, remote_indices)
        return self._handle(operation, near, far, remote_xfer_side.peer, notif_msg)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: Descriptors,
        remote_descs: Descriptors,
        remote_agent: str | bytes,
        notif_msg: bytes = b"",
        backends: Sequence[str] = (),
    ) -> Handle:
        near, far = self.prep_xfer_dlist("", local_descs), self.prep_xfer_dlist(remote_agent, remote_descs)
        return self._handle(operation, near.descriptors, far.descriptors, far.peer, notif_msg)

    def transfer(self, handle: Handle, notif_msg: bytes = b"") -> str:
        _checked(handle, Handle).transfer.note = notif_msg or handle.transfer.note
        handle.post()
        return "PROC"

    def check_xfer_state(self, handle: Handle) -> str:
        return _checked(handle, Handle).state

    def get_xfer_telemetry(self, handle: Handle) -> SimpleNamespace:
        pieces = handle.transfer.pieces
        total = sum(piece.size for piece in pieces)
        return SimpleNamespace(startTime=0, postDuration=1, xferDuration=1, totalBytes=total, descCount=len(pieces))

    def release_xfer_handle(self, handle: Handle) -> None:
        _checked(handle, Handle).release()

    def send_notif(self, remote_agent_name: str | bytes, notif_msg: bytes, backend: str | None = None) -> None:
        _agents()[self.known_peer(remote_agent_name)].receive(self.name, notif_msg)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        notes, self._notes = dict(self._notes), defaultdict(list)
        return notes

    def receive(self, sender: str, note: bytes | str) -> None:
        self._notes[sender].append(note.encode() if isinstance(note, str) else note)
        self.process.wake_pollers()

    def known_peer(self, name: str | bytes) -> str:
        if (peer := _text(name)) not in self._peers:
            raise nixlNotFoundError(f"no agent called {peer!r} has been added")
        return peer

    def _handle(self, operation: str, near: Descriptors, far: Descriptors, peer: str, note: bytes) -> Handle:
        self.known_peer(peer)
        if not near or [each[1] for each in near] != [each[1] for each in far]:
            raise nixlInvalidParamError("the two sides of a transfer differ in their sizes")
        pairs = zip(near, far, strict=True) if operation == "READ" else zip(far, near, strict=True)
        pieces = [Piece(target[0], source[0], target[1]) for target, source in pairs]
        return Handle(self, peer, pieces, note, operation == "READ")


def _agents() -> _Agents:
    agents: _Agents = world.shared(_Agents)
    return agents


def _descriptors(given: Any) -> Descriptors:
    """From tensors or from rows. A row of five numbers goes on with a stride and a count."""
    descriptors = Descriptors()
    for row in [given] if isinstance(given, Tensor) else given:
        if isinstance(row, Tensor):
            descriptors.append((row.data_ptr(), row.numel() * row.element_size(), 0))
        else:
            address, size, stride, count = map(int, (*row[:2], *row[3:]) if len(row) == 5 else (*row[:2], 0, 1))
            descriptors += ((address + index * stride, size, 0) for index in range(count))
    return descriptors


def _chosen(side: Prepared, indices: Iterable[int]) -> Descriptors:
    descriptors, places = _checked(side, Prepared).descriptors, [*map(int, indices)]
    if not all(0 <= place < len(descriptors) for place in places):
        raise nixlInvalidParamError("a transfer names a descriptor that was not prepared")
    return Descriptors(descriptors[place] for place in places)


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise nixlInvalidParamError(f"it was given {value!r:.60} in place of a {kind.__name__}")
    return value


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _unmodelled(name: str) -> type:
    """An engine takes an ImportError to mean that there is no NIXL, and would fail later for that."""
    if name.startswith("__"):
        raise AttributeError(name)
    return unmodelled()


def install(agent: type = nixl_agent) -> None:
    members = {name: value for name, value in globals().items() if name.startswith("nixl")}
    members |= {"nixl_agent": agent, "nixl_agent_config": SimpleNamespace, "nixlXferTelemetry": SimpleNamespace}
    members["nixl_thread_sync_t"] = SimpleNamespace(NIXL_THREAD_SYNC_RW=1, NIXL_THREAD_SYNC_STRICT=2)
    members["nixlBind"] = SimpleNamespace(**members)
    for name in ("nixl", "nixl._api", "nixl._bindings"):
        sys.modules[name] = module = ModuleType(name)
        patch(module, __spec__=ModuleSpec(name, None), __getattr__=_unmodelled, **members)
