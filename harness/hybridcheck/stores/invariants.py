"""What every store is held to. docs/stores.md says more."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Invariant = Literal[
    "round-trip",
    "bounds",
    "lookup",
    "honest-hit",
    "whole-block",
    "visible",
    "damage",
    "identity",
    "options",
    "tasks",
    "hybrid",
    "tokens",
    "serialisation",
]
CLAIMS: dict[Invariant, str] = {
    "round-trip": "a load equals the dump, in every tensor",
    "bounds": "nothing but the destination changes",
    "lookup": "batch, prefix and reverse lookups agree",
    "honest-hit": "a hit loads, and a failure makes no hit",
    "whole-block": "a block is seen whole or not at all",
    "visible": "a dump can be found, or says that it failed",
    "damage": "a damaged file is refused, and can be repaired",
    "identity": "another model, dtype, layout, size or rank misses",
    "options": "options change no byte, or are refused at start",
    "tasks": "every call ends, and writes nothing afterwards",
    "hybrid": "a hybrid hit is one that every pool can restore",
    "tokens": "tokens after a restore equal those recomputed",
    "serialisation": "a slow copy holds up nothing else",
}
# Only ever turns what would be a hang into a failure. No check passes because time has run out.
# They are counted by `core.watchdog`, so a busy machine does not use them up.
WATCHDOG_SECONDS = 10
FAILURES = (OSError, RuntimeError)  # how a store says that a call failed. Anything else is a crash


class Broken(Exception):
    """`signature` begins with the invariant."""

    def __init__(self, signature: str, message: str) -> None:
        super().__init__(message)
        self.signature = signature


class Refused(Exception):
    """The store will not start with a geometry or with options, which is its right."""


@dataclass
class Outcome:
    """Of one case."""

    violations: dict[str, str] = field(default_factory=dict)  # messages by signature, all from one step
    step: int = 0
    checks: Counter[Invariant] = field(default_factory=Counter)
    not_promised: set[Invariant] = field(default_factory=set)  # the store lacked what a step needed
    refusal: str = ""  # why the store would not start with the case's geometry
