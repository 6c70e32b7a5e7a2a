"""Tells whose each of the prefill node's writes is, and which of the decode node's pages it fills."""

from functools import partial
from typing import Any

import numpy as np
from sglang.srt.disaggregation.common.utils import FastQueue

from hybridcheck.session import Probe, TargetFault, after, before, events
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import Task, world

from ..node import Server
from .steps import row_of


class Handoffs(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.role == "prefill"

    def __init__(self, node: Server) -> None:
        super().__init__(node)
        self._rooms: dict[Task, int] = {}  # of the chunk that each transfer thread is sending
        self._timed: set[Task] = set()  # whose chunk has had its first write
        self._lost: set[int] = set()
        if self.applies():  # before those threads begin to wait
            after(FastQueue, "get", self._on_chunk)

    def attach(self) -> None:
        self._manager = self.node.scheduler.disagg_prefill_bootstrap_queue.kv_manager
        before(self._manager, "conclude_failure", self._on_failure)

    def on_transfer(self, transfer: Transfer) -> bool:
        """A chunk's first write takes all of its time."""
        task: Task | None = world.task
        while task and task not in self._rooms:
            task = task.starter
        if transfer.kind != "network" or not task:
            return False
        if task not in self._timed:
            self._timed.add(task)
            self.node.schedule(transfer, self.node.deployment.by_number[self._rooms[task]])
        transfer.listeners.append(partial(self._on_ended, self._rooms[task], transfer))
        return True

    def before_step(self) -> None:
        """With Mooncake, SGLang shuns the peer until a probe, which is due after half a minute."""
        if self._lost and self.config.disaggregation_transfer_backend == "mooncake":
            self._manager._run_one_probe_pass()
        self._lost.clear()

    def _on_chunk(self, result: Any) -> None:
        self._rooms[world.task] = result.room
        self._timed.discard(world.task)

    def _on_ended(self, room: int, transfer: Transfer, is_ok: bool) -> None:
        """Where its pages landed is read from the decode node's own table."""
        name, decode, page = (
            self.node.deployment.by_number[room].id,
            self.node.deployment.nodes[1].ranks[self.node.number],
            self.config.page_tokens,
        )
        if not is_ok:
            self._lost.add(room)
            self.emit(events.Moved("prefill", name, "pd", False))
            return
        if not (
            targets := [each for piece in transfer.pieces for each in decode.memory.pages_at(piece.target, piece.size)]
        ):
            return
        if not (tracked := decode.requests.get(room)) or row_of(tracked) is None:
            self.emit(events.Moved("prefill", name, "pd", True, "kv"))
            return
        length = tracked.req.kv.kv_allocated_len
        own = decode.memory.places("kv", decode.memory.table[row_of(tracked), :length:page].astype(np.int64)) // page
        if tracked.gap:
            own[tracked.gap.start // page : tracked.gap.stop // page] = -1
        for target in targets:
            if not len(places := np.flatnonzero(own == target)):
                raise TargetFault("stray-page", f"a page of request {name} landed where that request holds none")
            start = int(places[0]) * page
            self.emit(events.Moved("prefill", name, "pd", True, "kv", start, min(start + page, length)))

    def _on_failure(self, bootstrap_room: int) -> None:
        """Whatever else is sent before the probe fails too."""
        if self._lost and bootstrap_room not in self._lost:
            self.emit(events.Moved("prefill", self.node.deployment.by_number[bootstrap_room].id, "pd", False))


PROBE = Handoffs
