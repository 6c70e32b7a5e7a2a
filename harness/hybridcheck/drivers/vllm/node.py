"""One vLLM engine core: its front end's part, and hooks that turn its scheduler's decisions into events."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.vllm.audit import Auditor, block_ids
from hybridcheck.drivers.vllm.executor import LateExecutor, Step
from hybridcheck.drivers.vllm.hazards import UNSCHEDULED, Hazards
from hybridcheck.drivers.vllm.host import HostContents
from hybridcheck.drivers.vllm.layout import Layout
from hybridcheck.drivers.vllm.options import engine_config, engine_options
from hybridcheck.drivers.vllm.recorder import Recorder
from hybridcheck.drivers.vllm.requests import Tracked
from hybridcheck.drivers.vllm.retention import retention
from hybridcheck.drivers.vllm.source import their
from hybridcheck.session.hooks import after, around, before
from hybridcheck.session.wants import cause_of
from hybridcheck_reference import events
from hybridcheck_reference.config import MAX_TOKENS
from hybridcheck_reference.events import Event, Hits, Request, Role, Tier

if TYPE_CHECKING:
    from hybridcheck.drivers.vllm.deployment import Deployment

ROUTINE = (events.Cells, events.Emitted, events.Ran)
BLOCKS_PER_CHANGE = 64  # a large pool is audited less often, and always when it comes to rest


class Node:
    def __init__(self, deployment: "Deployment", role: Role) -> None:
        self.deployment, self.role, self.layout = deployment, role, deployment.layout
        self.known: dict[str, Tracked] = {}  # by vLLM's id
        self.live: dict[str, Tracked] = {}
        self.recorder = Recorder(self.layout, role, self.known, self.tell)
        self._matched: dict[str, int] = {}  # in the step that is being scheduled
        self._served: set[str] = set()  # with blocks, in that step
        self.hazards = Hazards()
        self._victims: set[str] = set()
        self._connector: Any = None  # the worker's, which vLLM keeps in a global
        self._num_changes = MAX_TOKENS  # since the last audit

        has_host = deployment.plan.with_entries and not self.layout.config.kv_connector
        self.host = HostContents(self) if has_host else None
        max_model_len = self._start_unless_refused()
        self.scheduler: Any = self.core.scheduler
        self.runner.forward.watcher = self.recorder
        self.recorder.groups = self.executor.groups
        self.auditor = Auditor(self)
        around(self.scheduler.kv_cache_manager, "allocate_slots", self._allocate)
        before(self.scheduler, "_preempt_request", self._on_preempted)
        pool = self.scheduler.kv_cache_manager.block_pool
        after(pool, "get_new_blocks", lambda blocks, *_: self.hazards.renew(block_ids(blocks)))
        around(self.scheduler, "_update_waiting_for_remote_kv", self._on_arrival)
        deployment.events += retention(self.layout, role, max_model_len)

    def _start_unless_refused(self) -> int:
        """An error is a refusal of the user's options only if vLLM starts without them."""
        config = self.layout.config
        plain = replace(config, kv_connector=None, kv_connector_extra_config={}, num_gpu_blocks_override=None)
        try:
            return self._start(self.layout)
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            # Earlier releases assert against sizes that 0.35 takes.
            if not (isinstance(error, AssertionError) and self.deployment.source.names.is_old):
                if plain == config:
                    raise
                self._start(Layout(plain))
                self.close()
            raise Undrivable(f"vLLM refuses this config: {cause_of(error, 'vllm')}", part="options") from None

    def _start(self, layout: Layout) -> int:
        """Returns the longest request that the engine takes."""

        def make_executor(config: Any) -> LateExecutor:
            self.runner = self.deployment.runner_class(layout, config)
            self.executor = LateExecutor(self.runner, self.on_submit, self._run)
            return self.executor

        requests, has_runner = self.deployment.plan.requests.values(), self.deployment.has_runner
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        options = engine_options(layout, self.role, longest, len(requests), has_runner)
        options["scheduling_policy"] = "priority" if any(request.priority for request in requests) else "fcfs"
        try:
            self.core = their.EngineCore(engine_config(layout, options, has_runner), make_executor, False)
        finally:
            self._connector = self.deployment.swap_connector(None)
        return int(options["max_model_len"])

    def close(self) -> None:
        for connector in filter(None, [self._connector, self.core.scheduler.connector]):
            connector.shutdown()

    def tell(self, event: Event) -> None:
        self.deployment.events.append(event)
        self._num_changes += not isinstance(event, ROUTINE)

    def tell_in_turn(self, event: Event) -> None:
        """The scheduler is ahead of the steps in flight, and events are in the order in which memory sees them."""
        self.executor.then(partial(self.tell, event))

    def submit(self, request: Request, max_tokens: int, transfer: dict[str, Any] | None = None) -> None:
        tracked = Tracked(request, self.deployment.numbers[request.id])
        self.known[tracked.rid] = self.live[tracked.rid] = tracked
        self.tell(events.Arrived(self.role, request.id))
        self.core.add_request(tracked.make(self.core.request_block_hasher, max_tokens, transfer))

    def abort(self, rid: str) -> None:
        if (tracked := self.live.get(rid)) and not tracked.ending:
            tracked.ending = "abort"
            self.core.abort_requests([rid])
            self.on_ending(tracked, None)
            self._finish_ended()

    def pause(self, rid: str) -> None:
        """It is refused its next blocks, so vLLM preempts as it would in a full pool, until it comes to this one."""
        if (tracked := self.live.get(rid)) and tracked.is_running:
            self._victims.add(rid)

    def flush(self) -> None:
        """vLLM preempts all, and then raises if a transfer or a step in flight still holds a block."""
        try:
            self.core.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError as error:
            if not (self.scheduler.connector and "reset" in str(error)):
                raise
        self.evict("device")

    def evict(self, tier: Tier) -> None:
        """Its own reset is for an engine that holds no block."""
        if tier == "device" and not self.core.reset_prefix_cache():
            if self.is_idle():
                raise TargetFault("reset-refused", "no request is left, and the prefix cache cannot be reset")
            pool = self.scheduler.kv_cache_manager.block_pool
            unheld = (*pool.free_block_queue.get_all_free_blocks(), *self.auditor.deferred())
            pool.evict_blocks({block.block_id for block in unheld})
        elif tier == "host" and (not self.scheduler.reset_connector_cache() or self.layout.config.kv_connector):
            return  # a connector that has no reset passes for one that has done it
        if tier == "host" and self.host:
            self.host.clear()
        self.executor.catch_up()  # the checks ask in which step of the schedule a flush came
        self.tell(events.Flushed(self.role, tier))

    def step(self) -> None:
        if not (self.scheduler.has_requests() or self.core.batch_queue):
            return
        outputs, has_run = self.core.step_fn()
        self.core.post_step(has_run)
        for output in (output for group in (outputs or {}).values() for output in group.outputs):
            self._on_output(output)
        self._finish_ended()
        self._num_changes += self.is_idle()

    def is_idle(self) -> bool:
        return not (self.live or self.scheduler.has_requests() or self.core.batch_queue)

    def audit(self) -> None:
        """A wrong count stays wrong, so a pool is gone through only after other events than forward passes."""
        num_blocks = len(self.scheduler.kv_cache_manager.block_pool.blocks)
        is_due = self._num_changes * BLOCKS_PER_CHANGE >= num_blocks or (self._num_changes and self.is_idle())
        if is_due or self.deployment.plan.with_contents:
            self.deployment.events.append(self.auditor.audit())
            self._num_changes = 0

    def on_submit(self, step: Step) -> None:
        step.matched, self._matched, self._served = self._matched, {}, set()
        self.hazards.follow(step.scheduled, step.connectors)
        for rid in step.scheduled.num_scheduled_tokens:
            if not (tracked := self.live.get(rid)) or tracked.ending:
                raise TargetFault("ended-request", "it schedules a request that has ended")
            step.held[rid] = self.auditor.blocks_of(rid)
            step.hazards[rid] = [self.hazards.of(block_ids(own)) for own in step.held[rid]]
            if not tracked.is_running:
                tracked.is_running, step.tokens[rid] = True, [*tracked.theirs.all_token_ids]
        self.deployment.on_submit(self, step)

    def on_ending(self, tracked: Tracked, output: Any) -> None:
        """As its client hears of it."""

    def on_arrival(self, tracked: Tracked, arrived: int, position: int) -> None:
        """A load has ended. Where it brought the whole prompt, the last token is computed again."""
        tracked.arrived = arrived
        if position:
            self.recorder.loaded(tracked, position)

    def _run(self, step: Step) -> Any:
        self.runner.admitted = step.tokens
        self.deployment.enter(self, self._connector)
        try:
            output = self.recorder.record(step, self.runner.execute_model)
        finally:
            self.deployment.swap_connector(None)
        if any(step.transfers.values()):
            output = copy(output)  # an empty one is shared
            output.kv_connector_output = told = output.kv_connector_output or their.KVConnectorOutput()
            for name, rids in step.transfers.items():
                setattr(told, name, {*(getattr(told, name) or ()), *rids})
        return output

    def _allocate(self, real: Callable[..., Any], request: Any, *arguments: int, **keywords: Any) -> Any:
        if request.request_id in self._victims:
            return None
        is_new = not request.num_computed_tokens and request.status != their.RequestStatus.RUNNING
        blocks = real(request, *arguments, **keywords)
        if blocks is None and is_new:
            self._check_refusal(request, keywords.get("reserved_blocks", 0))
        self._served.update([request.request_id] * (blocks is not None))
        if is_new and blocks is not None:
            self._matched[request.request_id] = keywords.get("num_new_computed_tokens", [*arguments[1:], 0][0])
            tracked = self.known[request.request_id]
            tracked.num_lookups += not tracked.was_preempted
        return blocks

    def _check_refusal(self, request: Any, reserved_blocks: int) -> None:
        """This hang has a signature of its own, so that accepting it hides no other."""
        pool, parked = self.scheduler.kv_cache_manager.block_pool, getattr(self.scheduler, "_parked_reservations", {})
        if 0 < parked.get(request, 0) <= reserved_blocks and pool.get_num_free_blocks() == len(pool.blocks) - 1:
            raise TargetFault("own-reservation", "every block is free, and a request waits for its own reservation")

    def _on_preempted(self, request: Any, *more: object) -> None:
        tracked = self.known[request.request_id]
        for layer in self.layout.layers if tracked.rid in self._served else ():
            blocks = self.auditor.blocks_of(tracked.rid)[self.executor.groups[layer.name]]
            self.hazards.mark(block_ids(blocks[request.num_computed_tokens // layer.block_tokens :]), UNSCHEDULED)
        tracked.is_running, tracked.was_preempted = False, True
        self._victims.discard(tracked.rid)
        self.tell_in_turn(events.Paused(self.role, tracked.request.id))

    def _on_arrival(self, real: Callable[[Any], None], request: Any) -> None:
        arrived = request.num_computed_tokens
        real(request)
        self.executor.then(
            partial(self.on_arrival, self.known[request.request_id], arrived, request.num_computed_tokens)
        )

    def _on_output(self, output: Any) -> None:
        if not (tracked := self.live.get(output.request_id)) or tracked.ending:
            return  # the front end has forgotten it
        if output.new_token_ids and self.role != "prefill":
            self.tell(events.Emitted(self.role, tracked.request.id, [*output.new_token_ids]))
        if stats := getattr(output, "prefill_stats", None):
            tracked.reported = self._reported(tracked, stats)
        if output.finished:
            tracked.ending = str(output.finish_reason)  # type: ignore[assignment]
            self.on_ending(tracked, output)

    def _reported(self, tracked: Tracked, stats: Any) -> Hits | None:
        """vLLM counts a request again when it starts over after a failed load, and the checks go by its first start."""
        if tracked.num_lookups > 1:
            return None
        local, others = stats.num_local_cached_tokens, stats.num_external_cached_tokens
        if tracked.pulled_tokens:
            return Hits(local, others - tracked.pulled_tokens)
        # A load of the whole prompt counts the token that is redone.
        return Hits(local, others - (others > 0 and local + others == tracked.theirs.num_prompt_tokens))

    def _finish_ended(self) -> None:
        for tracked in [each for each in self.live.values() if each.ending and each.rid not in self.scheduler.requests]:
            del self.live[tracked.rid]
            self._victims.discard(tracked.rid)
            self.executor.then(partial(self._tell_finished, tracked))

    def _tell_finished(self, tracked: Tracked) -> None:
        assert tracked.ending
        self.tell(events.Finished(self.role, tracked.request.id, tracked.ending, tracked.reported or tracked.hits))
