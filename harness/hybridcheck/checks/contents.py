"""What is cached must be right whether or not anyone reads it again."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run, who
from hybridcheck.checks.state import FILLERS, LATE_CELLS, cell_name
from hybridcheck.checks.taints import Taints, more_of
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference.events import Held
from hybridcheck_reference.model import Array


class Missing(NamedTuple):
    """A cell that a page lacks."""

    component: str
    layer: int
    back: int  # its row, counted from the page's end
    name: str
    holds: str | None  # instead


def check_contents(run: Run, wrong_cells: Taints) -> Checked:
    """A page that follows from a wrong cell would say the same again, and is left out."""
    checked, seen, wrong_pages = Checked(), set[object](), Taints(run)
    for step, page in run.events:
        if not isinstance(page, Held) or wrong_cells.cause(page.request, page.end):
            continue
        if (key := (page.request, page.page_kind, page.start, page.end, page.words.tobytes())) in seen:
            continue
        seen.add(key)
        if page.end > run.reference(page.request).num_tokens:
            request = run.plan.requests[page.request]
            if page.end > len(request.prompt) + request.max_new_tokens + run.plan.config.mtp_step:
                checked.lack_evidence(
                    "cached_pages", f"a page is reported to end at {page.end}, beyond the request that it names"
                )
            checked.not_checked["late_cells"] = LATE_CELLS
            continue
        checked.examined["cached_pages"] += 1
        if not (cell := next(missing_cells(run, page), None)):
            continue
        finding = _finding(page, cell, step)
        if not page.hazard:  # which speaks for this page alone
            finding = wrong_pages.cause(page.request, page.end) or finding
            wrong_pages.add(page.request, min(page.start, page.end - 1), finding)
        checked.findings.append(more_of(finding, harm_to(page.request)))
    return checked


def _finding(page: Held, cell: Missing, step: int) -> Finding:
    message = f"the {page.tier} tier holds wrong {cell.name}, layer {cell.layer}, of {who(page.request, page.worker)}"
    details = (f"The page holds {cell.holds}.",) if cell.holds else ()
    return Finding("state", f"state.{page.hazard or f'cached.{cell.component}'}", message, step, details)


def missing_cells(run: Run, page: Held) -> Iterator[Missing]:
    """The witness's words are as good as unique, so a page is right if all the expected ones are somewhere in it."""
    config, reference, words = run.plan.config, run.reference(page.request), page.words.view(np.uint32)
    present = set(words.ravel().tolist())
    if page.end > reference.num_tokens:
        return
    for each in config.family.components:
        if each.page_kind != page.page_kind:
            continue
        # A window page has all of its tokens' rows, although only the last are still live.
        rows = range(page.start, page.end) if each.kind == "window" else config.live_rows(each, page.start, page.end)
        if not present.issuperset((expected := reference.rows(each.name, page.end, len(rows))).ravel().tolist()):
            row, layer, _ = np.argwhere(~np.isin(expected, words))[0].tolist()
            name = cell_name(reference, each.name, page.end, len(expected) - row)
            yield Missing(each.name, layer, len(expected) - row, name, _content(run, each.name, layer, expected, words))


def _content(run: Run, component: str, layer: int, expected: Array, words: Array) -> str | None:
    """What the page has of that component and layer that it should not, or else which filler it has most of."""
    strangers = words[~np.isin(words, expected) & (words != 0)]
    for request in run.outcomes:
        reference = run.reference(request)
        cells = reference.components[component][:, layer]
        for row in np.flatnonzero(np.isin(cells, strangers).all(1))[:1].tolist():
            return f"request {request}'s {cell_name(reference, component, reference.num_tokens, len(cells) - row)}"
    filler = max(FILLERS, key=lambda filler: int((words == filler).sum()))
    return FILLERS[filler] if (words == filler).any() else None
