"""A prefill and a decode node, with the router's part between them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.sglang.deployment import Deployment
from hybridcheck.drivers.sglang.options import RADIX_OPTION, is_recent
from hybridcheck.drivers.sglang.requests import BOOTSTRAP_PORT, Tracked
from hybridcheck.drivers.sglang.source import their
from hybridcheck.drivers.sglang.worker import Worker
from hybridcheck.session.hooks import after, around, before
from hybridcheck.simulator.threads import Task, world
from hybridcheck_reference import events
from hybridcheck_reference.events import OVER_PROMISE, UNKEPT_PROMISE, Finished, Hits, Moved

# By family, host tier and drafts: how many of the decode node's caches SGLang has refused. Each try costs a start-up.
_num_refused: dict[tuple[str, bool, bool], int] = {}


class Pair(Deployment):
    def start(self) -> None:
        self.prefill = Prefill(self)
        self.workers = [self.prefill, decode := self._decode()]
        self.decode, self._chunks, self._lost = decode, dict[Task, Any](), set[int]()
        self._by_room: dict[int, events.Request] = {}
        self.network.may_write, self.network.on_generate = self._may_write, self._prefill_again
        self._manager = manager = self.prefill.node.scheduler.disagg_prefill_bootstrap_queue.kv_manager
        self.prefill.node.process.callbacks["dequeued"] = self._on_chunk
        after(manager, "send_kvcache", self._on_pages)
        before(manager, "conclude_failure", self._on_failure)

    def _decode(self) -> "Decode":
        """With as much of its cache as SGLang accepts for this model."""
        config: Any = self.plan.config
        has_host = bool(config.host_pages)
        tries = [(True, True)] * has_host + [(True, False), (False, False)]
        key, is_lifted = (config.family.name, has_host, config.mtp_step > 0), config.lift_decode_radix_refusal
        self.source.lifts_refusal = is_lifted
        while True:
            has_radix, has_tiers = (
                tries[0 if is_lifted else _num_refused.get(key, 0)] if getattr(config, RADIX_OPTION) else tries[-1]
            )
            try:
                return Decode(self, has_radix, has_tiers)
            except (ValueError, Undrivable) as error:
                if not has_radix or RADIX_OPTION.replace("_", "-") not in str(error):
                    raise
                if is_lifted:
                    raise Undrivable(f"this refusal cannot be lifted: {error}", part="options") from None
                is_expected = config.mtp_step or config.family.is_compressed or (config.windowed and has_tiers)
                if is_recent() and not is_expected:  # or a tree would pass for having less to test
                    raise Undrivable(f"SGLang refuses a cache that 1.0.1 accepts: {error}", part="options") from None
                _num_refused[key] = _num_refused.get(key, 0) + 1

    def submit(self, request: events.Request) -> None:
        self._by_room[self.numbers[request.id]] = request
        super().submit(request)

    def take_turns(self) -> None:
        for letter in self.plan.config.node_order:  # type: ignore[attr-defined]
            self.workers[letter == "D"].step()
        if self.network.may_write != self._may_write:
            self.network.may_write()
        if self._lost:  # SGLang shuns the peer until a probe, which is due after half a minute
            with self.prefill.node.process:
                self._manager._run_one_probe_pass()
            self._lost.clear()

    def abort_other(self, tracked: Tracked, worker: Worker) -> None:
        """As the router does when one of its two requests fails."""
        other = self.workers[worker is self.prefill]
        if (twin := other.requests.get(tracked.number)) and not twin.ending:
            twin.cause = twin.cause or tracked.cause
            other.node.inbox.append(their.AbortReq(rid=tracked.rid))

    def _on_chunk(self, chunk: Any, *more: object) -> None:
        self._chunks[world.task] = [chunk.room, True]

    def _may_write(self) -> bool:
        """A chunk's first write takes all of its time."""
        room, is_first = self._chunks[world.task]
        self._chunks[world.task][1] = False
        num_steps, fails = self.clock.draw(self._by_room[room], "pd") if is_first else (0, False)
        self.clock.sleep(num_steps)
        if fails:
            self._lost.add(room)
            self.prefill.tell(Moved("prefill", self._by_room[room].id, "pd", False))
        return not fails

    def _on_pages(self, status: int, peer: str, sources: Any, buffers: Any, targets: Any, *more: object) -> None:
        """Where they landed is read from the decode node's own table."""
        request, page = self._by_room[room := self._chunks[world.task][0]], self.plan.config.page_tokens
        if status:
            return
        if not (tracked := self.decode.requests.get(room)) or tracked.row is None:
            self.prefill.tell(Moved("prefill", request.id, "pd", True, "kv"))
            return
        length = tracked.req.kv.kv_allocated_len
        own = self.decode.memory.table[tracked.row, :length:page] // page
        own[slice(*(each // page for each in self.decode.promise_of(tracked)))] = -1
        for target in targets.tolist():
            if not len(places := np.flatnonzero(own == target)):
                raise TargetFault("stray-page", f"a page of request {request.id} landed where that request holds none")
            start = int(places[0]) * page
            self.prefill.tell(Moved("prefill", request.id, "pd", True, "kv", start, min(start + page, length)))

    def _on_failure(self, room: int, *more: object) -> None:
        """Whatever else is sent before the probe fails too."""
        if self._lost and room not in self._lost:
            self.prefill.tell(Moved("prefill", self._by_room[room].id, "pd", False))

    def _prefill_again(self, body: dict[str, Any]) -> None:
        self.prefill.submit(self._by_room[int(body["rid"].rstrip("."))], body)


class Prefill(Worker):
    def __init__(self, pair: Pair) -> None:
        self._pair, self._first_hits = pair, dict[int, Hits]()
        super().__init__(pair, "prefill", {"disaggregation_bootstrap_port": BOOTSTRAP_PORT})

    def on_finished(self, tracked: Tracked, event: Finished) -> None:
        self.tell(replace(event, hits=self._first_hits.setdefault(tracked.number, event.hits)))
        if event.reason == "error":
            tracked.cause = event.cause
            self._pair.abort_other(tracked, self)


class Decode(Worker):
    def __init__(self, pair: Pair, has_radix: bool, has_tiers: bool) -> None:
        super().__init__(
            pair, "decode", {"disaggregation_bootstrap_port": BOOTSTRAP_PORT, RADIX_OPTION: has_radix}, has_tiers
        )
        self._pair, scheduler = pair, self.node.scheduler
        self._stored: dict[str, int] = {}  # what each request's prefetch found in storage
        after(scheduler.disagg_decode_prealloc_queue, "_pre_alloc", self._on_reserved)
        around(scheduler.disagg_decode_transfer_queue, "_commit_transfer_to_req", self._commit)
        if has_tiers:
            after(scheduler.disagg_decode_transfer_queue, "_try_hicache_queue_load_back", self._on_restore)
            after(self.node.tree.cache_controller, "_storage_hit_query", self._on_lookup)

    def own_hit(self, tracked: Tracked, reported: int) -> int | None:
        """It reports the longer of its own hit and the prefill node's. A second prefill replaces that."""
        if tracked.was_retracted or not tracked.ending or tracked.ending["type"] not in events.COMPLETE:
            return None
        return reported - max(0, self._pair.prefill_hits.get(tracked.number, 0) - sum(astuple(tracked.hits)))

    def promise_of(self, tracked: Tracked) -> tuple[int, int]:
        gap = self.gaps.get(tracked.number, range(0))
        return gap.start, gap.stop

    def on_finished(self, tracked: Tracked, event: Finished) -> None:
        self.gaps.pop(tracked.number, None)
        self.tell(event)
        if event.reason == "error":
            self._pair.abort_other(tracked, self)

    def _on_reserved(self, _: object, req: Any, *prefix: Any) -> None:
        tracked = self.of(req.rid)
        _, device, promised = (each if isinstance(each, int) else 0 for each in (*prefix, 0, 0, 0)[:3])
        self.tell(events.Matched(self.role, tracked.request.id, device))
        if prefix:  # or it is back from a retraction
            self.tell(events.Reserved(self.role, tracked.request.id, max(device, promised)))
            self.gaps[tracked.number] = range(device, max(device, promised))
        if not tracked.is_admitted:
            tracked.hits, tracked.is_admitted = Hits(device), True

    def _on_lookup(self, found: tuple[list[str], int], operation: Any) -> None:
        """Its own lookup may take the promise on trust, so storage is asked for all that the pages need."""
        stored = self.node.tree.cache_controller.storage_backend.batch_exists_v2(found[0], operation.pool_transfers)
        self._stored[getattr(operation, "handle", operation).rid] = stored.kv_hit_pages * self.config.page_tokens

    def _on_restore(self, is_queued: bool, waiting: Any) -> None:
        """Other requests can match what it loads before it has its handoff, or though it fails."""
        has_failed = waiting.hicache_restore_status.name == "FAILED"
        if (
            is_queued
            or waiting.hicache_restore_status.name == "READY"
            or (has_failed and self.node.tree.cache_controller.load_queue)
        ):
            self._tell_loaded(waiting)
        if has_failed:
            promised = waiting.prefix_match.l3_storage_hit_length
            is_lacking = self._stored.get(waiting.req.rid, promised) < promised
            self.of(waiting.req.rid).cause = OVER_PROMISE if is_lacking else UNKEPT_PROMISE

    def _tell_loaded(self, waiting: Any) -> None:
        tracked, stored = self.of(waiting.req.rid), waiting.prefix_match.l3_storage_hit_length
        gap = self.gaps[tracked.number]
        self.tell(events.Loaded(self.role, tracked.request.id, gap.stop, gap.stop - stored))
        if not waiting.req.output_ids:
            tracked.hits = Hits(gap.start, len(gap) - stored, stored)

    def _commit(self, real: Callable[..., None], waiting: Any) -> None:
        real(waiting)
        gap = self.gaps.pop((tracked := self.of(waiting.req.rid)).number)
        self.tell(events.Received(self.role, tracked.request.id))
        tracked.route = "handoff-and-restore" if gap else "handoff-and-hit" if gap.start else "handoff"
        self.show(tracked, tracked.req.kv.kv_committed_len, tracked.state_slot)
        tracked.route = "after-handoff"
