"""Every slot has exactly one owner, and every count that the cache maintains equals a fresh count."""

import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck_reference.events import Audit, Pool


def check_accounting(run: Run) -> Iterator[Finding]:
    """Reports the first audit that fails, since what is wrong in one stays wrong."""
    for step, audit in run.events:
        if isinstance(audit, Audit) and (findings := audit_findings(audit, step)):
            yield from findings
            return


def audit_findings(audit: Audit, step: int) -> list[Finding]:
    problems = [problem for pool in audit.pools if (problem := _ownership_problem(pool))]
    for tally in audit.tallies:
        if tally.recorded != tally.counted:
            subject = re.split(r" [\[(]", tally.name)[0]
            problems.append((f"count.{subject}", f"{tally.name}: recorded as {tally.recorded}, really {tally.counted}"))
    where = "" if audit.worker == "main" else f"on the {audit.worker} worker, "
    return [
        Finding("accounting", f"accounting.{name}".replace(" ", "-"), where + message, step)
        for name, message in problems
    ]


@lru_cache(maxsize=16)
def _every_slot(capacity: int) -> bytes:
    return np.arange(capacity, dtype=np.int64).tobytes()


def _ownership_problem(pool: Pool) -> tuple[str, str] | None:
    owned = np.concatenate([np.empty(0, np.int64), *pool.owners.values()]).astype(np.int64, copy=False)
    owned.sort()
    if owned.tobytes() == _every_slot(pool.capacity):
        return None

    def owners_of(slot: int) -> str:
        return " and ".join(owner for owner, slots in pool.owners.items() for held in slots if held == slot)

    for slot in owned[(owned < 0) | (owned >= pool.capacity)][:1]:
        return f"range.{pool.name}", f"{owners_of(slot)} holds slot {slot}, but there are {pool.capacity} {pool.name}"
    num_owners = np.bincount(owned, minlength=pool.capacity)
    for slot in np.flatnonzero(num_owners > 1)[:1]:
        return f"two-owners.{pool.name}", f"slot {slot} of the {pool.name} belongs to both {owners_of(slot)}"
    return f"leak.{pool.name}", f"{(num_owners == 0).sum()} of {pool.capacity} {pool.name} leaked: nothing owns them"
