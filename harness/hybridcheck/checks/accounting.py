"""Every slot has exactly one owner, nobody reads a free one, and every count equals a fresh count."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck.execution.audits import is_partition, owned_slots, stale_read, unheld_slots
from hybridcheck_reference.events import Audit, Pool, Ran

# The owners that are requests: all of them, or one by its id.
REQUESTS = re.compile(r"(the )?(running |live |active )?(requests?|reqs?)( (?P<id>.+))?", re.DOTALL)


def check_accounting(run: Run) -> Checked:
    """Reports the first audit that fails, since what is wrong in one stays wrong."""
    checked, by_role = Checked(), {role: list[Audit]() for role in run.plan.roles}
    for step, audit in run.events:
        if isinstance(audit, Audit):
            checked.examined["slots"] += sum(pool.capacity for pool in audit.pools)
            by_role[audit.worker].append(audit)
            checked.findings = audit_findings(audit, step)
            if checked.findings:
                return checked
    for role, audits in by_role.items():
        if audits and not any(pool.capacity for audit in audits for pool in audit.pools):
            checked.withhold("slots", "the audit has no Pool" if audits[-1].tallies else "the audit is empty")
        elif not (audits or run.trace.failure):
            checked.withhold("slots", "the target sends no Audit" + f" for the {role} worker" * (role != "main"))
        elif not run.trace.failure:
            # An owner that is there from the start only happens to have a request's id for its name.
            ids = run.plan.requests.keys() - {owner for pool in audits[0].pools for owner in pool.owners}
            checked.findings += left_with_requests(audits[-1], run.plan.requests, ids, len(run.plan.steps) + 1)
            owners = (owner for audit in audits for pool in audit.pools for owner in pool.owners)
            pools = [pool for audit in audits for pool in audit.pools]
            for name in {pool.name for pool in pools if pool.readers}:
                if not any(unheld_slots(pool) for pool in pools if pool.name == name):
                    checked.not_checked["readers"] = f"no owner of the {name} is called `free` or `unused`"
            has_run = any(isinstance(event, Ran) and event.worker == role for _, event in run.events)
            if has_run and not any(_is_request(owner, run.plan.requests, run.plan.requests) for owner in owners):
                checked.not_checked["memory_of_ended_requests"] = "no owner is called `requests` or `request ID`"
    return checked


def left_with_requests(last: Audit, ids: Collection[str], bare_ids: Collection[str], step: int) -> Iterator[Finding]:
    """`last` follows the last drain, so no request may own anything in it."""
    for pool in last.pools:
        for owner, slots in pool.owners.items():
            if len(slots) and _is_request(owner, ids, bare_ids):
                message = f"every request has ended, and `{owner}` still owns {len(slots)} of the {pool.name}"
                yield _finding(last, f"ended-request.{pool.name}", message, step)


def _is_request(owner: object, ids: Collection[str], bare_ids: Collection[str]) -> bool:
    named = REQUESTS.fullmatch(str(owner))
    return owner in bare_ids or bool(named and (named["id"] is None or named["id"] in ids))


def audit_findings(audit: Audit, step: int) -> list[Finding]:
    problems = [problem for pool in audit.pools if (problem := _ownership_problem(pool))]
    for tally in audit.tallies:
        if tally.recorded != tally.counted:
            subject = re.split(r" [\[(]", tally.name)[0]
            problems.append((f"count.{subject}", f"{tally.name}: recorded as {tally.recorded}, really {tally.counted}"))
    return [_finding(audit, name, message, step) for name, message in problems]


def _finding(audit: Audit, name: str, message: str, step: int) -> Finding:
    where = "" if audit.worker == "main" else f"on the {audit.worker} worker, "
    return Finding("accounting", f"accounting.{name}".replace(" ", "-"), where + message, step)


def _ownership_problem(pool: Pool) -> tuple[str, str] | None:
    if is_partition(pool):
        if not (stale := stale_read(pool)):
            return None
        return f"stale-read.{pool.name}", "{} is going to read slot {} of the {name}, which belongs to {}".format(
            *stale, name=pool.name
        )
    owned = owned_slots(pool)

    def owners_of(slot: int) -> str:
        return " and ".join(owner for owner, slots in pool.owners.items() for held in slots if held == slot)

    for slot in owned[(owned < 0) | (owned >= pool.capacity)][:1]:
        return f"range.{pool.name}", f"{owners_of(slot)} holds slot {slot}, but there are {pool.capacity} {pool.name}"
    num_owners = np.bincount(owned, minlength=pool.capacity)
    for slot in np.flatnonzero(num_owners > 1)[:1]:
        return f"two-owners.{pool.name}", f"slot {slot} of the {pool.name} belongs to both {owners_of(slot)}"
    return f"leak.{pool.name}", f"{(num_owners == 0).sum()} of {pool.capacity} {pool.name} leaked: nothing owns them"
