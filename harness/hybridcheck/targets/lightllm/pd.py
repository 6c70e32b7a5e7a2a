"""LightLLM's prefill and decode backends as one session. This file plays the PD master and the transport."""

import pickle
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

from hybridcheck.execution.trace import Plan
from hybridcheck.targets.lightllm.checkout import PAGE_KINDS, Checkout
from hybridcheck.targets.lightllm.worker import TrackedRequest, Worker
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference.events import Event, Moved, Received, Request, Tier

# The state page must fit in one KV page's buffer, which a tiny page size alone would not allow.
MIN_BUFFER_TOKENS = 64


def _key(task: Any) -> tuple[str, int, int]:
    return task.page_kind, task.start_kv_index, task.end_kv_index


@dataclass
class Handoff:
    tracked: TrackedRequest  # on the decode worker
    awaited: dict[tuple[str, int, int], Any] = field(default_factory=dict)
    num_sent: int = 0


class Pair:
    def __init__(self, checkout: Checkout, plan: Plan) -> None:
        self._structs = checkout.module("server.pd_io_struct")
        self.prefill, self.decode = self._workers = Worker(checkout, plan, "prefill"), Worker(checkout, plan, "decode")
        for worker in self._workers:
            worker.deployment.enter()
            memory = worker.deployment.model.mem_manager
            memory.alloc_paged_kv_move_buffer(1, max(plan.config.pd_kv_page_size, MIN_BUFFER_TOKENS))
        self._transfers = Transfers()
        self._handoffs: dict[int, Handoff] = {}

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
        """There is no storage tier."""

    def step(self) -> None:
        self._transfers.step()
        self._conclude_handoffs()
        self.decode.step()
        for group in _drain(self.decode):
            if isinstance(group, self._structs.PDChunckedTransTaskGroup):
                self._open_handoff(group.task_list)
        self.prefill.step()
        for task in _drain(self.prefill):
            handoff = self._handoffs[task.request_id]
            self._transfers.start(handoff.tracked.request, "pd", partial(self._land, handoff, task), handoff.num_sent)
            handoff.num_sent += 1

    def is_idle(self) -> bool:
        return self.prefill.is_idle() and self.decode.is_idle()

    def audit(self) -> None:
        for worker in self._workers:
            worker.audit()

    def take_events(self) -> list[Event]:
        return self.prefill.take_events() + self.decode.take_events()

    def _open_handoff(self, tasks: list[Any]) -> None:
        first, tracked = tasks[0], self.decode.tracked(tasks[0].request_id)
        if not first.need_transfer_page():  # the prefill worker would have nothing to add
            self._settle(self.decode, first, ok=True)
            return
        self._handoffs[tracked.number] = Handoff(tracked, {_key(task): task for task in tasks})
        node = self._structs.PDDecodeNodeInfo(
            0, 0, "decode", b"", 1, b"", tracked.number, ready_kv_len=first.start_kv_index
        )
        self.prefill.submit(replace(tracked.request, max_new_tokens=1), pickle.dumps(node))

    def _land(self, handoff: Handoff, sent: Any, ok: bool) -> None:
        awaited = handoff.awaited.pop(_key(sent), None)
        if ok and awaited:
            source = _move_page(self.prefill, "write_mem_to_page_kv_move_buffer", sent)
            self.decode.deployment.model.mem_manager.kv_move_buffer.copy_(source)
            _move_page(self.decode, "read_page_kv_move_buffer_to_mem", awaited)
        self._settle(self.prefill, sent, ok and awaited is not None)
        kind = PAGE_KINDS.get(sent.page_kind, sent.page_kind)
        self.decode.events.append(Moved("decode", handoff.tracked.request.id, "pd", ok, kind, *_key(sent)[1:]))
        if awaited:
            self._settle(self.decode, sent, ok)
            if not handoff.awaited and not handoff.tracked.has_lost_page:
                self.decode.events.append(Received("decode", handoff.tracked.request.id))
                self.decode.show_state(handoff.tracked)
            handoff.tracked.is_receiving = bool(handoff.awaited)

    def _conclude_handoffs(self) -> None:
        """Pages that the prefill worker left without sending fail, as they would by timing out."""
        for number, handoff in list(self._handoffs.items()):
            if handoff.tracked.request.id not in self.prefill.requests:
                for task in self._handoffs.pop(number).awaited.values():
                    self._settle(self.decode, task, ok=False)

    def _settle(self, worker: Worker, task: Any, ok: bool) -> None:
        tracked = worker.tracked(task.request_id)
        tracked.has_lost_page |= not ok
        first_token = {name: getattr(task, name) for name in ("first_gen_token_id", "first_gen_token_logprob")}
        result = self._structs.PDChunckedTransTaskRet(task.request_id, *_key(task)[1:], has_error=not ok, **first_token)
        worker.deployment.enter()
        backend = worker.deployment.backend
        backend.shm_pd_trans_io_buffer = SimpleNamespace(read_obj=lambda: [result], sub_state=lambda: None)
        backend._read_pd_trans_io_buffer_and_update_req_status()
        worker.emit_tokens(tracked)


def _drain(worker: Worker) -> list[Any]:
    queue = worker.deployment.pd_queue
    return [queue.get() for _ in range(queue.qsize())]


def _move_page(worker: Worker, method: str, task: Any) -> Any:
    worker.deployment.enter()
    memory = worker.deployment.model.mem_manager
    getattr(memory, method)(task.mem_indexes, 0, 0, [memory], 1, page_kind=task.page_kind, req_idx=task.req_idx)
    return memory.kv_move_buffer
