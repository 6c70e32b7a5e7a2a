"""What a base did in earlier checks, so that it need not run again.

Only a digest of each run is kept. Where the tree's run has that digest, the base did just the same. In any other case
the base runs, so an entry that is damaged or stale costs time and changes no verdict.
"""

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
import numpy as np
import xxhash

from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.documents import write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.trace import Branches, Plan, Reached, Trace

MAX_BASES = 8  # whose files are kept
RUN = re.compile(r"(?P<marks>(\d+ )*)(?P<digest>[0-9a-f]{32})")  # so that a line that was cut short is no run
LOADED = "loaded"  # begins a line with a file that the base loads. Any other begins with the digest of a plan


class BaseRuns:
    """Made before the jobs are. Each appends whole lines to one file."""

    def __init__(self, folder: Path, identity: Iterable[str]) -> None:
        self._path = folder / f"{digest_of([*identity, *map(digest_of_code, map(folder_of, PACKAGES))])}.txt"
        self._runs, self._files = dict[str, str](), frozenset[str]()
        with suppress(OSError, UsageError):  # it is only a cache
            if not self._path.exists():
                write_atomically(self._path, "")
            lines = [line.partition(" ")[::2] for line in self._path.read_text("ascii", "replace").splitlines()]
            self._runs = {plan: run for plan, run in lines if plan != LOADED}
            self._files = frozenset(unquote(path) for word, path in lines if word == LOADED)
            self._path.touch()
            for path in sorted(folder.glob(f"{'[0-9a-f]' * 32}.txt"), key=lambda p: -p.stat().st_mtime)[MAX_BASES:]:
                path.unlink()

    def recall(self, plan: Plan) -> tuple[str, Reached] | None:
        """The digest of its run, and what that reached. A changed file that only the base loads is in the scope too."""
        if not (run := RUN.fullmatch(self._runs.get(_plan_digest(plan), ""))):
            return None
        return run["digest"], Reached(Branches(), frozenset(map(int, run["marks"].split())), self._files)

    def keep(self, plan: Plan, trace: Trace, digest: str) -> None:
        new_files = trace.reached.files - self._files if trace.reached else frozenset()
        self._files |= new_files
        lines = [f"{LOADED} {quote(path, errors='replace')}\n" for path in sorted(new_files)]
        marks = sorted(trace.reached.marks) if trace.reached else []
        if self._runs.get(key := _plan_digest(plan)) != (run := " ".join([*map(str, marks), digest])):
            self._runs[key] = run
            lines.append(f"{key} {run}\n")
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write("".join(lines).encode())


def run_digest(trace: Trace, sources: Iterable[Path] = ()) -> str:
    """Without the folders of `sources`, which tracebacks name, and in which alone two sides may differ."""
    events = [(frame.step, [(type(event).__name__, event) for event in frame.events]) for frame in trace.frames]
    encoded = msgspec.json.encode([events, trace.failure, trace.undriven, trace.misfits], enc_hook=_plain)
    for folder in sources:
        encoded = encoded.replace(os.fsencode(folder), b"")
    return xxhash.xxh3_128_hexdigest(encoded)


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, enc_hook=_plain))


def digest_of_code(folder: Path) -> str:
    """A version's number does not change with each commit."""
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


def _plan_digest(plan: Plan) -> str:
    return digest_of([type(plan.config).__name__, plan])


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, range | np.generic):
        return repr(value)
    return secrets.token_hex()  # what we cannot read equals nothing
