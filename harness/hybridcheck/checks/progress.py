"""Every request ends, for a reason that the schedule gave it, and a handoff carries all that is lacking."""

from collections.abc import Iterator

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.policies import POLICIES, Span
from hybridcheck.checks.run import Run, WorkerStay, who
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Action
from hybridcheck_reference.events import (
    OVER_PROMISE,
    UNKEPT_PROMISE,
    Chunk,
    Finished,
    Flushed,
    Loaded,
    Lost,
    Moved,
    Paused,
    Planned,
    Ran,
    Received,
    Reserved,
    Rewound,
)


def check_endings(run: Run) -> Checked:
    if failure := run.trace.failure:
        return Checked([failure], not_checked={"rest_of_run": f"what would have followed a {failure.kind}"})
    checked = Checked()
    checked.findings += _wrong_endings(run, checked)
    return checked


def _wrong_endings(run: Run, checked: Checked) -> Iterator[Finding]:
    aborted = {step.abort for step in run.case.steps if isinstance(step, Action)}
    failed = {
        event.request for _, event in run.decisions if isinstance(event, Moved) and event.link == "pd" and not event.ok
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
        cause, told = stay.finished.cause, (stay.finished.message,) * bool(stay.finished.message)
        late = ".on-abort" * (
            reason == "abort" and bool(told)
        )  # a target that gives no message has the older signatures
        if cause in (OVER_PROMISE, UNKEPT_PROMISE):
            if _was_robbed(run, name):
                checked.not_checked["failed_restores"] = "a request failed after the case took away what was promised"
            else:
                message = f"request {name} failed, because the decode worker promised a prefix that it did not restore"
                yield Finding("hit", f"hit.{cause}", message, step, told)
        elif (reason == "abort" and name not in aborted) or (reason == "error" and name not in failed):
            signature = f"crash.ended.{reason}.{cause}".rstrip(".")
            yield Finding("crash", signature, f"request {name} ended with `{reason}` for no cause", step, told)
        elif request.stop_token is not None and request.stop_token in (tokens := run.outcomes[name].tokens)[:-1]:
            message = (
                f"request {name} got {count - 1 - tokens.index(request.stop_token)} more tokens after its stop token"
            )
            yield Finding("token", f"token.past-stop{late}", message, step)
        elif reason == "stop" and tokens[-1:] != [request.stop_token]:
            yield Finding("token", "token.no-stop", f"request {name} stopped, and did not get its stop token", step)
        elif count > request.max_new_tokens or (reason == "length" and count < request.max_new_tokens):
            yield Finding(
                "token", f"token.count{late}", f"request {name} got {count} tokens of {request.max_new_tokens}", step
            )


def _was_robbed(run: Run, name: str) -> bool:
    """Whether the schedule took away what had been promised, between the promise and the request's end."""
    is_promised = False
    for _, event in run.decisions:
        match event:
            case Reserved(request=request) | Finished(worker="decode", request=request) if request == name:
                is_promised = isinstance(event, Reserved)
            case Flushed(tier="host" | "storage") | Lost() | Moved(link="prefetch", ok=False) if (
                is_promised and event.worker == "decode"
            ):
                return True
            case Moved(worker="decode", request=request, link="load", ok=False) if request == name:
                return True
    return False


def check_steps_in_flight(run: Run) -> Checked:
    """A step that has been planned owns its memory until it has run."""
    checked, planned = Checked(), dict[tuple[str, str], Chunk]()
    for step, event in run.decisions if run.plan.config.overlap_schedule else ():
        if isinstance(event, Planned):
            planned |= {(event.worker, chunk.request): chunk for chunk in event.chunks}
        elif isinstance(event, Ran):
            for each in event.chunks:
                if not planned.pop((event.worker, each.request), None):
                    checked.withhold("steps_in_flight", "the target overlaps, and does not say what it has Planned")
        elif isinstance(event, Paused | Finished | Rewound) and (chunk := planned.get((event.worker, event.request))):
            subject = who(event.request, event.worker)
            message = f"{subject} gave up its memory while its step [{chunk.start}, {chunk.end}) was in flight"
            checked.findings.append(Finding("accounting", "accounting.freed-in-flight", message, step))
            break
    return checked


def check_handoffs(run: Run, is_exact: bool) -> Checked:
    """`is_exact` holds the pages to the policy's sizes and kinds too."""
    checked = Checked()
    landed: dict[str, list[Span]] = {}
    released, received, promised = set[str](), set[str](), dict[str, int]()
    for step, event in run.decisions if run.plan.mode == "pd" else ():
        if isinstance(event, Finished) and event.worker == "decode":
            released.add(event.request)
        elif isinstance(event, Reserved):
            promised[event.request] = event.promised or 0
        elif isinstance(event, Loaded) and event.worker == "decode":  # what it falls short by is sent after all
            promised[event.request] = event.position
        elif isinstance(event, Moved) and event.link == "pd" and event.ok:
            checked.examined["pd_pages"] += 1
            if event.request in released:
                message = f"a page of request {event.request} landed after the decode worker had freed its slots"
                checked.findings.append(Finding("accounting", "accounting.late-page", message, step))
            if event.page_kind == "kv" and event.start < promised.get(event.request, 0) and event.end:
                message = f"request {event.request} was sent [{event.start}, {event.end}), which decode had promised"
                checked.findings.append(Finding("accounting", "accounting.sent-again", message, step))
            landed.setdefault(event.request, []).append((event.page_kind, event.start, event.end))
        elif isinstance(event, Received):
            received.add(event.request)
            checked.findings += _wrong_pages(run, event, sorted(landed.get(event.request, [])), is_exact, step)
        elif isinstance(event, Ran) and event.worker == "decode":
            for chunk in event.chunks:
                stay = run.outcomes[chunk.request].stays.get("decode", WorkerStay())
                own = max(stay.loaded, promised.get(chunk.request, 0), *stay.resumed)  # as after a failed transfer
                if chunk.request not in received and chunk.start > own:
                    checked.withhold("pd_pages", "the decode worker does not say when it has Received a prompt")
                received.add(chunk.request)
    return checked


def _wrong_pages(run: Run, received: Received, pages: list[Span], is_exact: bool, step: int) -> Iterator[Finding]:
    config, request = run.plan.config, received.request
    length = received.position or len(run.plan.requests[request].prompt)
    first = covered = run.outcomes[request].stays.get("decode", WorkerStay()).loaded
    for _, start, end in sorted(pages, key=lambda page: page[1]):
        covered = max(covered, end) if start <= covered else covered
    due = sorted(POLICIES[config.policy].handoff_pages(config, first, length)) if is_exact else None
    if covered < length or due not in (None, pages):
        message = f"request {request} began to decode on other pages than its prompt needs"
        details = (f"due     {due or f'[{first}, {length})'}", f"landed  {pages}")
        yield Finding("accounting", "accounting.handoff", message, step, details)
