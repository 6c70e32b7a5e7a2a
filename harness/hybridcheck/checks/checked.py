"""What a check returns: what it found, and how much it looked at to find it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from hybridcheck.core.findings import Finding
from hybridcheck.core.merging import add_fields

# What every report counts, and why a count is zero if no check has a better reason.
EXAMINED = {
    "tokens": "no request got as far as its first token",
    "cells": "no forward pass ran",
    "hits_owed": "no request had a required hit",
    "slots": "no run got as far as an audit",
    "cached_pages": "the target showed none",
    "pd_pages": "nothing was handed off",
}


@dataclass
class Checked:
    findings: list[Finding] = field(default_factory=list)
    examined: Counter[str] = field(default_factory=Counter)  # by a key of EXAMINED
    not_checked: dict[str, str] = field(default_factory=dict)  # reasons, by what they leave out
    missing_evidence: set[str] = field(default_factory=set)  # those of them that the target should have shown
    doubts: list[str] = field(default_factory=list)  # what could be neither confirmed nor faulted
    handled: dict[str, str] = field(default_factory=dict)  # exceptions that the target caught and logged, by place
    paths: Counter[str] = field(default_factory=Counter)
    tainted: set[str] = field(default_factory=set)  # requests whose wrong tokens a state finding accounts for
    unused_keys: set[str] = field(default_factory=set)  # of the case, which had no effect on this run

    def lack_evidence(self, what: str, reason: str) -> None:
        self.not_checked.setdefault(what, reason)
        self.missing_evidence.add(what)


def together(parts: Iterable[Checked]) -> Checked:
    total = Checked()
    for part in parts:
        add_fields(total, part, (name for name, value in vars(part).items() if value))
    return total
