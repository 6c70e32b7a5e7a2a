"""Errors that are not faults in the harness."""

import os
import re
import traceback
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a store's interpreter has no msgspec
    from hybridcheck.core.findings import Finding

KEY_VARIABLE = "HYBRIDCHECK_API_KEY"
SHORT_KEY_CHARACTERS = 8
QUOTED_CHARACTERS = 2000


class UsageError(Exception):
    """Bad usage, input or set-up. The message is one sentence with the cause and the fix; the exit status is 2."""

    def __init__(self, *arguments: object, details: Sequence[str] = ()) -> None:
        super().__init__(*arguments)
        self.details = details  # lines to show below it


class MachineFault(UsageError):
    """The machine failed a run, as a full disk does. It says nothing about the target, so nothing may catch it."""


class Undrivable(UsageError):
    """One part of a target, such as a mode, cannot be run. Runs that need it are inconclusive, and the rest go on."""

    def __init__(self, *arguments: object, part: str = "", details: Sequence[str] = ()) -> None:
        super().__init__(*arguments, details=details)
        self.part = part


class Misfit(Undrivable):
    """A probe, which `part` names, does not fit the tree. The run is made again without it."""


class CannotStart(UsageError):
    """The target's own code raised as it was imported or built. `check` makes that a finding if the base starts."""

    def __init__(self, *arguments: object, cause: BaseException | None = None) -> None:
        super().__init__(*arguments)
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        self.frames = [(frame.filename, frame.lineno or 0) for frame in frames]
        if isinstance(cause, SyntaxError):
            self.frames.append((cause.filename or "", cause.lineno or 0))
        self.exception = type(cause).__name__
        self.summary = clip(f"{self.exception}: {cause}")


class OnlyTheBaseStarts(UsageError):
    def __init__(self, *arguments: object, cause: "CannotStart | Undrivable | Finding | None" = None) -> None:
        super().__init__(*arguments)
        self.cause = cause


class TargetFault(Exception):
    """Raise it on catching the code under test doing harm. It becomes the finding `crash.NAME`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class AdapterFault(Exception):
    """The harness itself failed, perhaps on its side of a target. It is never a finding."""


class TargetGone(Exception):
    """The target has died and cannot be brought back. What was found so far is reported."""


def redact(text: str) -> str:
    """For what a server says and the command that starts it. A key like `test` or `1` is masked only as a word."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if len(key) >= SHORT_KEY_CHARACTERS:
        return text.replace(key, "***")
    return re.sub(rf"(?<![\w./-]){re.escape(key)}(?![\w/-]|\.\w)", "***", text) if key else text


def clip(text: str) -> str:
    """For outside code's output and messages, which may be of any length."""
    half = QUOTED_CHARACTERS // 2
    return text if len(text) <= QUOTED_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name."""
    names = sorted(known)
    close = get_close_matches(word, names, n=1)
    return f"did you mean `{close[0]}`?" if close else f"use one of {', '.join(names)}"
