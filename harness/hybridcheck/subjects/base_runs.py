"""What a base did in earlier checks, so that it need not run again.

Only a digest of each run is kept. Where the tree's run has that digest, the base did just the same. In any other case
the base runs, so an entry that is damaged or stale costs time and changes no verdict.
"""

import secrets
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from hybridcheck.core.child_process import PACKAGES, folder_of
from hybridcheck.core.documents import write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.trace import Plan, Trace

MAX_BASES = 8  # whose files are kept


class BaseRuns:
    """Made before the jobs are. Each appends whole lines to one file: a plan's digest, and its run's."""

    def __init__(self, folder: Path, identity: Iterable[str], unproven: Iterable[Set[int]]) -> None:
        """Each of `unproven` is a deleted line, as the base's marks of which any shows that it ran."""
        self._path = folder / f"{digest_of([*identity, _own_digest()])}.txt"
        self._unproven, self._digests = [*unproven], dict[str, str]()
        with suppress(OSError, UsageError):  # it is only a cache
            if not self._path.exists():
                write_atomically(self._path, "")
            lines = (line.partition(" ") for line in self._path.read_text("ascii", "replace").splitlines())
            self._digests = {plan: run for plan, _, run in lines}
            self._path.touch()
            for path in sorted(folder.glob(f"{'[0-9a-f]' * 32}.txt"), key=lambda p: -p.stat().st_mtime)[MAX_BASES:]:
                path.unlink()

    def recall(self, plan: Plan) -> str | None:
        """None until the base has been seen to run the code that the change deletes."""
        return None if self._unproven else self._digests.get(_plan_digest(plan))

    def keep(self, plan: Plan, trace: Trace, digest: str) -> None:
        if reached := trace.reached:
            self._unproven = [marks for marks in self._unproven if marks.isdisjoint(reached.marks)]
        if self._digests.get(key := _plan_digest(plan)) != digest:
            self._digests[key] = digest
            with suppress(OSError), self._path.open("ab", buffering=0) as file:
                file.write(f"{key} {digest}\n".encode())


def run_digest(trace: Trace) -> str:
    events = [(frame.step, [(type(event).__name__, event) for event in frame.events]) for frame in trace.frames]
    return digest_of([events, trace.failure, trace.undriven, trace.misfits])


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, enc_hook=_plain))


def _plan_digest(plan: Plan) -> str:
    return digest_of([type(plan.config).__name__, plan])


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, range | np.generic):
        return repr(value)
    return secrets.token_hex()  # what we cannot read equals nothing


@cache
def _own_digest() -> str:
    """Of our own code, since the version's number does not change with each commit."""
    paths = (path for package in PACKAGES for path in sorted(folder_of(package).rglob("*.py")))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))
