"""One LightLLM worker as a session: the HTTP server's and the router's part, and hooks that turn calls into events."""

import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

from hybridcheck.execution.trace import Plan
from hybridcheck.targets.declarations import declarations
from hybridcheck.targets.lightllm.audit import Prefixes, audit
from hybridcheck.targets.lightllm.checkout import Checkout, get, spelling
from hybridcheck.targets.lightllm.deployment import Deployment
from hybridcheck.targets.toolkit.cpu_torch import TimedEvent
from hybridcheck.targets.toolkit.hooks import after
from hybridcheck.targets.toolkit.session import EventQueue
from hybridcheck.targets.toolkit.witness import Components
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Hits, Reason, Request, Role, Tier

ID_STRIDE = 8  # LightLLM keeps the IDs in between for the other samples of a request


@dataclass(eq=False)
class TrackedRequest:
    request: Request
    number: int
    pd_params: bytes | None = None
    shm: Any = None  # LightLLM's `Req`, once there is a free one
    infer: Any = None  # its `InferReq`, once admitted
    is_aborted: bool = False
    is_retired: bool = False
    is_receiving: bool = False
    has_lost_page: bool = False
    num_emitted: int = 0


class Worker(EventQueue):
    def __init__(self, checkout: Checkout, plan: Plan, role: Role) -> None:
        super().__init__()
        self.events += declarations(plan.config, role)
        self.checkout, self.plan, self.role = checkout, plan, role
        self.requests: dict[str, TrackedRequest] = {}
        self._numbers = {name: ID_STRIDE * index for index, name in enumerate(plan.requests, 1)}
        self._names = {number: name for name, number in self._numbers.items()}
        self._prefixes: Prefixes = {}
        self._ran: list[tuple[TrackedRequest, int, int, tuple[int, bool]]] = []
        self._offloads: list[Any] = []

        self.deployment = deployment = Deployment(checkout, plan, role, self._on_forward)
        backend = deployment.backend
        backend._try_read_new_reqs = self._admit
        after(backend, "_pre_handle_finished_reqs", self._on_retired)
        after(backend, "_filter_not_ready_reqs", self._on_ready)
        after(backend, "prefill", lambda *_: self._on_batch("prefill"))
        after(backend, "decode", lambda *_: self._on_batch("decode"))
        after(deployment.context, "free_a_req_mem", self._on_released)
        if deployment.host:
            after(deployment.host_module, "update_cpu_cache_task_states", self._on_offloads_checked)

    def submit(self, request: Request, pd_params: bytes | None = None) -> None:
        self.deployment.enter()
        self.requests[request.id] = TrackedRequest(request, self._numbers[request.id], pd_params)
        self._receive()

    def abort(self, request_id: str) -> None:
        if tracked := self.requests.get(request_id):
            tracked.is_aborted = True

    def pause(self, request_id: str) -> None:
        # A prefill node's router admits only what fits, so no request is ever paused there.
        tracked = self.requests.get(request_id)
        if tracked and tracked.infer and self.role != "prefill" and not (tracked.is_aborted or tracked.is_receiving):
            tracked.infer.wait_pause = not (
                tracked.infer.paused or tracked.infer.finish_status.is_finished() or tracked.has_lost_page
            )

    def evict(self, tier: Tier) -> None:
        self.deployment.enter()
        if tier == "device":  # `flush_cache` asserts that nothing is held, so ask for all that can be had
            self.deployment.tree.free_radix_cache_to_get_enough_token(self.deployment.context.get_can_alloc_token_num())
        elif tier == "host" and self.deployment.host:  # LightLLM has no flush, so take every page and hand it back
            client = self.deployment.host.cpu_cache_client
            client.recycle_pages(client.allocate_pages(list(range(1, client.page_num + 1)), False)[0])
        self.events.append(events.Flushed(self.role, tier))

    def damage_storage(self, bit: int) -> None:
        """There is no storage tier."""

    def step(self) -> None:
        self.deployment.enter()
        request_class = self.checkout.infer_batch.InferReq
        name = spelling(request_class, "_linear_match_radix_cache")
        match = getattr(request_class, name)

        def match_and_tell(infer: Any) -> None:
            match(infer)
            self._on_matched(infer)

        with mock.patch.object(request_class, name, match_and_tell):
            self.deployment.run_one_pass()
        self._time_offloads()

    def is_idle(self) -> bool:
        return not self.requests

    def audit(self) -> None:
        self.deployment.enter()
        live = {name: tracked.infer for name, tracked in self.requests.items() if tracked.infer}
        pins = [
            page
            for tracked in self.requests.values()
            if tracked.shm and not tracked.infer
            for page in self._host_pages(tracked)
        ]
        self.events.append(audit(self.deployment, self.role, live, pins, self._prefixes))

    def show_state(self, tracked: TrackedRequest) -> None:
        cells = self.deployment.model.cells(tracked.infer.req_idx, 0, tracked.infer.cur_kv_len)
        self.events.append(events.Cells(self.role, tracked.request.id, "resumed", tracked.infer.cur_kv_len, cells))

    def emit_tokens(self, tracked: TrackedRequest) -> None:
        tokens = tracked.infer.get_input_token_ids()[len(tracked.request.prompt) + tracked.num_emitted :].tolist()
        if tokens and self.role != "prefill":
            self.events.append(events.Emitted(self.role, tracked.request.id, tokens))
        tracked.num_emitted += len(tokens)

    def tracked(self, number: int) -> TrackedRequest:
        return self.requests[self._names[number]]

    def _receive(self) -> None:
        """The HTTP server's part: a shared `Req` for each request while there are any, then the host tier's match."""
        manager = self.deployment.shm_requests
        for tracked in [tracked for tracked in self.requests.values() if not tracked.shm]:
            if (index := manager.alloc_req_index()) is None:
                return
            tracked.shm = manager.get_req_obj_by_index(index)
            sampling = self.checkout.module("server.core.objs").SamplingParams()
            sampling.init(None, do_sample=False, ignore_eos=True, max_new_tokens=tracked.request.max_new_tokens)
            if tracked.pd_params:
                sampling.pd_kv_trans_params.set(tracked.pd_params)
            tracked.shm.init(
                tracked.number, tracked.request.prompt.tolist(), sampling, None, self.plan.config.chunked_prefill_size
            )
            for page, key in enumerate(get(tracked.shm, "linear_att_token_hash_list").get_all(), 1):
                self._prefixes.setdefault(key, (tracked.request.id, page * self.plan.config.page_tokens))
            manager.put_back_req_obj(tracked.shm)
            found = 0
            if host := self.deployment.host:
                group = SimpleNamespace(shm_req_indexes=[index], group_req_id=tracked.number)
                host._handle_group_req_multi_cache_match(group, time.time())
                found = [0, *tracked.shm.token_hash_page_len_list.get_all()][len(self._host_pages(tracked))]
            self.events.append(events.Arrived(self.role, tracked.request.id, found))

    def _admit(self) -> None:
        """The router's part. Like it, this admits only prompts that fit together, so output is what causes pauses."""
        for tracked in [tracked for tracked in self.requests.values() if tracked.is_aborted]:
            if tracked.infer:
                tracked.infer.infer_aborted = True
            else:
                if pages := self._host_pages(tracked) if tracked.shm else []:
                    self.deployment.host.cpu_cache_client.deref_pages(pages)
                self._finish(tracked, "abort", Hits())
        self._receive()

        room = self.plan.config.device_tokens - sum(
            tracked.infer.get_cur_total_len() for tracked in self.requests.values() if tracked.infer
        )
        batch = []
        for tracked in [tracked for tracked in self.requests.values() if tracked.shm and not tracked.infer]:
            if (room := room - len(tracked.request.prompt)) <= 0:
                break
            batch.append(tracked)
        if not batch:
            return
        no_media = self.checkout.module("server.multimodal_params").MultimodalParams
        self.deployment.backend._init_reqs(
            [(tracked.number, tracked.shm.index_in_shm_mem, no_media(), 0) for tracked in batch]
        )
        for tracked in batch:
            tracked.is_receiving = self.role == "decode" and tracked.infer.cur_kv_len == len(tracked.request.prompt)
            if tracked.is_receiving:
                self.events.append(events.Reserved(self.role, tracked.request.id))
                continue
            if self.role != "decode":
                self.events.append(events.Loaded(self.role, tracked.request.id, tracked.infer.cur_kv_len))
            self.show_state(tracked)

    def _host_pages(self, tracked: TrackedRequest) -> list[int]:
        return list(tracked.shm.cpu_cache_match_page_indexes.get_all()) if self.deployment.host else []

    def _on_matched(self, infer: Any) -> None:
        tracked = self.tracked(infer.req_id)
        is_resuming, tracked.infer = tracked.infer is not None, infer
        self.events.append(events.Matched(self.role, tracked.request.id, infer.cur_kv_len))
        if is_resuming:
            self.show_state(tracked)

    def _on_forward(self, row: int, start: int, end: int, cells: Components) -> None:
        tracked = next(tracked for tracked in self.requests.values() if tracked.infer and tracked.infer.req_idx == row)
        self._ran.append((tracked, start, end, _checkpoints(tracked)))
        self.events.append(events.Cells(self.role, tracked.request.id, "written", end, cells))

    def _on_batch(self, phase: Any) -> None:
        ran, self._ran = self._ran, []
        chunks = []
        for tracked, start, end, (num_big, had_small) in ran:
            now_big, has_small = _checkpoints(tracked)
            taken: Any = "big" if now_big > num_big else "small" if has_small > had_small else None
            chunks.append(Chunk(tracked.request.id, start, end, end - start, taken))
        self.events.append(events.Ran(self.role, phase, chunks))
        for tracked, *_ in ran:
            self.emit_tokens(tracked)

    def _on_ready(self, ready: list[Any], *_: object) -> None:
        for tracked in (self.tracked(infer.req_id) for infer in ready):
            if self.role == "decode" and tracked.has_lost_page:
                self.events.append(events.Discarded(self.role, tracked.request.id))

    def _on_retired(self, _: None, finished: list[Any]) -> None:
        for tracked in (self.tracked(infer.req_id) for infer in finished):
            if not tracked.is_retired:
                tracked.is_retired = True
                self.events.append(events.Retired(self.role, tracked.request.id))

    def _on_released(self, _: None, free_slots: object, infer: Any) -> None:
        tracked = self.tracked(infer.req_id)
        if not tracked.is_retired:
            self.events.append(events.Paused(self.role, tracked.request.id))
            return
        is_complete = infer.finish_status.get_finish_reason() == "length"
        reason: Reason = "length" if is_complete else "abort" if tracked.is_aborted else "error"
        self._finish(
            tracked,
            reason,
            Hits(tracked.shm.prompt_cache_len, tracked.shm.cpu_prompt_cache_len, tracked.shm.disk_prompt_cache_len),
        )

    def _finish(self, tracked: TrackedRequest, reason: Reason, hits: Hits) -> None:
        if tracked.shm:
            self.deployment.shm_requests.release_req_index(tracked.shm.index_in_shm_mem)
        del self.requests[tracked.request.id]
        self.events.append(events.Finished(self.role, tracked.request.id, reason, hits))

    def _time_offloads(self) -> None:
        self._offloads = list(self.deployment.host_module.cpu_cache_handle_queue) if self.deployment.host else []
        for task in self._offloads:
            if isinstance(task.sync_event, TimedEvent):
                task.sync_event.steps_left -= 1
            else:
                delays = self.tracked(task.req_obj.req_id).request.delay.get("offload") or (0,)
                task.sync_event = TimedEvent(delays[0])

    def _on_offloads_checked(self, _: None) -> None:
        client = self.deployment.host.cpu_cache_client
        for task in self._offloads:
            pages = [page for page in task.page_indexes.tolist() if page >= 0]
            if not pages or not task.req_obj.cpu_cache_task_status.is_finished():
                continue
            name = self._names[task.req_obj.req_id]
            for page, was_ready in zip(pages, task.page_readies.tolist(), strict=False):
                if self.plan.with_pages and not was_ready:
                    end = self._prefixes[client.page_items.get_item_by_index(page).hash_key][1]
                    content = client.cpu_kv_cache_tensor[page].numpy().tobytes()
                    self.events.append(events.Stored(self.role, name, "host", end, content))
            self.events.append(events.Moved(self.role, name, "offload", True))


def _checkpoints(tracked: TrackedRequest) -> tuple[int, bool]:
    small = get(tracked.infer, "tail_linear_att_small_page_buffer_id")
    return len(get(tracked.infer, "linear_att_len_to_big_page_id")), small is not None
