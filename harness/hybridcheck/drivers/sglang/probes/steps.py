"""Follows each request through the scheduler, and shows its cells."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.managers.schedule_batch import Req

from hybridcheck.session import Probe, TargetFault, after, before, events
from hybridcheck.simulator.world import world

from ..hazards import Hazards
from ..memory import BatchRow
from ..node import Server
from ..requests import Served


class Steps(Probe[Server]):
    def attach(self) -> None:
        self._hazards: Hazards = world.shared(Hazards)  # which the nodes share through storage
        self._running: list[tuple[Served, BatchRow]] = []
        self.node.is_held = lambda tracked: row_of(tracked) is not None
        before(self.node.scheduler, "_add_request_to_queue", self._on_queued)
        after(self.node.scheduler, "run_batch", self._on_batch)
        after(Req, "reset_for_retract", self._on_retracted)
        if self.role == "decode" and self.node.drafter:
            after(Req, "update_finish_state", self._on_updated)

    def before_forward(self, rows: Sequence[BatchRow]) -> None:
        by_row = {row_of(tracked): tracked for tracked in self.node.requests.values()}
        for row in rows:
            if not (tracked := by_row.get(row.row)):
                raise TargetFault("batch", f"a batch has row {row.row}, which no request holds")
            if tracked.reached is None and self.role != "decode":
                self._admit(tracked, row.start)
            if row.start and tracked.reached != row.start:
                self.show(tracked, row, row.start)
            elif row.start and tracked.slots != row.slots(row.start):  # the tree has given it another request's copy
                self.emit(events.Cells(self.role, tracked.name, "held", row.start, row.cells(0, row.start, None)))
            if tracked.req.lora_id:
                row.apply_adapter_and_media(tracked.request)
            self._running.append((tracked, row))

    def show(self, tracked: Served, row: BatchRow, end: int) -> None:
        cells, route = row.cells(0, end, row.state()), tracked.route
        if self.role == "main" and self.config.enable_mixed_chunk:
            route += ".mixed-chunks"
        hazard = self._hazards.at(tracked.request, end) if tracked.route == "hit" else ""
        # A hazard speaks only for the state, so the KV is judged apart.
        state = {component: cells.pop(component) for component in ("conv", "ssm")} if hazard else {}
        self.emit(events.Cells(self.role, tracked.name, "resumed", end, cells, route))
        if state:
            self.emit(events.Cells(self.role, tracked.name, "resumed", end, state, route, hazard))
        self._show_draft_kv(tracked, row.row, end, route)

    def _show_draft_kv(self, tracked: Served, row: int, end: int, route: str) -> None:
        if drafter := self.node.drafter:
            tokens = drafter.read(self.node.memory.table[row, :end])
            if self.config.recurrent and drafter.lookahead_tokens:
                # With states SGLang chooses not to key a page by the token after it, so its last KV may be another's.
                page = self.config.page_size
                tokens[page - 1 :: page] = [None] * (end // page)
            self.emit(events.DraftKV(self.role, tracked.name, tokens, drafter.lookahead_tokens, route))

    def _admit(self, tracked: Served, start: int) -> None:
        """Only how much of a load came from storage is SGLang's word."""
        loaded, tracked.loaded_tokens = min(start, tracked.loaded_tokens), 0
        device, stored = start - loaded, min(loaded, tracked.req.cached_tokens_storage)
        if not tracked.is_admitted:
            tracked.hits = events.Hits(device, loaded - stored, stored)
        self.node.deployment.prefill_hits.setdefault(tracked.number, start)
        self.emit(events.Matched(self.role, tracked.name, device))
        self.emit(events.Loaded(self.role, tracked.name, start, start - stored))
        tracked.is_admitted, tracked.route = True, "hit"

    def _on_batch(self, batch: Any) -> None:
        """The cells are read only now, when the accepted drafts' state is in place."""
        running, self._running, mode = self._running, [], batch.forward_mode
        if not running:
            return
        chunks = [events.Chunk(tracked.name, row.start, row.end, len(row.inputs)) for tracked, row in running]
        self.emit(events.Ran(self.role, "decode" if mode.is_decode() else "prefill", chunks))
        if not mode.is_decode():
            self.node.note_change()
        for tracked, row in running:
            tracked.reached, tracked.slots = row.end, row.slots(row.end)
            self._hazards.follow(self.config, tracked, row.start, row.end, mode.is_decode() or mode.is_target_verify())
            lacks_adapter = tracked.is_rebootstrap and tracked.request.lora and not tracked.req.lora_id
            cells, hazard = row.written_cells(row.state()), "dropped-adapter" if lacks_adapter else ""
            self.emit(events.Cells(self.role, tracked.name, "written", row.end, cells, hazard=hazard))

    def _on_queued(self, req: Any) -> None:
        if (tracked := self.node.of(req.rid)).req is None:
            self.emit(events.Arrived(self.role, tracked.name))
        tracked.req = req

    def _on_retracted(self, instance: Any) -> None:
        tracked = self.node.of(instance.rid)
        tracked.reached, tracked.route, tracked.was_retracted, tracked.last_decode = None, "retraction", True, None
        self.emit(events.Paused(self.role, tracked.name))

    def _on_updated(self, instance: Any) -> None:
        """An aborted request that is back from a retraction ends with no step, and its pages go to the tree."""
        tracked = self.node.of(instance.rid)
        is_back = tracked.route == "retraction" and tracked.reached is None
        if is_back and instance.finished() and (row := row_of(tracked)) is not None:
            self._show_draft_kv(tracked, row, instance.kv.kv_committed_len, tracked.route)


def row_of(tracked: Served) -> int | None:
    return None if tracked.req is None else tracked.req.kv.req_pool_idx


PROBE = Steps
