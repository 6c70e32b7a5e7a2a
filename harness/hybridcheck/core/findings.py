"""What a check returns."""

from collections.abc import Sequence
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


def lead(findings: Sequence[Finding]) -> Finding:
    """The one to keep while a case is shrunk: the nearest to a cause, and not one that rests on the case's own word."""
    return min(findings, key=lambda finding: (rests_on_the_case(finding), finding.kind != "state"))


def rests_on_the_case(finding: Finding) -> bool:
    return finding.signature.startswith(("hit.expect", "token.golden"))
