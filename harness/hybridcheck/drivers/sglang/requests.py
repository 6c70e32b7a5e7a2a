"""A request as the tokenizer manager and the probes know it."""

from dataclasses import dataclass
from typing import Any

from hybridcheck.session import Tracked


@dataclass(eq=False)
class Served(Tracked):
    is_rebootstrap: bool = False  # a decode node has asked for it again
    num_emitted: int = 0
    ending: dict[str, Any] | None = None  # what its client was told
    reported_tokens: int | None = None  # of its hit, in all tiers
    cause: str = ""  # of an error
    # Only probes can tell the rest.
    req: Any = None  # SGLang's own, once the scheduler has made it
    last_decode: range | None = None  # the positions of its last step, if that only decoded
    slots: bytes = b""  # of its tokens, after its last step
    is_admitted: bool = False  # ever
    was_retracted: bool = False
    loaded_tokens: int = 0  # from the host, for its next admission
    gap: range | None = None  # the positions that a decode node has promised, and has not yet put in its row

    @property
    def rid(self) -> str:
        return f"{self.number}."  # an abort takes every id that begins with its own


def number_of(rid: str) -> int:
    return int(rid.rstrip("."))
