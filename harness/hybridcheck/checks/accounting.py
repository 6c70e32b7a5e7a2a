"""Every slot has exactly one owner, nobody reads a free one, and every count equals a fresh count."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck.execution.audits import Misuse, misuse_of, num_unowned, unheld_slots
from hybridcheck_reference.events import Audit, Pool, Ran, Role

# The owners that are requests: all of them, or one by its id.
REQUESTS = re.compile(r"(the )?(running |live |active )?(requests?|reqs?)( (?P<id>.+))?", re.DOTALL)


class Auditor:
    """Follows a run's audits. A finding tells of the first that showed it, and has the harm of the worst."""

    def __init__(self) -> None:
        self._reserved = Counter[tuple[Role, str]]()
        self._found: dict[tuple[Role, str], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return [*self._found.values()]

    @property
    def not_checked(self) -> dict[str, str]:
        amounts = dict.fromkeys(f"{count} of the {name}" for (_, name), count in self._reserved.items() if count)
        return {"reserved_memory": f"{' and '.join(amounts)} were taken before the first request"} if amounts else {}

    def reserve(self, audit: Audit) -> None:
        """For an audit before the first request, when what has no owner was taken on purpose."""
        for pool in audit.pools:
            self._reserved[audit.worker, pool.name] = max(0, num_unowned(pool))

    def see(self, audit: Audit, step: int) -> None:
        for finding in (*self._pool_findings(audit, step), *_miscounts(audit, step)):
            first = self._found.setdefault(key := (audit.worker, finding.signature), finding)
            if not finding.is_no_worse_than(first):
                self._found[key] = replace(first, harm=finding.harm)

    def _pool_findings(self, audit: Audit, step: int) -> Iterator[Finding]:
        for pool in audit.pools:
            if misuse := misuse_of(pool):
                yield _finding(audit, misuse.kind, pool.name, _describe(pool, misuse), step, misuse.num_slots)
                continue
            # What has once had an owner is reserved no more, or a pool with no free list could never leak.
            key, count = (audit.worker, pool.name), num_unowned(pool)
            self._reserved[key] = min(self._reserved[key], count)
            if num_leaked := count - self._reserved[key]:
                message = f"{num_leaked} of {pool.capacity} {pool.name} leaked: nothing owns them"
                yield _finding(audit, "leak", pool.name, message, step, num_leaked)


def check_accounting(run: Run) -> Checked:
    checked, auditor, by_role = Checked(), Auditor(), {role: list[Audit]() for role in run.plan.roles}
    for step, audit in run.events:
        if isinstance(audit, Audit):
            if step == 0:
                auditor.reserve(audit)
            else:
                checked.examined["slots"] += sum(pool.capacity for pool in audit.pools)
            by_role[audit.worker].append(audit)
            auditor.see(audit, step)
    checked.findings, checked.not_checked = auditor.findings, auditor.not_checked
    for role, audits in by_role.items():
        if audits and not any(pool.capacity for audit in audits for pool in audit.pools):
            checked.lack_evidence("slots", "the audit has no Pool" if audits[-1].tallies else "the audit is empty")
        elif not (audits or run.trace.failure):
            worker = "" if role == "main" else f" for the {role} worker"
            checked.lack_evidence("slots", f"the target sends no Audit{worker}")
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
                yield _finding(last, "ended-request", pool.name, message, step, len(slots))


def _is_request(owner: object, ids: Collection[str], bare_ids: Collection[str]) -> bool:
    named = REQUESTS.fullmatch(str(owner))
    return owner in bare_ids or bool(named and (named["id"] is None or named["id"] in ids))


def _miscounts(audit: Audit, step: int) -> Iterator[Finding]:
    """One for each kind of count, such as the references to nodes."""
    messages, errors = dict[str, str](), Counter[str]()
    for tally in audit.tallies:
        if tally.recorded != tally.counted:
            subject = re.split(r" [\[(]", tally.name)[0]
            messages.setdefault(subject, f"{tally.name}: recorded as {tally.recorded}, really {tally.counted}")
            errors[subject] += abs(tally.recorded - tally.counted)
    for subject, message in messages.items():
        yield _finding(audit, "count", subject, message, step, errors[subject])


def _finding(audit: Audit, kind: str, subject: str, message: str, step: int, amount: int) -> Finding:
    victim = f"the {subject}"
    if audit.worker != "main":
        victim, message = f"{victim} on the {audit.worker} worker", f"on the {audit.worker} worker, {message}"
    signature = f"accounting.{kind}.{subject}".replace(" ", "-")
    return Finding("accounting", signature, message, step, harm=((victim, amount),))


def _describe(pool: Pool, misuse: Misuse) -> str:
    slot = misuse.slot
    owners = " and ".join(owner for owner, slots in pool.owners.items() for held in slots if held == slot)
    if misuse.kind == "range":
        return f"{owners} holds slot {slot}, but there are {pool.capacity} {pool.name}"
    if misuse.kind == "two-owners":
        return f"slot {slot} of the {pool.name} belongs to both {owners}"
    reader = next(name for name, slots in pool.readers.items() if slot in slots)
    return f"{reader} is going to read slot {slot} of the {pool.name}, which belongs to {owners}"
