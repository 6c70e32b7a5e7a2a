"""One LightLLM worker as a session: the HTTP server's and the router's part, and hooks that turn calls into events."""

import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

from hybridcheck.targets.guest_witness import Components
from hybridcheck.targets.lightllm import books
from hybridcheck.targets.lightllm.checkout import Checkout, get, spelling
from hybridcheck.targets.lightllm.deployment import Deployment, after
from hybridcheck.trace import Plan
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Event, Hits, Reason, Request, Role, Tier

ID_STRIDE = 8  # LightLLM keeps the IDs in between for the other samples of a request


@dataclass(eq=False)
class Job:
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


@dataclass
class Countdown:
    """The CUDA event of an offload."""

    steps_left: int

    def query(self) -> bool:
        return self.steps_left <= 0


class Worker:
    def __init__(self, checkout: Checkout, plan: Plan, role: Role) -> None:
        self.checkout, self.plan, self.role = checkout, plan, role
        self.jobs: dict[str, Job] = {}
        self.events: list[Event] = []
        self._numbers = {name: ID_STRIDE * index for index, name in enumerate(plan.requests, 1)}
        self._names = {number: name for name, number in self._numbers.items()}
        self._prefixes: books.Prefixes = {}
        self._ran: list[tuple[Job, int, int, tuple[int, bool]]] = []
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
        self.jobs[request.id] = Job(request, self._numbers[request.id], pd_params)
        self._receive()

    def abort(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            job.is_aborted = True

    def pause(self, request_id: str) -> None:
        # A prefill node's router admits only what fits, so no request is ever paused there.
        job = self.jobs.get(request_id)
        if job and job.infer and self.role != "prefill" and not (job.is_aborted or job.is_receiving):
            job.infer.wait_pause = not (job.infer.paused or job.infer.finish_status.is_finished() or job.has_lost_page)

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
        return not self.jobs

    def audit(self) -> None:
        self.deployment.enter()
        live = {name: job.infer for name, job in self.jobs.items() if job.infer}
        pins = [page for job in self.jobs.values() if job.shm and not job.infer for page in self._host_pages(job)]
        self.events.append(books.audit(self.deployment, self.role, live, pins, self._prefixes))

    def take_events(self) -> list[Event]:
        taken, self.events = self.events, []
        return taken

    def show_state(self, job: Job) -> None:
        cells = self.deployment.model.cells(job.infer.req_idx, 0, job.infer.cur_kv_len)
        self.events.append(events.Cells(self.role, job.request.id, "resumed", job.infer.cur_kv_len, cells))

    def emit_tokens(self, job: Job) -> None:
        tokens = job.infer.get_input_token_ids()[len(job.request.prompt) + job.num_emitted :].tolist()
        if tokens and self.role != "prefill":
            self.events.append(events.Emitted(self.role, job.request.id, tokens))
        job.num_emitted += len(tokens)

    def job_of(self, number: int) -> Job:
        return self.jobs[self._names[number]]

    def _receive(self) -> None:
        """The HTTP server's part: a shared `Req` for each request while there are any, then the host tier's match."""
        manager = self.deployment.shm_requests
        for job in [job for job in self.jobs.values() if not job.shm]:
            if (index := manager.alloc_req_index()) is None:
                return
            job.shm = manager.get_req_obj_by_index(index)
            sampling = self.checkout.module("server.core.objs").SamplingParams()
            sampling.init(None, do_sample=False, ignore_eos=True, max_new_tokens=job.request.max_new_tokens)
            if job.pd_params:
                sampling.pd_kv_trans_params.set(job.pd_params)
            job.shm.init(job.number, job.request.prompt.tolist(), sampling, None, self.plan.config.chunked_prefill_size)
            for page, key in enumerate(get(job.shm, "linear_att_token_hash_list").get_all(), 1):
                self._prefixes.setdefault(key, (job.request.id, page * self.plan.config.page_tokens))
            manager.put_back_req_obj(job.shm)
            found = 0
            if host := self.deployment.host:
                group = SimpleNamespace(shm_req_indexes=[index], group_req_id=job.number)
                host._handle_group_req_multi_cache_match(group, time.time())
                found = [0, *job.shm.token_hash_page_len_list.get_all()][len(self._host_pages(job))]
            self.events.append(events.Arrived(self.role, job.request.id, found))

    def _admit(self) -> None:
        """The router's part. Like it, this admits only prompts that fit together, so output is what causes pauses."""
        for job in [job for job in self.jobs.values() if job.is_aborted]:
            if job.infer:
                job.infer.infer_aborted = True
            else:
                if pages := self._host_pages(job) if job.shm else []:
                    self.deployment.host.cpu_cache_client.deref_pages(pages)
                self._finish(job, "abort", Hits())
        self._receive()

        room = self.plan.config.device_tokens - sum(
            job.infer.get_cur_total_len() for job in self.jobs.values() if job.infer
        )
        batch = []
        for job in [job for job in self.jobs.values() if job.shm and not job.infer]:
            if (room := room - len(job.request.prompt)) <= 0:
                break
            batch.append(job)
        if not batch:
            return
        no_media = self.checkout.module("server.multimodal_params").MultimodalParams
        self.deployment.backend._init_reqs([(job.number, job.shm.index_in_shm_mem, no_media(), 0) for job in batch])
        for job in batch:
            job.is_receiving = self.role == "decode" and job.infer.cur_kv_len == len(job.request.prompt)
            if job.is_receiving:
                self.events.append(events.Reserved(self.role, job.request.id))
                continue
            if self.role != "decode":
                self.events.append(events.Loaded(self.role, job.request.id, job.infer.cur_kv_len))
            self.show_state(job)

    def _host_pages(self, job: Job) -> list[int]:
        return list(job.shm.cpu_cache_match_page_indexes.get_all()) if self.deployment.host else []

    def _on_matched(self, infer: Any) -> None:
        job = self.job_of(infer.req_id)
        is_resuming, job.infer = job.infer is not None, infer
        self.events.append(events.Matched(self.role, job.request.id, infer.cur_kv_len))
        if is_resuming:
            self.show_state(job)

    def _on_forward(self, row: int, start: int, end: int, cells: Components) -> None:
        job = next(job for job in self.jobs.values() if job.infer and job.infer.req_idx == row)
        self._ran.append((job, start, end, _checkpoints(job)))
        self.events.append(events.Cells(self.role, job.request.id, "written", end, cells))

    def _on_batch(self, phase: Any) -> None:
        ran, self._ran = self._ran, []
        chunks = []
        for job, start, end, (num_big, had_small) in ran:
            now_big, has_small = _checkpoints(job)
            taken: Any = "big" if now_big > num_big else "small" if has_small > had_small else None
            chunks.append(Chunk(job.request.id, start, end, end - start, taken))
        self.events.append(events.Ran(self.role, phase, chunks))
        for job, *_ in ran:
            self.emit_tokens(job)

    def _on_ready(self, ready: list[Any], *_: object) -> None:
        for job in (self.job_of(infer.req_id) for infer in ready):
            if self.role == "decode" and job.has_lost_page:
                self.events.append(events.Discarded(self.role, job.request.id))

    def _on_retired(self, _: None, finished: list[Any]) -> None:
        for job in (self.job_of(infer.req_id) for infer in finished):
            if not job.is_retired:
                job.is_retired = True
                self.events.append(events.Retired(self.role, job.request.id))

    def _on_released(self, _: None, free_slots: object, infer: Any) -> None:
        job = self.job_of(infer.req_id)
        if not job.is_retired:
            self.events.append(events.Paused(self.role, job.request.id))
            return
        is_complete = infer.finish_status.get_finish_reason() == "length"
        reason: Reason = "length" if is_complete else "abort" if job.is_aborted else "error"
        self._finish(
            job, reason, Hits(job.shm.prompt_cache_len, job.shm.cpu_prompt_cache_len, job.shm.disk_prompt_cache_len)
        )

    def _finish(self, job: Job, reason: Reason, hits: Hits) -> None:
        if job.shm:
            self.deployment.shm_requests.release_req_index(job.shm.index_in_shm_mem)
        del self.jobs[job.request.id]
        self.events.append(events.Finished(self.role, job.request.id, reason, hits))

    def _time_offloads(self) -> None:
        self._offloads = list(self.deployment.host_module.cpu_cache_handle_queue) if self.deployment.host else []
        for task in self._offloads:
            if isinstance(task.sync_event, Countdown):
                task.sync_event.steps_left -= 1
            else:
                task.sync_event = Countdown((self.job_of(task.req_obj.req_id).request.delay.get("offload") or (0,))[0])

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


def _checkpoints(job: Job) -> tuple[int, bool]:
    small = get(job.infer, "tail_linear_att_small_page_buffer_id")
    return len(get(job.infer, "linear_att_len_to_big_page_id")), small is not None
