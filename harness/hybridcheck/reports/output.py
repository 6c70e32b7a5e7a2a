"""What every command hands to the formats that do not care which command it was."""

import os
import re
import shlex
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybridcheck.core.errors import AdapterFault, UsageError, clip, redact
from hybridcheck.reports.document import Document
from hybridcheck.subjects.results import Report, Result, Verdict

# What GitHub's runner obeys in a log, even after spaces. Its older form counts anywhere in a line.
CI_COMMAND = re.compile(r"^\s*::|##\[")


@dataclass(frozen=True)
class Check:
    """One line of a CI system's list of tests."""

    group: str
    name: str
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    message: str = ""
    details: str = ""
    seconds: float | None = None


@dataclass(frozen=True)
class Output:
    headline: str
    text: str
    document: Document
    checks: Sequence[Check]
    results: Sequence[Result] = ()  # the runs that can be drawn
    report: Report | None = None  # for its changed lines and its history
    summary: str = ""  # the text for a CI system's page, if that has more

    @property
    def verdict(self) -> Verdict:
        return self.document.verdict


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def printable(lines: Sequence[str]) -> str:
    """Names come from users' files and messages from their code. Neither may drive a terminal, a CI or a file."""
    shown = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return "\n".join(CI_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", line) for line in shown)


def command_line(*words: str | Path) -> str:
    """For a shell. A file's name stays a name, even if it looks like an option or has a character that is not shown."""

    def quoted(word: str) -> str:
        if printable([word]) == word:
            return shlex.quote(word)
        octal = (c if c.isalnum() or c in "./" else "".join(f"\\{byte:03o}" for byte in os.fsencode(c)) for c in word)
        return f"\"$(printf '{''.join(octal)}')\""

    names = (f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words)
    return " ".join(["hybridcheck", *(quoted(redact(name) if "{port}" in name else name) for name in names)])


@dataclass(frozen=True)
class Replay:
    """The command that runs a file again, with the options that it needs."""

    words: Sequence[str] = ("verify",)
    settings: Sequence[str] = ()  # the `--set` of config keys, which a case that a search saved has in it
    before_file: Sequence[str] = ()
    findings: str = ""  # the name of the target's records, if it has any


def error_text(error: Exception) -> str:
    if isinstance(error, UsageError):
        return printable([f"error: {error}", *error.details])
    # One that came from another process, or from the end of the work, has its traceback as its message.
    is_text = isinstance(error, AdapterFault) and not error.__cause__
    trace = str(error) if is_text else "".join(traceback.format_exception(error))
    advice = "error: hybridcheck itself failed, which says nothing about the target; please report it"
    return printable([*map(clip, redact(trace).split("\n")), advice])
