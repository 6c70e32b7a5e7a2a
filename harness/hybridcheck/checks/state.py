"""Every cell that a request resumes from or writes must hold what the reference says."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridcheck.findings import Finding
from hybridcheck.run import Run, who
from hybridcheck_reference.config import FREED, TORN, UNWRITTEN
from hybridcheck_reference.events import Cells, Damaged
from hybridcheck_reference.model import Array, Pass

FILLERS = {
    UNWRITTEN: "memory that was never written",
    FREED: "memory that had been freed",
    TORN: "a row of which some bytes have changed",
    0: "zeros",
}

DAMAGE_SERVED = "state.damaged-file"


def check_state(run: Run) -> Iterator[Finding]:
    """Reports the first wrong cell only, since the others may follow from it."""
    model = run.oracle.model
    passes = {request: run.oracle.run(request, outcome.tokens) for request, outcome in run.outcomes.items()}
    for step, event in run.events:
        # After a crash, the tokens behind the last cells may never have been delivered.
        if not isinstance(event, Cells) or event.end > (reference := passes[event.request]).num_tokens:
            continue
        for component, words in event.components.items():
            if component == "logits":
                due = model.logits(reference.final[event.end - len(words) : event.end])
            else:
                due = reference.rows(component, event.end, len(words))
            values, bound = model.decode(component, words), model.bounds.get(component)
            wrong = values != due if bound is None else ~(np.abs(values - due) <= bound)  # NaN is wrong too
            if wrong.any():
                yield _finding(run, step, event, component, wrong, due, reference)
                return


def check_copies(run: Run) -> Iterator[Finding]:
    """A bound would hide a lossy copy, so each row that a request resumes from must be one that was written."""
    if not run.oracle.model.bounds:
        return
    written: set[int] = set()
    for step, event in run.events:
        if not isinstance(event, Cells) or not event.end:
            continue
        for component, words in event.components.items():
            if component.endswith("_ring"):  # a chunk shows only its last ring rows, and leaves others in each page
                continue
            rows = [hash(row.tobytes()) for row in words]
            if event.origin == "written":
                written.update(rows)
            elif not written.issuperset(rows):
                back = len(rows) - next(i for i, row in enumerate(rows) if row not in written)
                reference = run.oracle.run(event.request, run.outcomes[event.request].tokens)
                subject, cell = who(event.request, event.worker), _cell_name(reference, component, event.end, back)
                message = f"{subject} resumed from {cell} whose bytes no forward pass wrote, so a copy changed them"
                yield Finding("state", f"state.copied.{component}", message, step)
                return


def _finding(
    run: Run, step: int, event: Cells, component: str, wrong: NDArray[Any], due: Array, reference: Pass
) -> Finding:
    model, words = run.oracle.model, event.components[component]
    row, layer, _ = np.argwhere(wrong)[0]
    cell = _cell_name(reference, component, event.end, len(words) - row)
    subject = who(event.request, event.worker)
    if component == "logits":
        message = f"{subject} computed wrong {cell} although all that it wrote is right, so it read something wrong"
        details = []
    else:
        verb = f"resumed at {event.end} from" if event.origin == "resumed" else "wrote"
        message = f"{subject} {verb} wrong {cell}, layer {layer}"
        layers = sorted(set(np.argwhere(wrong)[:, 1].tolist()))
        details = [f"Wrong in {wrong.any((1, 2)).sum()} of {len(words)} rows, in {component} layers {layers}."]
        if content := _identify(run, component, words[row, layer], due[row, layer]):
            details.append(f"The cell holds {content}.")
    if bound := model.bounds.get(component):
        details.append(f"Largest error {np.abs(model.decode(component, words) - due).max():.1e}, bound {bound:.0e}.")
    is_damaged = any(isinstance(earlier, Damaged) and when <= step for when, earlier in run.events)
    if is_damaged and event.origin == "resumed" and _is_one_flip(words[wrong.any(2)], due[wrong.any(2)]):
        details.append("A bit had been flipped in the storage tier's files, and they were restored as a hit.")
        return Finding("state", DAMAGE_SERVED, message, step, tuple(details))
    return Finding("state", f"state.{event.origin}.{component}", message, step, tuple(details))


def _is_one_flip(words: NDArray[np.int32], due: Array) -> bool:
    """Whether each of these wrong rows of the witness is wrong by no more than a flipped bit could make it."""
    if due.dtype != np.uint32:
        return False
    num_bits = np.unpackbits((words.view(np.uint32) ^ due).view(np.uint8), axis=1).sum(1)
    return bool(((num_bits == 1) | (words == TORN).all(1)).all())


def _cell_name(reference: Pass, component: str, end: int, back: int) -> str:
    """The row that lies `back` rows before the end of `end` tokens."""
    stride = reference.strides.get(component, 1)
    position = end // stride - back
    if component in reference.strides:
        return f"{component} entry {position} (positions {position * stride} to {(position + 1) * stride - 1})"
    if component == "ssm":
        return f"ssm state at {position + 1}"  # a checkpoint is named for the tokens that it has consumed
    return f"{component} for position {position}"


def _identify(run: Run, component: str, words: NDArray[np.int32], due: Array) -> str | None:
    """What a wrong cell holds instead, if that can be told."""
    for filler, name in FILLERS.items():
        if (words == filler).all():
            return name
    model = run.oracle.model
    values, bound = model.decode(component, words), model.bounds.get(component)
    for request, outcome in run.outcomes.items():
        reference = run.oracle.run(request, outcome.tokens)
        cells = reference.components[component]
        same = cells == values if bound is None else np.abs(cells - values) <= bound
        for row, layer in np.argwhere(same.all(2))[:1]:
            cell = _cell_name(reference, component, reference.num_tokens, len(cells) - row)
            return f"request {request}'s {cell}, layer {layer}"
    if bound is None:
        return f"the right value but for {np.unpackbits((values ^ due).view(np.uint8)).sum()} of {32 * len(words)} bits"
    return None
