"""Turns a node's steps into events, as they run."""

from collections.abc import Callable
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.targets.vllm.executor import Step
from hybridcheck.targets.vllm.hazards import OVERWRITING, STEPPED_BACK
from hybridcheck.targets.vllm.layout import Layout
from hybridcheck.targets.vllm.memory import Row
from hybridcheck.targets.vllm.requests import Tracked
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Event, Hits, Role
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import model_inputs


class Recorder:
    groups: dict[str, int]  # by layer

    def __init__(self, layout: Layout, role: Role, known: dict[str, Tracked], tell: Callable[[Event], None]) -> None:
        self._layout, self._role, self._known, self._tell = layout, role, known, tell
        self._chunks: list[Chunk] = []
        self._is_prefill = False

    def record(self, step: Step, run: Callable[[Any], Any]) -> Any:
        self._step = step
        try:
            return run(step.scheduled)
        finally:
            self._tell_chunks()
            for rid in [*step.matched]:  # these wait for a load
                self._admit(self._known[rid])

    def before_row(self, row: Row) -> None:
        if not (tracked := self._known.get(row.rid)) or row.rid not in self._step.held:
            raise TargetFault("batch", "a batch has a request that was not scheduled")
        request = tracked.request
        if row.rid in self._step.matched:
            self._tell_chunks()  # it may have hit what they wrote
            self._admit(tracked)
            self.loaded(tracked, row.start, "host-load")
        if row.start and tracked.reached != row.start:
            cells, hazard = row.cells(0, row.start), self._hazard(tracked, row)
            self._tell(events.Cells(self._role, request.id, "resumed", row.start, cells, tracked.route, hazard))
        self._check_held(row)
        if request.lora or request.media:
            changes = (model_inputs(request) - request.prompt)[row.start :][: len(row.inputs)]
            row.inputs[: len(changes)] += changes

    def after_row(self, row: Row) -> None:
        tracked = self._known[row.rid]
        tracked.reached, name = row.end, tracked.request.id
        self._chunks.append(Chunk(name, row.start, row.end, len(row.inputs)))
        self._is_prefill |= row.start < len(tracked.request.prompt) or len(row.inputs) > row.num_candidates
        cells = row.cells(row.start, row.end) | {"logits": row.logits[: row.num_kept, None]}
        is_shared = any(
            len({place.ssm_block for place in plan.keeps.values()}) < len(plan.keeps) for plan in row.states
        )
        self._tell(events.Cells(self._role, name, "written", row.end, cells, hazard=OVERWRITING * is_shared))

    def draft(self, rid: str, length: int) -> list[int]:
        """The right tokens for as many drafts of this step as the case accepts."""
        request, width = (tracked := self._known[rid]).request, self._layout.config.mtp_step
        accepted = request.accept[tracked.num_drafted % len(request.accept)] if request.accept else width
        tracked.num_drafted += 1
        script = [*request.script[max(0, length - len(request.prompt)) :], *[0] * width][:width]
        return [(token + (depth >= accepted)) % VOCAB_SIZE for depth, token in enumerate(script)]

    def loaded(self, tracked: Tracked, position: int, route: str) -> None:
        self._tell(events.Loaded(self._role, tracked.request.id, position, position))
        if position > tracked.matched:
            tracked.route = route
        if tracked.is_first_stay:
            tracked.hits = Hits(tracked.matched, position - tracked.matched)

    def _admit(self, tracked: Tracked) -> None:
        has_drafts = self._layout.config.mtp_step > 0
        tracked.matched, tracked.reached, tracked.arrived = self._step.matched.pop(tracked.rid), None, 0
        tracked.num_admissions, tracked.route = tracked.num_admissions + 1, "hit" + "-with-drafts" * has_drafts
        self._tell(events.Matched(self._role, tracked.request.id, tracked.matched))
        if tracked.is_first_stay:
            tracked.hits = Hits(tracked.matched)

    def _tell_chunks(self) -> None:
        if self._chunks:
            self._tell(events.Ran(self._role, "prefill" if self._is_prefill else "decode", self._chunks))
        self._chunks, self._is_prefill = [], False

    def _hazard(self, tracked: Tracked, row: Row) -> str:
        for layer in (each for each in self._layout.attending if each.window and tracked.arrived == row.start + 1):
            column, offset = divmod(row.start + 1 - layer.window, layer.block_tokens)
            if column >= 0 and offset + 1 == layer.block_tokens and not row.tables[layer.name][column]:
                return STEPPED_BACK
        return self._step.hazards[row.rid]

    def _check_held(self, row: Row) -> None:
        """A runner's table keeps a block that the scheduler has let go, and such a block mostly keeps its contents."""
        for layer in (each for each in self._layout.attending if each.window):
            column = max(0, row.start + 1 - layer.window) // layer.block_tokens
            block, held = row.tables[layer.name][column], self._step.held[row.rid][self.groups[layer.name]]
            if block and held[column].block_id != block:
                name = self._known[row.rid].request.id
                message = f"request {name} attends from {row.start} to block {block}, which it no longer holds"
                raise TargetFault("freed-block-read", message)
