"""What a check returns."""

from typing import Literal

from msgspec import Struct

Kind = Literal["token", "state", "hit", "accounting", "crash", "hang"]


class Finding(Struct, frozen=True):
    kind: Kind
    # Says what went wrong without naming a request or a number, so that it is the same in every run that has the fault.
    signature: str
    message: str
    step: int = 0
    details: tuple[str, ...] = ()
