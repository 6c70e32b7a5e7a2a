"""Every request ends, for a reason that the schedule gave it, and every handoff carries the whole prompt once."""

from collections.abc import Iterator

from hybridcheck.case import Action
from hybridcheck.findings import Finding
from hybridcheck.run import Run, Visit
from hybridcheck_reference.events import Moved, Received


def check_endings(run: Run) -> Iterator[Finding]:
    if run.trace.failure:
        yield run.trace.failure
        return
    aborted = {step.abort for step in run.case.steps if isinstance(step, Action)}
    failed = {
        event.request for _, event in run.events if isinstance(event, Moved) and event.link == "pd" and not event.ok
    }
    for name, request in run.plan.requests.items():
        count = len(run.outcomes[name].tokens)
        visit = run.outcomes[name].visits.get(run.plan.decode_role, Visit())
        if not visit.finished:
            yield Finding(
                "hang", "hang.lost", f"the target is idle, but request {name} never ended", len(run.case.steps) + 1
            )
            continue
        reason, step = visit.finished.reason, visit.finished_step
        if (reason == "abort" and name not in aborted) or (reason == "error" and name not in failed):
            yield Finding("crash", f"crash.ended.{reason}", f"request {name} ended with `{reason}` for no cause", step)
        elif count > request.max_new_tokens or (reason == "length" and count < request.max_new_tokens):
            yield Finding(
                "token", "token.count", f"request {name} got {count} tokens of {request.max_new_tokens}", step
            )


def check_handoffs(run: Run) -> Iterator[Finding]:
    landed: dict[str, list[tuple[str, int, int]]] = {}
    size = run.plan.config.pd_kv_page_size
    for step, event in run.events:
        if isinstance(event, Moved) and event.link == "pd" and event.ok:
            landed.setdefault(event.request, []).append((event.page_kind, event.start, event.end))
        elif isinstance(event, Received):
            first = run.reused(event.request, "decode").device
            length = len(run.plan.requests[event.request].prompt)
            due = [("kv", start, min(start + size, length)) for start in range(first, length, size)]
            due += [("linear_att_state", length, length)] * run.plan.config.recurrent
            if (pages := sorted(landed.get(event.request, []))) != due:
                message = f"request {event.request} began to decode on other pages than its prompt needs"
                details = (f"{label:<8}{pages}" for label, pages in (("due", due), ("landed", pages)))
                yield Finding("accounting", "accounting.handoff", message, step, tuple(details))
