"""Turns a node's steps into events, as they run."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.executor import Step
from hybridcheck.drivers.vllm.hazards import OVERWRITING, STEPPED_BACK
from hybridcheck.drivers.vllm.layout import Layer, Layout
from hybridcheck.drivers.vllm.memory import Row
from hybridcheck.drivers.vllm.requests import Tracked
from hybridcheck.session.drafts import scripted_drafts
from hybridcheck.session.witness import Components
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Event, Hits, Role
from hybridcheck_reference.weights.witness import model_inputs

LOADED = "host-load"


class Recorder:
    groups: dict[str, int]  # by layer

    def __init__(self, layout: Layout, role: Role, known: dict[str, Tracked], tell: Callable[[Event], None]) -> None:
        self._layout, self._role, self._known, self._tell = layout, role, known, tell

    def record(self, step: Step, run: Callable[[Any], Any]) -> Any:
        """Admissions and chunks are told in the scheduler's order, since each may hit what those before it get."""
        self._step, self._rows = step, dict[str, Row]()
        for rid, matched in step.matched.items():
            self._admit(self._known[rid], matched)
        try:
            return run(step.scheduled)
        finally:
            rows = list[Row]()
            for rid in step.scheduled.num_scheduled_tokens | step.matched:
                if rid in step.matched:
                    self._tell_rows(rows)
                    self._tell(events.Matched(self._role, self._known[rid].request.id, step.matched[rid]))
                    if rid in self._rows:
                        self.loaded(self._known[rid], self._rows[rid].start)
                rows += [self._rows[rid]] if rid in self._rows else []
            self._tell_rows(rows)

    def before_row(self, row: Row) -> None:
        if not (tracked := self._known.get(row.rid)) or row.rid not in self._step.held:
            raise TargetFault("batch", "a batch has a request that was not scheduled")
        request = tracked.request
        if row.start > self._step.matched.get(row.rid, row.start):
            tracked.route = LOADED
        if row.start and tracked.reached != row.start:
            self._tell_resumed(tracked, row)
        self._check_held(row)
        if request.lora or request.media:
            changes = (model_inputs(request) - request.prompt)[row.start :][: len(row.inputs)]
            row.inputs[: len(changes)] += changes

    def after_row(self, row: Row) -> None:
        tracked = self._known[row.rid]
        tracked.reached, name = row.end, tracked.request.id
        self._rows[row.rid] = row
        cells = row.cells(row.start, row.end) | {"logits": row.logits[: row.num_kept, None]}
        live = len(row.inputs) - row.num_candidates + 1  # a state that has taken in fewer is a checkpoint
        is_shared = any(
            taken < live and place == plan.keeps[live] for plan in row.states for taken, place in plan.keeps.items()
        )
        self._tell(events.Cells(self._role, name, "written", row.end, cells, hazard=OVERWRITING * is_shared))

    def draft(self, rid: str, length: int) -> list[int]:
        tracked = self._known[rid]
        tracked.num_drafted += 1
        return scripted_drafts(tracked.request, tracked.num_drafted - 1, length, self._layout.config.mtp_step)

    def loaded(self, tracked: Tracked, position: int) -> None:
        self._tell(events.Loaded(self._role, tracked.request.id, position, position))
        if position > tracked.matched:
            tracked.route = LOADED
        if tracked.is_first_stay:
            tracked.hits = Hits(tracked.matched, position - tracked.matched)

    def _admit(self, tracked: Tracked, matched: int) -> None:
        tracked.matched, tracked.reached, tracked.arrived = matched, None, 0
        tracked.route = "hit-with-drafts" if self._layout.config.mtp_step else "hit"
        tracked.num_admissions += 1
        if tracked.is_first_stay:
            tracked.hits = Hits(matched)

    def _tell_rows(self, rows: list[Row]) -> None:
        """And forgets them."""
        chunks, is_prefill = [], False
        for row in rows:
            request = self._known[row.rid].request
            chunks.append(Chunk(request.id, row.start, row.end, len(row.inputs)))
            is_prefill |= row.start < len(request.prompt) or len(row.inputs) > row.num_candidates
        if chunks:
            self._tell(events.Ran(self._role, "prefill" if is_prefill else "decode", chunks))
        rows.clear()

    def _tell_resumed(self, tracked: Tracked, row: Row) -> None:
        """A hazard speaks only for its own group, and the groups that have none are judged first."""
        by_hazard: dict[str, Components] = defaultdict(dict)
        for name, words in row.cells(0, row.start).items():
            layers = [each for each in self._layout.attending if name in each.components] or self._layout.recurrent
            by_hazard[max(self._hazard(tracked, row, layer) for layer in layers)][name] = words
        for hazard, cells in sorted(by_hazard.items()):
            self._tell(events.Cells(self._role, tracked.request.id, "resumed", row.start, cells, tracked.route, hazard))

    def _hazard(self, tracked: Tracked, row: Row, layer: Layer) -> str:
        if layer.window and tracked.arrived == row.start + 1:
            column, offset = divmod(row.start + 1 - layer.window, layer.block_tokens)
            if column >= 0 and offset + 1 == layer.block_tokens and not row.tables[layer.name][column]:
                return STEPPED_BACK
        return self._step.hazards[row.rid][self.groups[layer.name]]

    def _check_held(self, row: Row) -> None:
        """A runner's table keeps a block that the scheduler has let go, and such a block mostly keeps its contents."""
        for layer in (each for each in self._layout.attending if each.window):
            column = max(0, row.start + 1 - layer.window) // layer.block_tokens
            block, held = row.tables[layer.name][column], self._step.held[row.rid][self.groups[layer.name]]
            if block and held[column].block_id != block:
                name = self._known[row.rid].request.id
                message = f"request {name} attends from {row.start} to block {block}, which it no longer holds"
                raise TargetFault("freed-block-read", message)
