"""Errors that are not faults in the harness."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage, input or set-up. The message is one sentence with the cause and the fix; the exit status is 2."""


class TargetFault(Exception):
    """Raised by a target's adapter when it catches the code under test doing harm. It becomes a `crash` finding."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class AdapterFault(Exception):
    """The harness's own side of a target failed. It passes through the runner and is never a finding."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name."""
    names = sorted(known)
    close = get_close_matches(word, names, n=1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(names)}"
