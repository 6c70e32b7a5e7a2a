"""Turns a node's steps into events, as they run."""

from collections.abc import Callable
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.targets.vllm.executor import Step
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
            cells = row.cells(0, row.start)
            self._tell(events.Cells(self._role, request.id, "resumed", row.start, cells, self._route(tracked, row)))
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
        self._tell(events.Cells(self._role, name, "written", row.end, cells))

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
        tracked.matched, tracked.reached = self._step.matched.pop(tracked.rid), None
        tracked.num_admissions, tracked.route = tracked.num_admissions + 1, "hit"
        self._tell(events.Matched(self._role, tracked.request.id, tracked.matched))
        if tracked.is_first_stay:
            tracked.hits = Hits(tracked.matched)

    def _tell_chunks(self) -> None:
        if self._chunks:
            self._tell(events.Ran(self._role, "prefill" if self._is_prefill else "decode", self._chunks))
        self._chunks, self._is_prefill = [], False

    def _route(self, tracked: Tracked, row: Row) -> str:
        """Narrow enough that accepting one defect hides no other."""
        copies = getattr(self._step.scheduled, "kv_cache_block_copies", None) or ()
        own, made = {block for table in row.tables.values() for block in table.tolist()}, {to for _, to in copies}
        route = tracked.route + ".drafts" * (self._layout.config.mtp_step > 0 and tracked.route == "hit")
        if any(source in made and target in own for source, target in copies):
            return "copy-of-a-copy"
        for layer in self._layout.attending:
            first = max(0, row.start + 1 - layer.window) if layer.window else 0
            if not row.tables[layer.name][first // layer.block_tokens]:
                return f"{route}.null-block"
        return route

    def _check_held(self, row: Row) -> None:
        """A runner's table keeps a block that the scheduler has let go, and such a block mostly keeps its contents."""
        for layer in (each for each in self._layout.attending if each.window):
            column = max(0, row.start + 1 - layer.window) // layer.block_tokens
            block, held = row.tables[layer.name][column], self._step.held[row.rid][self.groups[layer.name]]
            if block and held[column].block_id != block:
                name = self._known[row.rid].request.id
                message = f"request {name} attends from {row.start} to block {block}, which it no longer holds"
                raise TargetFault("freed-block-read", message)
