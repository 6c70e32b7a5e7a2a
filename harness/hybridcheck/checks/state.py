"""Every cell that a request resumes from or writes must hold what the reference says."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice

import numpy as np
from numpy.typing import NDArray

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run, who
from hybridcheck.checks.taints import Taints, more_of
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.config import FREED, TORN, UNWRITTEN
from hybridcheck_reference.events import Cells, Damaged, Event, Paused, Ran
from hybridcheck_reference.model import Array, Pass

FILLERS = {
    UNWRITTEN: "memory that was never written",
    FREED: "memory that had been freed",
    TORN: "a row of which some bytes have changed",
    0: "zeros",
}

DAMAGE_SERVED = "state.damaged-file"
LATE_CELLS = "some were written after the last token that reached the client"


@dataclass(frozen=True)
class WrongCells:
    """A component of an event that is not as the reference has it."""

    step: int
    event: Cells
    component: str
    is_wrong: NDArray[np.bool_]  # [row, layer, lane]
    expected: Array
    reference: Pass

    @property
    def position(self) -> int:
        """Of the first token whose row is wrong."""
        stride = self.reference.strides.get(self.component, 1)
        row = int(self.is_wrong.any((1, 2)).argmax())
        return max(0, self.event.end // stride - len(self.expected) + row) * stride

    def name(self, row: int) -> str:
        return cell_name(self.reference, self.component, self.event.end, len(self.expected) - row)


def check_state(run: Run, taints: Taints | None = None) -> Checked:
    """Each request is followed to its first wrong cell, since its others follow from that.

    A wrong cell that it was handed by another request adds to the harm of that request's finding.
    """
    checked, taints = Checked(), taints or Taints(run)
    harmed: set[str] = set()
    named: set[str] = set()  # the signatures that say how the state came to be wrong
    for step, event in run.events:
        if not isinstance(event, Cells) or event.request in harmed:
            continue
        if event.end > run.reference(event.request).num_tokens:
            checked.not_checked["late_cells"] = LATE_CELLS
            continue
        checked.examined["cells"] += sum(words.shape[0] * words.shape[1] for words in event.components.values())
        if not (wrong := [*_wrong_components(run, step, event)]) or _is_undone(run, event):
            continue
        finding = taints.cause(event.request, event.end)
        if not finding or event.origin == "written":  # all that it began from was right
            finding = _finding(run, wrong[0])
            if event.route or event.hazard or finding.signature == DAMAGE_SERVED:
                named.add(finding.signature)
        harmed.add(event.request)
        # A window shows only its last rows, so another component may be wrong from an earlier position on.
        taints.add(event.request, min(each.position for each in wrong), finding)
        checked.findings.append(more_of(finding, harm_to(event.request)))
        # Its wrong tokens follow. To accept them too as known would be to accept every wrong token.
        if finding.signature in named:
            checked.tainted.add(event.request)
            checked.not_checked["spoiled_requests"] = "a request's later cells, tokens and `expect` are skipped"
    return checked


def _after(run: Run, event: Event) -> Iterator[tuple[int, Event]]:
    return islice(dropwhile(lambda each: each[1] is not event, run.events), 1, None)


def _is_undone(run: Run, written: Cells) -> bool:
    """Whether a pause dropped its step, and the request then resumed wrongly. Its tokens are then not this step's."""
    if written.origin != "written":
        return False
    is_paused = False
    for step, event in _after(run, written):
        if not isinstance(event, Paused | Cells) or (event.worker, event.request) != (written.worker, written.request):
            continue
        if isinstance(event, Paused):
            is_paused = True
        elif is_paused and event.route and event.end < written.end:  # each rank and group may be shown apart
            if wrong_cells(run, step, event):
                return True
        elif is_paused or event.end != written.end:
            return False
    return False


def check_coverage(run: Run) -> Checked:
    """The target chooses what its Cells show, so each forward pass must come with all that it wrote or resumed from."""
    checked, config = Checked(), run.plan.config
    shown: dict[tuple[str, str, str, int], dict[str, int]] = defaultdict(dict)
    expected: list[tuple[tuple[str, str, str, int], int]] = []  # each with the position that it must reach back to
    reached: dict[tuple[str, str], int] = {}
    for _, event in run.events:
        if isinstance(event, Cells):
            rows = shown[event.worker, event.request, event.origin, event.end]
            for name, words in event.components.items():
                rows[name] = max(rows.get(name, 0), len(words))
        elif isinstance(event, Paused):
            reached.pop((event.worker, event.request), None)
        if isinstance(event, Ran):
            for chunk in event.chunks:
                if chunk.start and reached.get((event.worker, chunk.request)) != chunk.start:
                    expected.append(((event.worker, chunk.request, "resumed", chunk.start), 0))
                expected.append(((event.worker, chunk.request, "written", chunk.end), chunk.start))
                reached[event.worker, chunk.request] = chunk.end
    ran = {request for (_, request, _, _), _ in expected}
    if not run.trace.failure and any(outcome.tokens and name not in ran for name, outcome in run.outcomes.items()):
        checked.lack_evidence("cells", "the target gives tokens, and sends no Ran for them")
    elif expected and not shown:
        checked.lack_evidence("cells", "the target sends no Cells")
    if not shown or run.trace.failure:
        return checked
    for key, start in expected:
        for component in config.family.components:
            if shown[key].get(component.name, 0) < len(config.live_rows(component, start, key[3])):
                checked.lack_evidence("cells", f"the target leaves {key[2]} {component.name} rows out of its Cells")
    return checked


def first_wrong_cells(run: Run) -> WrongCells | None:
    found = (wrong_cells(run, step, event) for step, event in run.events if isinstance(event, Cells))
    return next(filter(None, found), None)


def wrong_cells(run: Run, step: int, event: Cells) -> WrongCells | None:
    return next(_wrong_components(run, step, event), None)


def _wrong_components(run: Run, step: int, event: Cells) -> Iterator[WrongCells]:
    model, reference = run.oracle.model, run.reference(event.request)
    if event.end > reference.num_tokens:  # after a crash, the tokens behind the last cells may never have come
        return
    for component, words in event.components.items():
        if component == "logits":
            expected = model.logits(reference.final[event.end - len(words) : event.end])
        else:
            expected = reference.rows(component, event.end, len(words))
        values, bound = model.decode(component, words), model.bounds.get(component)
        is_wrong = values != expected if bound is None else ~(np.abs(values - expected) <= bound)  # NaN is wrong too
        if is_wrong.any():
            yield WrongCells(step, event, component, is_wrong, expected, reference)


def check_copies(run: Run) -> Checked:
    """A bound would hide a lossy copy, so each row that a request resumes from must be one that was written."""
    if not run.oracle.model.bounds:
        return Checked()
    checked, written = Checked(), set[int]()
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
                reference = run.reference(event.request)
                subject, cell = who(event.request, event.worker), cell_name(reference, component, event.end, back)
                message = f"{subject} resumed from {cell} whose bytes no forward pass wrote, so a copy changed them"
                harm = harm_to(event.request)
                checked.findings.append(Finding("state", f"state.copied.{component}", message, step, harm=harm))
                break
    return checked


def _finding(run: Run, found: WrongCells) -> Finding:
    step, event, component, wrong, expected = found.step, found.event, found.component, found.is_wrong, found.expected
    model, words = run.oracle.model, event.components[component]
    row, layer, _ = np.argwhere(wrong)[0]
    cell = found.name(row)
    subject = who(event.request, event.worker)
    if component == "logits":
        message = f"{subject} computed wrong {cell} although all that it wrote is right, so it read something wrong"
        details = []
    else:
        verb = {"resumed": f"resumed at {event.end} from", "written": "wrote", "held": "holds"}[event.origin]
        message = f"{subject} {verb} wrong {cell}, layer {layer}"
        layers = sorted(set(np.argwhere(wrong)[:, 1].tolist()))
        details = [f"Wrong in {wrong.any((1, 2)).sum()} of {len(words)} rows, in {component} layers {layers}."]
        if content := identify(run, component, words[row, layer], expected[row, layer]):
            details.append(f"The cell holds {content}.")
    if bound := model.bounds.get(component):
        details.append(
            f"Largest error {np.abs(model.decode(component, words) - expected).max():.1e}, bound {bound:.0e}."
        )
    is_damaged = any(isinstance(earlier, Damaged) and when <= step for when, earlier in run.events)
    if is_damaged and event.origin != "written" and _is_one_flip(words[wrong.any(2)], expected[wrong.any(2)]):
        details.append("A bit had been flipped in the storage tier's files, and they were restored as a hit.")
        return Finding("state", DAMAGE_SERVED, message, step, tuple(details))
    if event.hazard:
        return Finding("state", f"state.{event.hazard}", message, step, tuple(details))
    signature = f"state.{event.origin}.{component}"
    if event.route:
        signature += f".{event.route}{_displacement(run, found, row, layer)}"
        details.append(f"It came by this route: {event.route}.")
    return Finding("state", signature, message, step, tuple(details))


def _displacement(run: Run, found: WrongCells, row: int, layer: int) -> str:
    """Whether a cell is the request's own from another position, which drafts may have taken beyond its last token."""
    reference, name = run.oracle.run_on(found.event.request), found.component
    cells, stride = reference.components[name], reference.strides.get(name, 1)
    expected = len(cells) - reference.num_tokens // stride + found.event.end // stride - len(found.expected) + row
    words = found.event.components[name][row, layer].view(np.uint32)
    same = np.flatnonzero((cells[:, layer] == words).all(1)) if cells.dtype == np.uint32 and words.any() else ()
    return next((".ahead" if place > expected else ".behind" for place in same), "")


def _is_one_flip(words: NDArray[np.int32], expected: Array) -> bool:
    """Whether each of these wrong rows of the witness is wrong by no more than a flipped bit could make it."""
    if expected.dtype != np.uint32:
        return False
    num_bits = np.unpackbits((words.view(np.uint32) ^ expected).view(np.uint8), axis=1).sum(1)
    return bool(((num_bits == 1) | (words == TORN).all(1)).all())


def cell_name(reference: Pass, component: str, end: int, back: int) -> str:
    """The row that lies `back` rows before the end of `end` tokens."""
    stride = reference.strides.get(component, 1)
    position = end // stride - back
    if component in reference.strides:
        return f"{component} entry {position} (positions {position * stride} to {(position + 1) * stride - 1})"
    if component == "ssm":
        return f"ssm state at {position + 1}"  # a checkpoint is named for the tokens that it has consumed
    return f"{component} for position {position}"


def identify(run: Run, component: str, words: NDArray[np.int32], expected: Array) -> str | None:
    """What a wrong cell holds instead, if that can be told."""
    for filler, name in FILLERS.items():
        if (words == filler).all():
            return name
    model = run.oracle.model
    values, bound = model.decode(component, words), model.bounds.get(component)
    for request in run.outcomes:
        reference = run.reference(request)
        cells = reference.components[component]
        same = cells == values if bound is None else np.abs(cells - values) <= bound
        for row, layer in np.argwhere(same.all(2))[:1]:
            cell = cell_name(reference, component, reference.num_tokens, len(cells) - row)
            return f"request {request}'s {cell}, layer {layer}"
    if bound is None:
        num_bits = np.unpackbits((values ^ expected).view(np.uint8)).sum()
        return f"the right value but for {num_bits} of {32 * len(words)} bits"
    return None
