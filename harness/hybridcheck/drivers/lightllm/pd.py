"""LightLLM's prefill and decode servers as one session. This file plays the PD master and the wire."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hybridcheck.core.errors import Undrivable
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.worker import Worker
from hybridcheck.execution.trace import Plan
from hybridcheck.simulator.concurrency import Queue
from hybridcheck.simulator.threads import world
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference.events import Event, Moved, Request, Role, Tier


class Pair:
    def __init__(self, checkout: Checkout, plan: Plan, extra_slots: dict[Role, int]) -> None:
        self._transfers, self._reports, self._num_sent = Transfers(), Queue(), Counter[int]()
        # Pages queue for a few buffers. Unless the case delays some, that queue too is gone by the next step.
        self._is_slow = any(any(request.delay.get("pd", ())) for request in plan.requests.values())
        self._writing: Any = None  # the task whose page the transporter is about to send
        callbacks = {"agents": {}, "watch_reports": self._watch, "writing": self._on_write, "send_page": self._send}
        self.prefill = Worker(checkout, plan, "prefill", extra_slots["prefill"], callbacks)
        self.decode = Worker(checkout, plan, "decode", extra_slots["decode"], callbacks)
        self._workers = self.prefill, self.decode

    def submit(self, request: Request) -> None:
        self.decode.submit(request)

    def abort(self, request_id: str) -> None:
        for worker in self._workers:
            worker.abort(request_id)

    def pause(self, request_id: str) -> None:
        for worker in self._workers:
            worker.pause(request_id)

    def evict(self, tier: Tier) -> None:
        for worker in self._workers:
            worker.evict(tier)

    def damage_storage(self, bit: int) -> None:
        self.prefill.damage_storage(bit)

    def step(self) -> None:
        self._move_pages()
        while self._transfers.in_flight and not self._is_slow:
            self._move_pages()
        self.decode.step()
        while not self._reports.empty():
            report = self._reports.get()
            tracked = self.decode.requests[report.group_request_id]
            if tracked.is_receiving and not tracked.is_aborted:  # or the prefill server has nothing to add
                self.prefill.submit(replace(tracked.request, max_new_tokens=1), report.pd_kv_trans_params)
        self.prefill.step()
        # Time passes only while nothing else does, so no page times out that could still come.
        is_busy = self._transfers.in_flight or self.decode.events or self.prefill.events or self.prefill.is_copying()
        if not is_busy and (self.prefill.requests or any(each.is_receiving for each in self.decode.requests.values())):
            world.now_seconds += 1
            for process in (*self.prefill.node.helpers, *self.decode.node.helpers):
                process.stir()

    def is_idle(self) -> bool:
        return self.prefill.is_idle() and self.decode.is_idle()

    def audit(self) -> None:
        for worker in self._workers:
            worker.audit()

    def show_cache(self) -> None:
        for worker in self._workers:
            worker.show_cache()

    def take_events(self) -> list[Event]:
        return self.prefill.take_events() + self.decode.take_events()

    def _move_pages(self) -> None:
        self._transfers.step()
        for worker in self._workers:
            worker.node.helpers[0].stir()  # which waits for the ranks to take its last news
        world.settle()

    def _watch(self, *arguments: object, **keywords: object) -> None:
        self._reports = next(each for each in (*arguments, *keywords.values()) if isinstance(each, Queue))

    def _on_write(self, transporter: object, task: Any, *more: object) -> None:
        self._writing = task

    def _send(self, end: Callable[[bool], bool]) -> None:
        task, self._writing = self._writing, None
        if task is None:
            raise Undrivable("it starts a write that is not the one write of a page's task", part="pd")
        request = self.prefill.requests[task.request_id].request
        page = "kv" if task.page_kind == "kv" else "linear_att_state", int(task.start_kv_index), int(task.end_kv_index)

        def land(ok: bool) -> None:
            if end(ok):
                self.decode.tell(Moved("decode", request.id, "pd", ok, *page))

        self._transfers.start(request, "pd", land, self._num_sent[task.request_id])
        self._num_sent[task.request_id] += 1
