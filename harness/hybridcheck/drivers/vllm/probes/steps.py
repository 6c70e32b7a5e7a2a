"""Follows each request through the scheduler and the runner, and shows its cells."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridcheck.session import Components, Probe, TargetFault, Wrapper, after, before, events, wrap
from hybridcheck_reference.events import Hits

from ..layout import Layer
from ..memory import BatchRow
from ..node import Engine
from ..requests import Served, number_of

LOADED = "host-load"


class Steps(Probe[Engine]):
    def attach(self) -> None:
        node, self.scheduler = self.node, self.node.core.scheduler
        groups = self.scheduler.kv_cache_config.kv_cache_groups
        self.groups = {name: index for index, group in enumerate(groups) for name in group.layer_names}
        self.hazard_of: Callable[[BatchRow, Layer | None], str] = lambda row, layer: ""  # with None, of what it writes
        self.offered_blocks: Callable[[], set[int]] = set  # that a connector may yet store, although they may be free
        self._matched: dict[Served, int] = {}  # in the step that is being scheduled or run
        self._rows: dict[Served, BatchRow] = {}
        node.is_held = lambda tracked: tracked.upstream.request_id in self.scheduler.requests
        node.on_other_rank = self._on_other_rank
        before(self.scheduler, "add_request", self._on_added)
        wrap(self.scheduler.kv_cache_manager, "allocate_slots", self._allocate)
        before(self.scheduler, "_preempt_request", self._on_preempted)
        wrap(self.scheduler, "_update_waiting_for_remote_kv", self._on_arrival)
        wrap(node.core.model_executor, "execute_model", self._execute)
        after(node.worker.model_runner, "prepare_inputs", self._on_batch)
        before(node.engine.output_processor, "process_outputs", self._on_outputs)

    def of(self, request_id: str) -> Served:
        return self.node.known[number_of(request_id)]

    def blocks_of(self, tracked: Served) -> list[list[int]]:
        """By group."""
        return [*map(list, self.scheduler.kv_cache_manager.get_block_ids(tracked.upstream.request_id))]

    def before_forward(self, rows: Sequence[BatchRow]) -> None:
        for row in rows:
            if (tracked := self.of(self._batch[row.index][0])) not in self._scheduled:
                raise TargetFault("batch", "a batch has a request that was not scheduled")
            row.tracked, row.num_candidates = tracked, max(1, self._batch[row.index][1])
            if row.start > self._matched.get(tracked, row.start):
                tracked.route = LOADED
            row.is_resumed = 0 < row.start != tracked.reached
            if row.is_resumed:
                self._show_resumed(row)
            self._check_held(row)
            row.apply_adapter_and_media(tracked.request)

    def after_forward(self, rows: Sequence[BatchRow]) -> None:
        for row in rows:
            row.tracked.reached, self._rows[row.tracked] = row.end, row
            self._show_written(row)

    def _on_other_rank(self, row: BatchRow, run: Callable[[], None]) -> None:
        first = self.node.last_rows[row.index]
        row.tracked, row.num_candidates = first.tracked, first.num_candidates
        if first.is_resumed:
            self._show_resumed(row)
        row.apply_adapter_and_media(row.tracked.request)
        run()
        self._show_written(row)

    def _show_written(self, row: BatchRow) -> None:
        cells, hazard = row.written_cells(row.state_at(row.end)), self.hazard_of(row, None)
        self.emit(events.Cells(self.role, row.tracked.name, "written", row.end, cells, hazard=hazard))

    def _on_added(self, request: Any) -> None:
        self.of(request.request_id).upstream = request

    def _on_batch(self, result: Any) -> None:
        self._batch = [*zip(result.req_ids, np.diff(result.cu_num_logits_np).tolist(), strict=False)]

    def _allocate(self, request: Any, num_new_computed_tokens: int) -> Wrapper:
        is_new = not request.num_computed_tokens and request.status.name != "RUNNING"
        blocks = yield
        if is_new and blocks is not None:
            self._matched[tracked := self.of(request.request_id)] = num_new_computed_tokens
            tracked.num_lookups += not tracked.was_preempted
        return blocks

    def _execute(self, scheduler_output: Any) -> Wrapper:
        """Admissions and chunks are told in the scheduler's order, since each may hit what those before it get."""
        self._scheduled, self._rows = [*map(self.of, scheduler_output.num_scheduled_tokens)], {}
        for tracked in self._scheduled:
            if tracked.ending:
                raise TargetFault("ended-request", "it schedules a request that has ended")
            tracked.is_running, tracked.blocks = True, self.blocks_of(tracked)
        for tracked, matched in self._matched.items():
            tracked.matched, tracked.reached, tracked.arrived = matched, None, 0
            tracked.route = "hit-with-drafts" if self.config.mtp_step else "hit"
            tracked.num_admissions += 1
            if tracked.num_admissions == 1:
                tracked.hits = Hits(matched)
        try:
            return (yield)
        finally:
            rows = list[BatchRow]()
            for tracked in dict.fromkeys([*self._scheduled, *self._matched]):
                if tracked in self._matched:
                    self._emit_rows(rows)
                    self.emit(events.Matched(self.role, tracked.name, self._matched[tracked]))
                    if tracked in self._rows:
                        self._loaded(tracked, self._rows[tracked].start)
                if tracked in self._rows:
                    rows.append(self._rows[tracked])
            self._emit_rows(rows)
            self._matched = {}

    def _on_preempted(self, request: Any) -> None:
        tracked = self.of(request.request_id)
        tracked.is_running, tracked.was_preempted = False, True
        self.emit(events.Paused(self.role, tracked.name))

    def _on_arrival(self, request: Any) -> Wrapper:
        """A load has ended. Where it brought the whole prompt, the last token is computed again."""
        tracked, has_failed = (
            self.of(request.request_id),
            request.request_id in self.scheduler.failed_recving_kv_req_ids,
        )
        tracked.arrived = request.num_computed_tokens
        tracked.has_failed_load |= has_failed
        result = yield
        if tracked.is_handed_over and not has_failed:
            tracked.route = "handoff"
            if not tracked.was_preempted:
                tracked.handed_tokens = tracked.arrived - tracked.matched
            self.emit(events.Received(self.role, tracked.name, tracked.arrived))
        elif request.num_computed_tokens:
            self._loaded(tracked, request.num_computed_tokens)
        tracked.is_handed_over = False
        return result

    def _on_outputs(self, engine_core_outputs: list[Any]) -> None:
        """After a failed load vLLM counts what it tried to load, or counts again. The checks go by the first start."""
        for output in engine_core_outputs:
            if not (stats := output.prefill_stats) or (tracked := self.of(output.request_id)).ending:
                continue
            local, others = stats.num_local_cached_tokens, stats.num_external_cached_tokens
            if tracked.has_failed_load or tracked.num_lookups > 1:
                tracked.reported = None
            elif tracked.handed_tokens:
                tracked.reported = Hits(local, others - tracked.handed_tokens)
            else:  # a load of the whole prompt counts the token that is redone
                tracked.reported = Hits(local, others - (others > 0 and local + others == stats.num_prompt_tokens))

    def _loaded(self, tracked: Served, position: int) -> None:
        self.emit(events.Loaded(self.role, tracked.name, position, position))
        if position > tracked.matched:
            tracked.route = LOADED
        if tracked.num_admissions == 1:
            tracked.hits = Hits(tracked.matched, position - tracked.matched)

    def _emit_rows(self, rows: list[BatchRow]) -> None:
        """And forgets them."""
        chunks, is_prefill = [], False
        for row in rows:
            chunks.append(events.Chunk(row.tracked.name, row.start, row.end, len(row.inputs)))
            is_prefill |= row.start < len(row.tracked.request.prompt) or len(row.inputs) > row.num_candidates
        if chunks:
            self.emit(events.Ran(self.role, "prefill" if is_prefill else "decode", chunks))
        rows.clear()

    def _show_resumed(self, row: BatchRow) -> None:
        """A hazard speaks only for its own group, and the groups that have none are judged first."""
        layout, by_hazard = self.node.layout, defaultdict[str, Components](dict)
        for name, words in row.cells(0, row.start, row.state_at(row.start)).items():
            layers = [each for each in layout.attending if name in each.components] or layout.recurrent
            by_hazard[max(self.hazard_of(row, layer) for layer in layers)][name] = words
        for hazard, cells in sorted(by_hazard.items()):
            self.emit(events.Cells(self.role, row.tracked.name, "resumed", row.start, cells, row.tracked.route, hazard))

    def _check_held(self, row: BatchRow) -> None:
        """A runner's table keeps a block that the scheduler has let go, and such a block mostly keeps its contents."""
        for layer in (each for each in self.node.layout.attending if each.window):
            column = max(0, row.start + 1 - layer.window) // layer.block_tokens
            block, held = row.tables[layer.name][column], row.tracked.blocks[self.groups[layer.name]]
            if block and held[column] != block:
                reader = f"request {row.tracked.name}, at position {row.start},"
                raise TargetFault("freed-block-read", f"{reader} reads block ID {block}, which it has already freed")


PROBE = Steps
