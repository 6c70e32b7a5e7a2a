"""What a check returns."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

Kind = Literal["token", "state", "hit", "accounting", "crash", "hang"]
SILENT = "hang.silent"  # each run that has this waits for a watchdog


class Finding(Struct, frozen=True):
    kind: Kind
    # Says what went wrong without naming a request or a number, so that it is the same in every run that has the fault.
    signature: str
    message: str
    step: int = 0
    details: tuple[str, ...] = ()
    # Each request or pool that it harmed in the whole run, and by how many tokens, slots or occurrences.
    harm: tuple[tuple[str, int], ...] = ()

    def is_no_worse_than(self, other: "Finding") -> bool:
        theirs = dict(other.harm)
        return all(amount <= theirs.get(victim, 0) for victim, amount in self.harm)


def by_nearness(findings: Sequence[Finding]) -> list[Finding]:
    """The first is the one to shrink for: the nearest to a cause, and not one that rests on the case's own word."""
    return sorted(findings, key=lambda finding: (rests_on_the_case(finding), finding.kind != "state"))


def rests_on_the_case(finding: Finding) -> bool:
    return finding.signature.startswith(("hit.expect", "token.golden"))


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One for each signature, in order."""
    firsts: dict[str, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.signature, finding)
    return list(firsts.values())
