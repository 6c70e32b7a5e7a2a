"""Every request ends, for a reason that the schedule gave it, and a handoff carries all that is lacking."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.policies import POLICIES, Span
from hybridcheck.checks.run import Run, WorkerStay, who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.events import (
    COMPLETE,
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
    Reason,
    Received,
    Request,
    Reserved,
    Rewound,
)


def check_endings(run: Run) -> Checked:
    checked, failure = Checked(), run.trace.failure
    victims = [("the run", 1)]
    for name in run.plan.requests:
        stay = run.outcomes[name].stays.get(run.plan.decode_role, WorkerStay())
        finding = _wrong_ending(run, name, stay, checked)
        if finding and failure and finding.step >= failure.step:
            victims += harm_to(name)
        elif finding:
            checked.findings.append(replace(finding, harm=harm_to(name)))
    if failure:
        checked.findings.append(replace(failure, harm=tuple(victims)))
        checked.not_checked["rest_of_run"] = f"what would have followed a {failure.kind}"
    return checked


def _wrong_ending(run: Run, name: str, stay: WorkerStay, checked: Checked) -> Finding | None:
    if not (finished := stay.finished):
        message = f"the target is idle, but request {name} never ended"
        return Finding("hang", "hang.lost", message, len(run.case.steps) + 1)
    reason, cause, step = finished.reason, finished.cause, stay.finished_step
    told = (finished.message,) if finished.message else ()
    if cause in (OVER_PROMISE, UNKEPT_PROMISE):
        if _promised_prefix_was_removed(run, name):
            checked.not_checked["failed_restores"] = "a request failed after the case took away what was promised"
            return None
        message = f"request {name} failed, because the decode worker promised a prefix that it did not restore"
        return Finding("hit", f"hit.{cause}", message, step, told)
    if reason not in COMPLETE and not _schedule_ends(run, name, reason):
        signature = f"crash.ended.{reason}.{cause}".rstrip(".")
        return Finding(
            "crash", signature, f"request {name} ended with `{reason}` for no reason in the schedule", step, told
        )
    return _wrong_length(run.plan.requests[name], run.outcomes[name].tokens, reason, step)


def _schedule_ends(run: Run, name: str, reason: Reason) -> bool:
    if reason == "abort":
        return any(action.abort == name for action in run.case.actions())
    moves = (event for _, event in run.decisions if isinstance(event, Moved) and event.request == name)
    fatal = ("pd", "load") if run.plan.config.failed_load_ends_request else ("pd",)
    return any(move.link in fatal and not move.ok for move in moves)


def _wrong_length(request: Request, tokens: list[int], reason: Reason, step: int) -> Finding | None:
    name, count, stop = request.id, len(tokens), request.stop_token
    when = ".on-abort" if reason == "abort" else ""
    if stop is not None and stop in tokens[:-1]:
        message = f"request {name} got {count - 1 - tokens.index(stop)} more tokens after its stop token"
        return Finding("token", f"token.past-stop{when}", message, step)
    if reason == "stop" and tokens[-1:] != [stop]:
        return Finding("token", "token.no-stop", f"request {name} stopped, and did not get its stop token", step)
    if count > request.max_new_tokens or (reason == "length" and count < request.max_new_tokens):
        message = f"request {name} got {count} tokens of {request.max_new_tokens}"
        return Finding("token", f"token.count{when}", message, step)
    return None


def _promised_prefix_was_removed(run: Run, name: str) -> bool:
    """Whether the schedule took away what this request had been promised, before it was restored."""
    is_waiting = has_lost_files = False
    for _, event in run.decisions:
        if event.worker != "decode":
            continue
        match event:
            case Reserved(request=request) if request == name:
                is_waiting = True
            case Flushed(tier="host") if is_waiting:
                return True
            case Flushed(tier="storage") | Lost() if is_waiting:
                has_lost_files = True  # which matters only to a request that goes on to look for them
            case Moved(request=request, link="prefetch") if request == name and has_lost_files:
                return True
            case Moved(request=request, link="prefetch" | "load", ok=False) if request == name:
                return True
            case Finished(request=request, cause=cause) if request == name:
                return has_lost_files and cause == OVER_PROMISE
    return False


def check_steps_in_flight(run: Run) -> Checked:
    """A step that has been planned owns its memory until it has run."""
    checked, planned = Checked(), dict[tuple[str, str], Chunk]()
    if not run.plan.config.overlap_schedule:
        return checked
    for step, event in run.decisions:
        if isinstance(event, Planned):
            planned |= {(event.worker, chunk.request): chunk for chunk in event.chunks}
        elif isinstance(event, Ran):
            for each in event.chunks:
                if not planned.pop((event.worker, each.request), None):
                    checked.lack_evidence("steps_in_flight", "the target overlaps, and sends no Planned event")
        elif isinstance(event, Paused | Finished | Rewound) and (chunk := planned.get((event.worker, event.request))):
            subject = who(event.request, event.worker)
            message = f"{subject} gave up its memory while its step [{chunk.start}, {chunk.end}) was in flight"
            checked.findings.append(_misaccounted("freed-in-flight", event.request, message, step))
    return checked


def check_handoffs(run: Run, is_exact: bool) -> Checked:
    """`is_exact` holds the pages to the policy's sizes and kinds too."""
    checked = Checked()
    landed: dict[str, list[Span]] = {}
    released, received, promised = set[str](), set[str](), dict[str, int]()
    if run.plan.mode != "pd":
        return checked
    for step, event in run.decisions:
        if isinstance(event, Finished) and event.worker == "decode":
            released.add(event.request)
        elif isinstance(event, Reserved):
            promised[event.request] = event.promised or 0
        elif isinstance(event, Loaded) and event.worker == "decode":  # what it falls short by is sent after all
            promised[event.request] = event.position
        elif isinstance(event, Paused) and event.worker == "decode":  # it gives up the prefix with the rest
            promised[event.request] = 0
        elif isinstance(event, Moved) and event.link == "pd" and event.ok:
            checked.examined["pd_pages"] += 1
            if event.request in released:
                message = f"a page of request {event.request} landed after the decode worker had freed its slots"
                checked.findings.append(_misaccounted("late-page", event.request, message, step))
            if event.page_kind == "kv" and event.start < promised.get(event.request, 0) and event.end:
                message = f"request {event.request} was sent [{event.start}, {event.end}), which decode had promised"
                checked.findings.append(_misaccounted("sent-again", event.request, message, step))
            landed.setdefault(event.request, []).append((event.page_kind, event.start, event.end))
        elif isinstance(event, Received):
            received.add(event.request)
            checked.findings += _wrong_pages(run, event, sorted(landed.get(event.request, [])), is_exact, step)
        elif isinstance(event, Ran) and event.worker == "decode":
            for chunk in event.chunks:
                stay = run.outcomes[chunk.request].stays.get("decode", WorkerStay())
                own = max(stay.loaded, promised.get(chunk.request, 0), *stay.resumed)  # as after a failed transfer
                if chunk.request not in received and chunk.start > own:
                    checked.lack_evidence("pd_pages", "the decode worker sends no Received event")
                received.add(chunk.request)
    return checked


def _wrong_pages(run: Run, received: Received, pages: list[Span], is_exact: bool, step: int) -> Iterator[Finding]:
    config, request = run.plan.config, received.request
    length = received.position or len(run.plan.requests[request].prompt)
    first = covered = run.outcomes[request].stays.get("decode", WorkerStay()).loaded
    for _, start, end in sorted(pages, key=lambda page: page[1]):
        covered = max(covered, end) if start <= covered else covered
    expected = sorted(POLICIES[config.policy].handoff_pages(config, first, length)) if is_exact else None
    if covered < length or expected not in (None, pages):
        message = f"request {request} began to decode on other pages than its prompt needs"
        details = (f"expected  {expected or f'[{first}, {length})'}", f"received  {pages}")
        yield _misaccounted("handoff", request, message, step, details)


def _misaccounted(name: str, request: str, message: str, step: int, details: tuple[str, ...] = ()) -> Finding:
    return Finding("accounting", f"accounting.{name}", message, step, details, harm_to(request))
