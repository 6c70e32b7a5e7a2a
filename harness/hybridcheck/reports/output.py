"""What every command hands to the formats that do not care which command it was."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hybridcheck.subjects.results import Result, Verdict


@dataclass(frozen=True)
class Check:
    """One line of a CI system's list of tests."""

    group: str
    name: str
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    message: str = ""
    details: str = ""


@dataclass(frozen=True)
class Output:
    verdict: Verdict
    headline: str
    text: str
    json: str
    checks: Sequence[Check]
    results: Sequence[Result] = ()  # the runs that can be drawn


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def printable(lines: Sequence[str]) -> str:
    """Names come from users' files and messages from their code. Neither may drive a terminal or break a file."""
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
