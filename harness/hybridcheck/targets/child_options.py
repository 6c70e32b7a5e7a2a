"""What a child process is asked beyond running its target: where to import from, what to trace, and what to plant."""

import os
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from hybridcheck.changes.marks import Mark
from hybridcheck.changes.mutations import Mutation

VARIABLE = "HYBRIDCHECK_CHILD_OPTIONS"


class ChildOptions(Struct, frozen=True):
    folder: str | None = None  # to run in
    imports: tuple[str, ...] = ()  # go before all else on its path
    off_limits: frozenset[str] = frozenset()  # the other side's files, with which a tree would be compared with itself
    names: dict[str, str] = {}  # renames, beyond those of its own hybridcheck.yaml
    always_traces: bool = False  # every run, and its imports
    scope: tuple[str, ...] = ()  # patterns of the files to trace, beyond the target's own
    driver: str | None = None  # the folder of one to use in place of its own
    mutation: Mutation | None = None
    root: str | None = None  # of a side of a change. Each run then says which of its files and marks it reached
    marks: tuple[Mark, ...] = ()
    counts_native_lines: bool = False  # under `root`
    is_template: bool = False  # then it only imports, and its forks do the work


@cache
def given() -> ChildOptions:
    path = os.environ.get(VARIABLE)
    return msgspec.json.decode(Path(path).read_bytes(), type=ChildOptions) if path else ChildOptions()
