"""What a check returns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Kind = Literal["token", "state", "hit", "accounting", "crash", "hang"]
Harm = tuple[tuple[str, int], ...]
SILENT = "hang.silent"  # each run that has this waits for a watchdog


class Finding(Struct, frozen=True):
    kind: Kind
    # Says what went wrong without naming a request or a number, so that it is the same in every run that has the fault.
    signature: str
    message: str
    step: int = 0
    details: tuple[str, ...] = ()
    # Each request or pool that it harmed in the whole run, and by how many tokens, slots or occurrences.
    harm: Harm = ()

    def is_no_worse_than(self, other: "Finding") -> bool:
        other_harm = dict(other.harm)
        return all(amount <= other_harm.get(victim, 0) for victim, amount in self.harm)


def victim_name(request: str) -> str:
    return f"request {request}"


def harm_to(request: str, amount: int = 1) -> Harm:
    return ((victim_name(request), amount),)


def by_nearness(findings: Sequence[Finding]) -> list[Finding]:
    """The first is the one to shrink for: the nearest to a cause, and not one that rests on the case's own word.

    If a token is wrong, the cause that is wanted is that token's.
    """
    diverged = {victim for each in findings if each.signature == "token.reference" for victim, _ in each.harm}
    return sorted(
        findings,
        key=lambda each: (rests_on_the_case(each), each.kind != "state", diverged.isdisjoint(dict(each.harm))),
    )


def rests_on_the_case(finding: Finding) -> bool:
    return finding.signature.startswith(("hit.expect", "token.golden"))


def first_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One for each signature, in order, with the harm of all that have it added up."""
    firsts: dict[str, Finding] = {}
    harms: dict[str, Counter[str]] = defaultdict(Counter)
    for finding in findings:
        firsts.setdefault(finding.signature, finding)
        for victim, amount in finding.harm:
            harms[finding.signature][victim] += amount
    return [replace(first, harm=tuple(sorted(harms[first.signature].items()))) for first in firsts.values()]
