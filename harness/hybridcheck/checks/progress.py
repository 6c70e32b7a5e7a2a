"""Every request ends, for a reason that the schedule gave it, and every handoff carries the whole prompt once."""

from collections.abc import Iterator

from hybridcheck.checks.run import Run, WorkerStay
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Action
from hybridcheck_reference.config import Config, DeepseekV4Config
from hybridcheck_reference.events import Finished, Moved, Received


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
        stay = run.outcomes[name].stays.get(run.plan.decode_role, WorkerStay())
        if not stay.finished:
            yield Finding(
                "hang", "hang.lost", f"the target is idle, but request {name} never ended", len(run.case.steps) + 1
            )
            continue
        reason, step = stay.finished.reason, stay.finished_step
        if (reason == "abort" and name not in aborted) or (reason == "error" and name not in failed):
            yield Finding("crash", f"crash.ended.{reason}", f"request {name} ended with `{reason}` for no cause", step)
        elif count > request.max_new_tokens or (reason == "length" and count < request.max_new_tokens):
            yield Finding(
                "token", "token.count", f"request {name} got {count} tokens of {request.max_new_tokens}", step
            )


def check_handoffs(run: Run) -> Iterator[Finding]:
    landed: dict[str, list[tuple[str, int, int]]] = {}
    released: set[str] = set()
    for step, event in run.events:
        if isinstance(event, Finished) and event.worker == "decode":
            released.add(event.request)
        elif isinstance(event, Moved) and event.link == "pd" and event.ok:
            if event.request in released:
                message = f"a page of request {event.request} landed after the decode worker had freed its slots"
                yield Finding("accounting", "accounting.late-page", message, step)
            landed.setdefault(event.request, []).append((event.page_kind, event.start, event.end))
        elif isinstance(event, Received):
            first = run.outcomes[event.request].stays["decode"].loaded
            due = sorted(_pages_due(run.plan.config, first, len(run.plan.requests[event.request].prompt)))
            if (pages := sorted(landed.get(event.request, []))) != due:
                message = f"request {event.request} began to decode on other pages than its prompt needs"
                details = (f"{label:<8}{pages}" for label, pages in (("due", due), ("landed", pages)))
                yield Finding("accounting", "accounting.handoff", message, step, tuple(details))


def _pages_due(config: Config, first: int, length: int) -> Iterator[tuple[str, int, int]]:
    """With the `first` tokens that the decode worker restored itself, these tile the prompt."""
    size = config.pd_page_tokens
    yield from (("kv", start, min(start + size, length)) for start in range(first, length, size))
    if config.recurrent:
        yield "linear_att_state", length, length
    if isinstance(config, DeepseekV4Config):
        tail_start = max(0, length - 1 - max(config.sliding_window, config.page_size))
        yield "swa", tail_start - tail_start % config.page_size, length
        if length % config.compress_ratios[1]:
            yield "c128_ring", length, length
