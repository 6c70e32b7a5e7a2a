"""Follows each request through the first rank's scheduler, shows its cells, and pauses it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightllm.server.router.model_infer.infer_batch import InferReq, g_infer_context

from hybridcheck.session import Probe, TargetFault, after, events
from hybridcheck.simulator.world import world

from ..model import BatchRow
from ..node import Server
from ..requests import Served

PASSES_TO_RESUME = 100  # LightLLM looks at paused requests this seldom, and nothing else happens in between


class Steps(Probe[Server]):
    def attach(self) -> None:
        self._admitted: list[Served] = []
        self._resumed: list[Served] = []  # their state is read once all ranks have put it in place
        self._running: list[tuple[Served, BatchRow, tuple[int, bool]]] = []
        self._ran: list[tuple[Served, BatchRow, bool]] = []
        self._num_allocated = 0  # since the last batch
        self.tables = {}  # of each rank's requests
        for rank in self.node.ranks:
            with rank.process:
                self.tables[rank] = g_infer_context.requests_mapping
        first = self.node.ranks[0]
        after(InferReq, "_linear_match_radix_cache", self._on_matched)
        after(first.backend, "_init_reqs", self._on_admitted)
        after(first.backend, "_filter_not_ready_reqs", self._on_ready)
        if not self.node.shape.is_paged:
            after(first.shard.storage.allocator, "alloc", self._on_allocated)
        for phase in ("prefill", "decode"):
            after(first.backend, phase, partial(self._on_batch, phase))
        with first.process:
            after(g_infer_context, "free_a_req_mem", self._on_released)

    def pause(self, tracked: Served) -> None:
        # A prefill node's router admits only what fits, so no request is ever paused there.
        if tracked not in self.node.admitted() or self.role == "prefill" or tracked.infer.paused:
            return
        if not (tracked.is_aborted or tracked.is_receiving or tracked.has_lost_page or tracked.reason):
            for infer in filter(None, (table.get(tracked.id) for table in self.tables.values())):
                infer.wait_pause = True

    def before_step(self) -> None:
        self._num_events = len(self.node.deployment.events)

    def after_step(self) -> None:
        for _ in range(PASSES_TO_RESUME):
            admitted, has_news = self.node.admitted(), len(self.node.deployment.events) > self._num_events
            if has_news or world.is_busy or not admitted or not all(each.infer.paused for each in admitted):
                break
            self.node.run_one_pass()
        self._show_cells()

    def before_forward(self, rows: Sequence[BatchRow]) -> None:
        self._show_cells()
        self.node.by_row = {tracked.infer.req_idx: tracked for tracked in self.node.admitted()}
        for row in rows:
            if not (tracked := self.node.by_row.get(row.span.row)):
                raise TargetFault("batch", f"a batch has row {row.span.row}, which no request holds")
            self._running.append((tracked, row, _checkpoints(tracked)))

    def retire(self, tracked: Served) -> None:
        if not tracked.is_retired:
            tracked.is_retired = True
            self.emit(events.Retired(self.role, tracked.name))

    def show(self, tracked: Served, origin: Any, start: int, is_decode: bool, **more: Any) -> None:
        row, end = tracked.infer.req_idx, int(tracked.infer.cur_kv_len)
        kv, (conv, ssm) = self.node.pools.read_kv(row, start, end), self.node.pools.read_state(row, is_decode)
        components = {"kv": kv.swapaxes(0, 1), "conv": conv.swapaxes(0, 1), "ssm": ssm[None], **more}
        self.emit(events.Cells(self.role, tracked.name, origin, end, components))

    def _on_matched(self, instance: Any) -> None:
        if world.process is self.node.ranks[0].process:
            tracked = self.node.with_id(instance.req_id)
            (self._resumed if tracked.infer else self._admitted).append(tracked)
            tracked.infer, tracked.num_drafted = instance, 0
            self.emit(events.Matched(self.role, tracked.name, int(instance.cur_kv_len)))

    def _on_admitted(self) -> None:
        for tracked in self._admitted:
            position = int(tracked.infer.cur_kv_len)
            tracked.is_receiving = self.role == "decode" and position >= len(tracked.request.prompt)
            if tracked.is_receiving:
                self.emit(events.Reserved(self.role, tracked.name))
                continue
            if self.role != "decode":
                host_end = tracked.host_tokens if self.config.has_storage else None
                self.emit(events.Loaded(self.role, tracked.name, position, host_end))
            self._resumed.append(tracked)
        self._admitted.clear()

    def _on_ready(self, result: list[Any]) -> None:
        """A decode node lets a request through once its pages have all come or failed."""
        self._num_allocated = 0
        for tracked in [self.node.with_id(infer.req_id) for infer in result]:
            if tracked.is_receiving:
                tracked.is_receiving = False
                tracked.has_lost_page = tracked.infer.cur_kv_len < len(tracked.request.prompt)
                if tracked.has_lost_page:
                    self.emit(events.Discarded(self.role, tracked.name))
                else:
                    self.emit(events.Received(self.role, tracked.name))
                    self._resumed.append(tracked)
                self.node.emit_tokens(tracked)

    def _on_allocated(self, result: Any) -> None:
        self._num_allocated += len(result)

    def _on_batch(self, phase: Any) -> None:
        running, self._running, chunks = self._running, [], []
        for tracked, row, (num_big, had_small) in running:
            (now_big, has_small), end, span = _checkpoints(tracked), int(tracked.infer.cur_kv_len), row.span
            if end > span.end or end <= (span.start if phase == "decode" else span.end - 1):
                message = f"request {tracked.name} ran [{span.start}, {span.end}), and is then put at {end}"
                raise TargetFault("position", message)
            taken: Any = "big" if now_big > num_big else "small" if has_small > had_small else None
            num_slots = span.end - span.start
            if phase == "decode":  # a draft model may take more
                num_slots = max(num_slots, self._num_allocated // len(running))
            chunks.append(events.Chunk(tracked.name, span.start, end, num_slots, taken))
            self._ran.append((tracked, row, phase == "decode"))
            tracked.num_drafted += phase == "decode"
        if any(chunk.checkpoint for chunk in chunks):
            self.node.note_change()
        if chunks:
            self.emit(events.Ran(self.role, phase, chunks))
        for tracked, *_ in running:
            self.node.emit_tokens(tracked)

    def _on_released(self, req: Any) -> None:
        tracked = self.node.with_id(req.req_id)
        self._resumed = [each for each in self._resumed if each is not tracked]
        if tracked.is_retired or not tracked.infer.wait_pause:
            self.retire(tracked)
            self.node.finish(tracked)
        else:
            self.emit(events.Paused(self.role, tracked.name))

    def _show_cells(self) -> None:
        for tracked in self._resumed:
            self.show(tracked, "resumed", 0, False)
        for tracked, row, is_decode in self._ran:
            kept = row.logits[: tracked.infer.cur_kv_len - row.start]
            self.show(tracked, "written", row.start, is_decode, logits=kept[:, None])
        self._resumed, self._ran = [], []


def _checkpoints(tracked: Served) -> tuple[int, bool]:
    infer = tracked.infer
    return len(infer.linear_att_len_to_big_page_id), infer.tail_linear_att_small_page_buffer_id is not None


PROBE = Steps
