"""Follows a decode node's queues: what it promises to have of a prompt, what it restores, and what it is handed."""

from typing import Any

from hybridcheck.session import Probe, after, events
from hybridcheck_reference.events import OVER_PROMISE, UNKEPT_PROMISE, Hits

from ..memory import BatchRow
from ..node import Server
from .steps import Steps, row_of


class Restores(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.role == "decode"

    def attach(self) -> None:
        scheduler = self.node.scheduler
        self._stored: dict[str, int] = {}  # what each request's prefetch found in storage
        after(scheduler.disagg_decode_prealloc_queue, "_pre_alloc", self._on_reserved)
        after(scheduler.disagg_decode_transfer_queue, "_commit_transfer_to_req", self._on_committed)
        if self.node.has_host:
            self._controller = scheduler.tree_cache.cache_controller
            after(scheduler.disagg_decode_transfer_queue, "_try_hicache_queue_load_back", self._on_restore)
            after(self._controller, "_storage_hit_query", self._on_lookup)

    def _on_reserved(self, req: Any, prefix_len: int | None, total_prefix_len: int | None) -> None:
        tracked, device = self.node.of(req.rid), prefix_len or 0
        self.emit(events.Matched(self.role, tracked.name, device))
        if prefix_len is not None:  # or it is back from a retraction
            tracked.gap = range(device, max(device, total_prefix_len or 0))
            self.emit(events.Reserved(self.role, tracked.name, tracked.gap.stop))
        if not tracked.is_admitted:
            tracked.hits, tracked.is_admitted = Hits(device), True

    def _on_lookup(self, result: tuple[list[str], int], operation: Any) -> None:
        """Its own lookup may take the promise on trust, so storage is asked for all that the pages need."""
        stored = self._controller.storage_backend.batch_exists_v2(result[0], operation.pool_transfers)
        self._stored[operation.handle.rid] = stored.kv_hit_pages * self.config.page_tokens

    def _on_restore(self, result: bool, dr: Any) -> None:
        """Other requests can match what it loads before it has its handoff, or though it fails."""
        tracked, status, promised = (
            self.node.of(dr.req.rid),
            dr.hicache_restore_status.name,
            dr.prefix_match.l3_storage_hit_length,
        )
        if (gap := tracked.gap) is not None and (
            result or status == "READY" or (status == "FAILED" and self._controller.load_queue)
        ):
            self.emit(events.Loaded(self.role, tracked.name, gap.stop, gap.stop - promised))
            if not dr.req.output_ids:
                tracked.hits = Hits(gap.start, len(gap) - promised, promised)
        if status == "FAILED":
            tracked.cause = OVER_PROMISE if self._stored.get(dr.req.rid, promised) < promised else UNKEPT_PROMISE

    def _on_committed(self, decode_req: Any) -> None:
        tracked, kv = self.node.of(decode_req.req.rid), decode_req.req.kv
        gap, tracked.gap, row = tracked.gap, None, row_of(tracked)
        assert gap is not None and row is not None
        self.emit(events.Received(self.role, tracked.name))
        tracked.route = "handoff-and-restore" if gap else "handoff-and-hit" if gap.start else "handoff"
        state_slot = self.node.memory.state_place(int(kv.mamba_pool_idx)) if self.config.recurrent else 0
        self.node.needed(Steps).show(tracked, BatchRow(self.node.memory, row, state_slot), kv.kv_committed_len)
        tracked.route = "after-handoff"


PROBE = Restores
