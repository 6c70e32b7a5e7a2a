"""The cell axis: the first wrong state anywhere in a run, which may lie long before the first wrong read.

The whole trace is scanned rather than halved, because damage need not last: a window slides past it.
"""

import numpy as np
from msgspec.structs import replace

from hybridcheck.checks.contents import Missing, missing_cells
from hybridcheck.checks.run import Run, who
from hybridcheck.checks.state import WrongCells, identify, wrong_cells
from hybridcheck.execution.target import Target
from hybridcheck.subjects.diagnosis import Origin
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference import events
from hybridcheck_reference.events import Cells, Event, Held, Tier


def find_origin(target: Target, failure: Result) -> Origin | None:
    """With the witness if it shows anything, since only its cells can be told in any layout."""
    for model in dict.fromkeys(("witness", failure.model)):
        if model in target.capabilities.models:
            oracle = SingleTarget(target).oracle(failure.case, model)
            plan = replace(oracle.plan(failure.mode), with_contents=model == "witness")
            if origin := scan(Run(oracle.case, plan, oracle, target.run(plan))):
                return origin
    return None


def scan(run: Run) -> Origin | None:
    seen: set[object] = set()
    for index, (step, event) in enumerate(run.events):
        if isinstance(event, Cells) and (wrong := wrong_cells(run, step, event)):
            return _in_a_request(run, wrong, _moment(run, index))
        if isinstance(event, Held):
            place = (event.worker, event.tier, event.page_kind, event.request, event.end)
            if (content := (place, event.words.tobytes())) not in seen:
                for cell in missing_cells(run, event):
                    moment = _moment(run, index)
                    return _in_a_page(
                        run, step, event, cell, _stray_write(moment) if place in seen else _arrival(event, moment)
                    )
                seen |= {place, content}
    return None


def _moment(run: Run, index: int) -> list[Event]:
    """What the worker did in the scheduler step, or other call, that led up to the event."""
    worker = run.events[index][1].worker
    earlier = [event for _, event in run.events[:index] if event.worker == worker]
    audits = [i for i, event in enumerate(earlier) if isinstance(event, events.Audit)]
    is_in_audit = bool(audits) and all(isinstance(event, Held | Cells) for event in earlier[audits[-1] + 1 :])
    if is_in_audit:
        audits.pop()
    start = audits[-1] if audits else 0
    return earlier[start:]


def _in_a_request(run: Run, wrong: WrongCells, moment: list[Event]) -> Origin:
    event, component = wrong.event, wrong.component
    row, layer, _ = map(int, np.argwhere(wrong.is_wrong)[0])
    position = _position(wrong.reference.strides.get(component, 1), event.end, len(wrong.expected) - row)
    subject = who(event.request, event.worker)
    step = wrong.step
    tier: Tier = "device"
    if event.origin == "written":
        operation = f"the forward pass of {subject} that ends at {event.end}"
    elif event.origin == "held":
        operation = _stray_write(moment)
    else:
        tier, operation = _restore(run, event, position, moment)
        step = _landing(run, event.request, component, position) if "handoff" in operation else step
    holds = (
        None
        if component == "logits"
        else identify(run, component, event.components[component][row, layer], wrong.expected[row, layer])
    )
    return Origin(
        step, event.request, event.worker, tier, component, layer, position, wrong.name(row), operation, holds
    )


def _restore(run: Run, event: Cells, position: int, moment: list[Event]) -> tuple[Tier, str]:
    subject = who(event.request, event.worker)
    own = [other for other in moment if getattr(other, "request", None) == event.request]
    stay = run.outcomes[event.request].stays[event.worker]
    is_handoff = any(isinstance(other, events.Received) for other in own)
    if is_handoff and position >= stay.loaded:
        return "device", f"the PD handoff of request {event.request}"
    if not event.end:
        return "device", f"the cold start of {subject}"
    if event.route == "retraction" and event.worker == "decode":  # which keeps a copy, and matches nothing
        return "device", f"the pause of {subject}"
    if position < stay.matched or not any(isinstance(other, events.Loaded) for other in own):
        return "device", f"the device hit of {subject}"
    if position < stay.matched + stay.reused.host:
        return "host", f"the load from the host for {subject}"
    return "storage", f"the load from storage for {subject}"


def _landing(run: Run, request: str, component: str, position: int) -> int:
    """The step in which the page with that cell reached the decode worker, or else the last page."""
    pages = [
        (step, event)
        for step, event in run.events
        if isinstance(event, events.Moved) and (event.link, event.request) == ("pd", request)
    ]
    kind = next((each.page_kind for each in run.plan.config.family.components if each.name == component), component)
    own = (
        step
        for step, page in pages
        if page.page_kind == kind and (page.start <= position < page.end or page.start == page.end)
    )
    return next(own, pages[-1][0])


def _in_a_page(run: Run, step: int, page: Held, cell: Missing, operation: str) -> Origin:
    position = _position(run.reference(page.request).strides.get(cell.component, 1), page.end, cell.back)
    place = (page.request, page.worker, page.tier, cell.component, cell.layer, position)
    return Origin(step, *place, cell.name, operation, cell.holds)


def _position(stride: int, end: int, back: int) -> int:
    """Of the first token that the row stands for, or of the last that a state has consumed."""
    return max(0, (end // stride - back) * stride)


def _arrival(page: Held, moment: list[Event]) -> str:
    subject = who(page.request, page.worker)
    if page.tier == "host":
        links = [event.link for event in moment if isinstance(event, events.Moved) and event.request == page.request]
        return f"the prefetch from storage for {subject}" if "prefetch" in links else f"the offload of {subject}"
    chunks = (chunk for event in moment if isinstance(event, events.Ran) for chunk in event.chunks)
    if page.page_kind == "linear_att_state" and any(chunk.checkpoint and chunk.end == page.end for chunk in chunks):
        return f"the checkpoint that {subject} took at {page.end}"
    own = (event for event in moment if getattr(event, "request", None) == page.request)
    if page.page_kind == "linear_att_state" and any(isinstance(event, events.Loaded) for event in own):
        return f"the load from the host for {subject}"
    return (
        f"the insert of {subject}'s [{page.start}, {page.end})"
        if page.start < page.end
        else f"the insert of the checkpoint at {page.end}"
    )


def _stray_write(moment: list[Event]) -> str:
    actions = []
    for event in moment:
        match event:
            case events.Ran(phase=phase, chunks=chunks):
                actions.append(f"the {phase} of {' and '.join(chunk.request for chunk in chunks)}")
            case events.Moved(link=link, request=request):
                actions.append(f"the {link} copy of {request}")
            case events.Matched(request=request):
                actions.append(f"the admission of {request}")
            case events.Paused(request=request) | events.Finished(request=request):
                actions.append(f"the release of {request}")
    return "a write over the right value" + (
        f", in one scheduler step with {', '.join(dict.fromkeys(actions))}" if actions else ""
    )
