"""A copy between memories, as the fakes announce it. The session then says how long it takes and whether it fails."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hybridcheck.simulator.world import world

Kind = Literal["to host", "to device", "to disk", "from disk", "network"]
# status: half of it lands, and its status is then an error. raise: the call that would start it raises.
# late: it is reported as failed at once, and lands all the same, even after its handle is released.
Failure = Literal["status", "raise", "late"]
RUBBISH = 0xA5


class Piece(NamedTuple):
    target: int
    source: int
    size: int


@dataclass(eq=False)
class Transfer:
    kind: Kind
    pieces: Sequence[Piece] = ()  # none if it is a kernel's
    note: bytes = b""  # what the peer is told when it has landed
    details: Any = None  # that only its library has
    # The session sets the rest.
    num_steps: int = 0
    failure: Failure | None = None
    listeners: list[Callable[[bool], None]] = field(default_factory=list)
    on_read: Callable[[], None] | None = None  # as it reads its source

    def announce(self) -> None:
        if world.process.owner:
            world.process.owner.on_transfer(self)

    def begin(self) -> None:
        if self.on_read:
            self.on_read()

    def end(self, is_ok: bool) -> None:
        for listener in self.listeners:
            listener(is_ok)

    def halves(self) -> tuple[list[Piece], list[Piece]]:
        """Of its pieces, or of the bytes of its only one."""
        pieces = [*self.pieces]
        if len(pieces) == 1:
            target, source, size = pieces[0]
            pieces = [Piece(target, source, size // 2), Piece(target + size // 2, source + size // 2, size - size // 2)]
        return pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]


def move(pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        ctypes.memmove(*piece)


def scribble(spans: Iterable[tuple[int, int]]) -> None:
    """Leaves rubbish at each address, for that many bytes."""
    for address, size in spans:
        ctypes.memset(address, RUBBISH, size)


def is_inside(regions: Iterable[tuple[int, int]], address: int, size: int) -> bool:
    return any(base <= address and address + size <= base + length for base, length in regions)
