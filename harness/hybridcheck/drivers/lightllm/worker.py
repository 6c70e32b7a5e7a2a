"""One LightLLM server as a session: the HTTP server's part, and hooks that turn calls into events."""

from functools import cache
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.lightllm.audit import audit, contents
from hybridcheck.drivers.lightllm.checkout import Checkout
from hybridcheck.drivers.lightllm.model import Forward
from hybridcheck.drivers.lightllm.node import Node
from hybridcheck.drivers.lightllm.requests import ID_STRIDE, Requests, Tracked
from hybridcheck.drivers.lightllm.tiers import Tiers
from hybridcheck.execution.trace import Plan
from hybridcheck.session.event_queue import EventQueue
from hybridcheck.session.hooks import after, before
from hybridcheck.simulator.threads import world
from hybridcheck.targets.declarations import declarations
from hybridcheck_reference import events
from hybridcheck_reference.events import COMPLETE, Chunk, Event, Hits, Reason, Request, Role, Tier
from hybridcheck_reference.weights import VOCAB_SIZE

PASSES_TO_RESUME = 100  # LightLLM looks at paused requests this seldom, and nothing else happens in between


class Worker(EventQueue):
    def __init__(self, checkout: Checkout, plan: Plan, role: Role, extra_slots: int, callbacks: dict[str, Any]) -> None:
        super().__init__()
        self.events += declarations(plan.config, role)
        self.plan, self.role, self.requests, self._their = plan, role, Requests(), checkout.their
        self._numbers = {name: ID_STRIDE * index for index, name in enumerate(plan.requests, 1)}
        self._admitted: list[Tracked] = []
        self._resumed: list[Tracked] = []  # their state is read once all ranks have put it in place
        self._running: list[tuple[Tracked, Forward, tuple[int, bool]]] = []
        self._ran: list[tuple[Tracked, Forward, bool]] = []
        self._num_allocated = self._audited_tree_tokens = 0
        self._has_changed, self._has_stepped = True, False  # since the last audit

        pool = {"max_total_token_num": plan.config.device_tokens + extra_slots}
        self.node = node = Node(checkout, plan, role, callbacks, pool)
        has_host = plan.config.host_pages and role != "decode"
        self.tiers = Tiers(node, role, self.requests, self.tell, plan.with_pages) if has_host else None
        node.start(self)
        if self.tiers:
            self.tiers.watch(self._retire)
        first = node.ranks[0]
        first.process.callbacks["matched"] = self._on_matched
        after(first.backend, "_init_reqs", self._on_admitted)
        after(first.backend, "_filter_not_ready_reqs", self._on_ready)
        after(first.allocator, "alloc", self._on_allocated)
        for phase in ("prefill", "decode"):
            before(first.backend, phase, self._on_batch_begun)
            after(first.backend, phase, lambda *_, phase=phase: self._on_batch(phase))
        with first.process:
            after(first.context, "free_a_req_mem", self._on_released)

    def tell(self, event: Event) -> None:
        self.events.append(event)
        self._has_changed |= not isinstance(event, events.Cells | events.Emitted | events.Ran | events.Audit)

    def submit(self, request: Request, pd_params: bytes | None = None) -> None:
        self.requests[self._numbers[request.id]] = Tracked(request, self._numbers[request.id], pd_params)
        self._serve()

    def abort(self, request_id: str) -> None:
        if not (tracked := self.requests.named(request_id)):
            return
        tracked.is_aborted = True
        if tracked.shm:
            tracked.shm.is_aborted = True
        else:
            self._finish(self.requests.pop(tracked.number))

    def pause(self, request_id: str) -> None:
        # A prefill node's router admits only what fits, so no request is ever paused there.
        tracked = self.requests.named(request_id)
        if not (tracked and tracked.infer) or self.role == "prefill" or tracked.infer.paused:
            return
        if not (tracked.is_aborted or tracked.is_receiving or tracked.has_lost_page or _reason(tracked)):
            for infer in filter(None, (rank.requests.get(tracked.number) for rank in self.node.ranks)):
                infer.wait_pause = True

    def evict(self, tier: Tier) -> None:
        for rank in self.node.ranks if tier == "device" else ():
            with rank.process:  # `flush_cache` asserts that nothing is held, so ask for all that can be had
                rank.tree.free_radix_cache_to_get_enough_token(rank.context.get_can_alloc_token_num())
        if self.tiers and tier == "host":
            self.tiers.flush()
        if self.tiers and tier == "storage":
            self.tiers.records.clear()
        self.tell(events.Flushed(self.role, tier))

    def damage_storage(self, bit: int) -> None:
        """Finding damage is the storage library's job, so all that LightLLM sees of it is a read that fails."""
        if self.tiers:
            self.tiers.records.update(dict.fromkeys(self.tiers.records))
            self.tell(events.Damaged(self.role))

    def step(self) -> None:
        if self.is_idle():
            return
        self._has_stepped = True
        if self.tiers:
            self.tiers.step()
        # Forward passes give the router nothing to do.
        if any(each.is_aborted or each.is_finished or not each.infer for each in self.requests.values()):
            self.node.route()
            self._serve()
        self.node.run_one_pass()
        for _ in range(PASSES_TO_RESUME):
            admitted = self.requests.admitted()
            if self.events or self.is_copying() or not admitted or not all(each.infer.paused for each in admitted):
                break
            self.node.run_one_pass()
        self._show_cells()
        if self.tiers:
            self.tiers.after_pass()

    def is_idle(self) -> bool:
        return not self.requests and (not self.tiers or self.tiers.is_idle())

    def is_copying(self) -> bool:
        return bool(self.tiers and self.tiers.is_copying())

    def audit(self) -> None:
        """What a forward pass alone has spoilt stays so until the next audit, which an eviction or a release brings."""
        tree_tokens = self.node.ranks[0].tree.get_tree_total_tokens_num()
        is_due = self._has_changed or tree_tokens != self._audited_tree_tokens or self.plan.with_contents
        if not (is_due or (self._has_stepped and self.is_idle())):
            return
        self._has_changed, self._has_stepped, self._audited_tree_tokens = False, False, tree_tokens
        self.tell(audit(self.node, self.tiers, self.role, self.requests))
        if self.plan.with_contents:
            self.show_cache()
            for tracked in self.requests.admitted():
                if tracked.infer.cur_kv_len and not tracked.is_receiving:
                    self._show(tracked, "held", 0, tracked.num_decodes > 0)

    def show_cache(self) -> None:
        self.events += contents(self.node, self.tiers, self.role, self.requests)

    def before_forward(self, forwards: list[Forward]) -> None:
        self._show_cells()
        by_row = {tracked.infer.req_idx: tracked for tracked in self.requests.admitted()}
        for forward in forwards:
            if not (tracked := by_row.get(forward.row)):
                raise TargetFault("batch", f"a batch has row {forward.row}, which no request holds")
            self._running.append((tracked, forward, _checkpoints(tracked)))

    def draft(self, row: int, position: int, depth: int) -> int:
        """The right token for as many drafts of this step as the case accepts."""
        tracked = next((tracked for tracked, forward, _ in self._running if forward.row == row), None)
        if not tracked or not 0 <= (index := position - len(tracked.request.prompt)) < len(tracked.request.script):
            return 0
        accept = tracked.request.accept or (depth + 1,)
        return (tracked.request.script[index] + (depth >= accept[tracked.num_decodes % len(accept)])) % VOCAB_SIZE

    def _serve(self) -> None:
        """The HTTP server's part: it takes back each `Req` that all others have let go of, and hands out free ones."""
        manager = self.node.shm_requests
        with self.node.process:
            for tracked in [each for each in self.requests.values() if each.shm and each.shm.ref_count == 1]:
                # The detokenizer's mark. It hears of a request only from the router.
                tracked.shm.can_released_mark = bool(_reason(tracked) or (tracked.is_aborted and not self.node.inbox))
                if tracked.shm.can_release():
                    if not tracked.is_finished:  # the router has dropped it from its queue
                        self._finish(tracked)
                    manager.put_back_req_obj(tracked.shm)
                    manager.release_req_index(self.requests.pop(tracked.number).shm.index_in_shm_mem)
            for tracked in [each for each in self.requests.values() if not each.shm]:
                if (index := manager.alloc_req_index()) is None:
                    break
                self._receive(tracked, int(index))

    def _receive(self, tracked: Tracked, index: int) -> None:
        their, config, request = self._their, self.node.config, tracked.request
        tracked.shm = self.node.shm_requests.get_req_obj_by_index(index)
        sampling = their.SamplingParams.from_buffer_copy(_greedy(their.SamplingParams, request.max_new_tokens))
        sampling.suggested_dp_index = config.dp - 1
        if request.stop_token is not None:
            sampling.stop_sequences.initialize([[request.stop_token]], None)
        if tracked.pd_params:
            sampling.pd_kv_trans_params.set(tracked.pd_params)
        tracked.shm.init(tracked.number, request.prompt.tolist(), sampling, None, config.chunked_prefill_size)
        for page, key in enumerate(tracked.shm.linear_att_token_hash_list.get_all(), 1):
            self.requests.prefixes.setdefault(key, (request.id, page * config.page_tokens))
        if self.tiers:  # whose pages may have hashes of their own
            keys, ends = tracked.shm.token_hash_list.get_all(), tracked.shm.token_hash_page_len_list.get_all()
            for key, end in zip(keys, ends, strict=False):
                self.requests.prefixes.setdefault(key, (request.id, end))
        message = their.GroupReqIndexes(tracked.number, their.MultimodalParams(), [index], world.now_seconds)
        if self.tiers:
            self.tiers.look_up(tracked, message)
        else:
            self.tell(events.Arrived(self.role, request.id))
            self.node.inbox.append(message)

    def _on_matched(self, _: None, infer: Any, *more: object) -> None:
        tracked = self.requests[infer.req_id]
        (self._resumed if tracked.infer else self._admitted).append(tracked)
        tracked.infer, tracked.num_decodes = infer, 0
        self.tell(events.Matched(self.role, tracked.request.id, int(infer.cur_kv_len)))

    def _on_admitted(self, *arguments: object) -> None:
        for tracked in self._admitted:
            name, position = tracked.request.id, int(tracked.infer.cur_kv_len)
            tracked.is_receiving = self.role == "decode" and position >= len(tracked.request.prompt)
            if tracked.is_receiving:
                self.tell(events.Reserved(self.role, name))
                continue
            if self.role != "decode":
                self.tell(
                    events.Loaded(
                        self.role, name, position, tracked.host_tokens if self.node.config.has_storage else None
                    )
                )
            self._resumed.append(tracked)
        self._admitted.clear()

    def _on_ready(self, ready: list[Any], *arguments: object) -> None:
        """A decode node lets a request through once its pages have all come or failed."""
        for tracked in [self.requests[infer.req_id] for infer in ready] if self.role == "decode" else ():
            if tracked.is_receiving:
                tracked.is_receiving = False
                tracked.has_lost_page = tracked.infer.cur_kv_len < len(tracked.request.prompt)
                self.tell(
                    (events.Discarded if tracked.has_lost_page else events.Received)(self.role, tracked.request.id)
                )
                self._resumed += [tracked] * (not tracked.has_lost_page)
                self._emit_tokens(tracked)

    def _on_allocated(self, slots: Any, *arguments: object) -> None:
        self._num_allocated += len(slots)

    def _on_batch_begun(self, *arguments: object) -> None:
        self._num_allocated = 0

    def _on_batch(self, phase: Any) -> None:
        running, self._running, chunks = self._running, [], []
        for tracked, forward, (num_big, had_small) in running:
            (now_big, has_small), end = _checkpoints(tracked), int(tracked.infer.cur_kv_len)
            if end > forward.end or end <= (forward.start if phase == "decode" else forward.end - 1):
                message = f"request {tracked.request.id} ran [{forward.start}, {forward.end}), and is then put at {end}"
                raise TargetFault("position", message)
            taken: Any = "big" if now_big > num_big else "small" if has_small > had_small else None
            num_slots = self._num_allocated // len(running) if phase == "decode" else end - forward.start
            chunks.append(Chunk(tracked.request.id, forward.start, end, num_slots, taken))
            self._ran.append((tracked, forward, phase == "decode"))
            tracked.num_decodes += phase == "decode"
        self._has_changed |= any(chunk.checkpoint for chunk in chunks)
        if chunks:
            self.tell(events.Ran(self.role, phase, chunks))
        for tracked, *_ in running:
            self._emit_tokens(tracked)

    def _retire(self, finished: list[Any], *more: object) -> None:
        for tracked in (self.requests[infer.req_id] for infer in finished):
            if not tracked.is_retired:
                tracked.is_retired = True
                self.tell(events.Retired(self.role, tracked.request.id))

    def _on_released(self, _: None, *arguments: Any) -> None:
        tracked = self.requests[next(each for each in arguments if isinstance(each, self._their.InferReq)).req_id]
        self._resumed = [each for each in self._resumed if each is not tracked]
        if tracked.is_retired or not tracked.infer.wait_pause:
            self._retire([tracked.infer])
            self._finish(tracked)
        else:
            self.tell(events.Paused(self.role, tracked.request.id))

    def _finish(self, tracked: Tracked) -> None:
        tracked.is_finished, shm = True, tracked.shm
        ending = next((each for each in COMPLETE if shm and _reason(tracked) == each), None)
        reason: Reason = ending or ("abort" if tracked.is_aborted else "error")
        hits = (
            Hits(shm.prompt_cache_len, shm.cpu_prompt_cache_len, shm.disk_prompt_cache_len) if tracked.infer else Hits()
        )
        self.tell(events.Finished(self.role, tracked.request.id, reason, hits))

    def _emit_tokens(self, tracked: Tracked) -> None:
        """As the detokenizer finds them. An abort or an error ends with one that no client is shown."""
        length, count = len(tracked.request.prompt), tracked.shm.candetoken_out_len
        count -= _reason(tracked) not in (None, *COMPLETE)
        tokens = tracked.shm.shm_prompt_ids.arr[length + tracked.num_emitted : length + max(0, count)].tolist()
        if tokens and self.role != "prefill":
            self.tell(events.Emitted(self.role, tracked.request.id, tokens))
        tracked.num_emitted += len(tokens)

    def _show_cells(self) -> None:
        for tracked in self._resumed:
            self._show(tracked, "resumed", 0, False)
        for tracked, forward, is_decode in self._ran:
            assert forward.logits is not None
            kept = forward.logits[: tracked.infer.cur_kv_len - forward.start]
            self._show(tracked, "written", forward.start, is_decode, logits=kept[:, None])
        self._resumed, self._ran = [], []

    def _show(self, tracked: Tracked, origin: Any, start: int, is_decode: bool, **more: Any) -> None:
        row, end = tracked.infer.req_idx, int(tracked.infer.cur_kv_len)
        kv, (conv, ssm) = self.node.pools.read_kv(row, start, end), self.node.pools.read_state(row, is_decode)
        components = {"kv": kv.swapaxes(0, 1), "conv": conv.swapaxes(0, 1), "ssm": ssm[None], **more}
        self.tell(events.Cells(self.role, tracked.request.id, origin, end, components))


@cache
def _greedy(params_class: type, num_tokens: int) -> Any:
    (params := params_class()).init(None, do_sample=False, max_new_tokens=num_tokens)
    return params


def _reason(tracked: Tracked) -> str | None:
    """Early commits have no word for a failed transfer, and call it a stop."""
    reason: str | None = tracked.shm.finish_status.get_finish_reason()
    return "error" if reason == "stop" and tracked.has_lost_page else reason


def _checkpoints(tracked: Tracked) -> tuple[int, bool]:
    infer = tracked.infer
    return len(infer.linear_att_len_to_big_page_id), infer.tail_linear_att_small_page_buffer_id is not None
