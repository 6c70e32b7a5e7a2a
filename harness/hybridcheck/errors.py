"""The one error that is the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage, input or set-up. The message is one sentence with the cause and the fix; the exit status is 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name."""
    names = sorted(known)
    close = get_close_matches(word, names, n=1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(names)}"
