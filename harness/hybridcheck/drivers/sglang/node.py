"""One SGLang server. Its scheduler's own event loop runs as a thread, and is let through an iteration at a time."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers.io_struct import CloseSessionReqInput, GenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.server_args import PortArgs, ServerArgs

from hybridcheck.session import Node, Row, Undrivable, events
from hybridcheck.simulator import streams, zeromq
from hybridcheck.simulator.event_loop import SteppedLoop
from hybridcheck.simulator.stdlib import Event
from hybridcheck.simulator.world import Process, world

from .options import BOOTSTRAP_PORT, default_options, node_options
from .requests import Served, number_of
from .retention import retention
from .stand_ins import STORE_VARIABLE, lift_decode_radix_refusal, own_store

FOR_EVER = str(1 << 30)
MAX_WAIT_STEPS = 256


class Server(Node[Served]):
    drafter: Any = None  # a draft model that has KV, which sets this

    def __init__(self, deployment: Any, role: events.Role, has_radix: bool = True, has_tiers: bool = True) -> None:
        plan = deployment.plan
        self.options = options = node_options(plan, role, has_radix, has_tiers)
        self.has_host, self.has_radix = "hicache_ratio" in options, has_radix
        environ = {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(deployment.storage),
            STORE_VARIABLE: own_store(),
            "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": FOR_EVER,  # so that a hang is reported as one
            "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": FOR_EVER,
            "SGLANG_SWA_EVICTION_INTERVAL": str(min(128, plan.config.page_tokens)),  # its 128, for tiny pages
        }
        super().__init__(deployment, role, _process(environ))
        self.is_held: Callable[[Served], bool] = lambda tracked: False  # by the scheduler, after it has ended
        self.on_finished: Callable[[Served, events.Finished], None] = lambda tracked, event: self.emit(event)
        self.has_rested = self.is_between_iterations = True
        self.has_just_rested, self._turn = False, Event()
        try:
            with self.process:
                args = _publish(options)
        except (AssertionError, TypeError, ValueError) as error:
            # It is a refusal if SGLang takes the defaults for the same model.
            with _process(environ):
                _publish(default_options(self.config, role))
            raise Undrivable(f"SGLang refuses these options ({error})", part="options") from None
        with self.process:
            self._start(args, environ)
        self.runner = self.scheduler.tp_worker.model_runner
        self.memory = self.runner.model.memory
        if self.drafter:
            self.memory.draft_kv = self.drafter.memory
        self.attach_probes()
        world.spawn(self.scheduler.run_event_loop, self.process).is_event_loop = True
        world.settle()
        deployment.events += retention(self.config, role, options)

    def submit(self, request: events.Request) -> None:
        sampling: dict[str, Any] = {"max_new_tokens": request.max_new_tokens, "temperature": 0}
        if request.stop_token is not None:
            sampling["stop_token_ids"] = [request.stop_token]
        body: dict[str, Any] = {"input_ids": request.prompt.tolist(), "sampling_params": sampling}
        body["lora_id"] = f"adapter-{request.lora}" if request.lora else None  # the real ones are UUIDs
        if self.role != "main":
            room = self.deployment.numbers[request.id]
            body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT, "bootstrap_room": room}
        self._send(Served(request, self.deployment.numbers[request.id]), body)

    def submit_again(self, body: dict[str, Any]) -> None:
        """A decode node's own request for another prefill."""
        number = number_of(body["rid"])
        self._send(Served(self.deployment.by_number[number], number, is_rebootstrap=True, is_admitted=True), body)

    def abort(self, tracked: Served) -> None:
        tracked.is_aborted = True
        self.cancel(tracked)

    def cancel(self, tracked: Served) -> None:
        with self._front:
            self._manager.abort_request(tracked.rid)

    def close_session(self, name: str) -> None:
        with self._front:
            self._loop.start(self._manager.close_session(CloseSessionReqInput(session_id=name)))
        self.emit(events.Closed(self.role, name))

    def of(self, rid: str) -> Served:
        return self.tracked(number_of(rid))

    def run_step(self) -> None:
        """SGLang looks for leaks only in an iteration that has nothing to do."""
        was_done = self._is_done()
        self._turn.set()
        world.settle()
        self.has_rested = was_done and self._is_done()
        if self.has_rested:
            self.has_just_rested = True
            self.note_change()
            self.audit()
            self.has_just_rested = False

    def has_work(self) -> bool:
        return not (self.has_rested and self._is_done())

    def act(self, verb: str, *arguments: object) -> None:
        """An iteration may be waiting for one of its threads, and that for a copy or for the other node."""
        while not self.is_between_iterations and world.is_busy:
            world.tick()
        for _ in range(MAX_WAIT_STEPS):
            if not self.is_between_iterations:
                self.deployment.step()
        super().act(verb, *arguments)

    def audit(self) -> None:
        if self.is_between_iterations:
            super().audit()

    def before_forward(self, rows: Sequence[Row]) -> None:
        """The GPU is behind the scheduler, so other threads get in first. Each layer then waits for its load."""
        if self.has_host:
            world.give_way()
            counter = self.scheduler.tree_cache.cache_controller.layer_done_counter
            counter.wait_until(counter.num_layers - 1)
        streams.begin_kernel()
        self.finish_ended()
        super().before_forward(rows)

    def finish_ended(self) -> None:
        self._loop.settle()
        for tracked in [each for each in self.requests.values() if each.ending and not self.is_held(each)]:
            assert tracked.ending
            kind, message = tracked.ending["type"], str(tracked.ending.get("message") or "")
            reason: events.Reason = kind if kind in events.COMPLETE else "abort" if tracked.is_aborted else "error"
            if reason == "error":
                tracked.cause = tracked.cause or "-".join(re.findall("[a-z]+", message.lower())[:3])
            del self.requests[tracked.number]
            cause = tracked.cause if reason == "error" else ""
            self.on_finished(
                tracked, events.Finished(self.role, tracked.name, reason, self._hits(tracked), cause, message)
            )

    def _start(self, args: Any, environ: dict[str, str]) -> None:
        ports, self._front = PortArgs.init_new(args), _process(environ)
        if self.role == "decode" and self.config.lift_decode_radix_refusal:
            lift_decode_radix_refusal()
        if self.role == "prefill":
            self.deployment.prefill = self
        with self._front:
            runtime_context.publish(args, role="tokenizer")
            self._loop, self._manager = SteppedLoop(), TokenizerManager(args, ports)
        self.bootstrap_server = self._manager.bootstrap_server
        self.scheduler = Scheduler(args, ports)
        limits = {name: value for name, value in self.scheduler.get_init_info().items() if name.startswith("max_")}
        vars(self._manager).update(limits)  # as its launcher does
        self._inbox = zeromq.gate(ports.scheduler_input_ipc_name, self._await_turn)

    def _await_turn(self) -> None:
        """Every event loop asks for new requests once in each iteration."""
        self.finish_ended()
        self.is_between_iterations = True
        world.task.num_polls = 0
        self._turn.wait()
        self._turn.clear()
        self.is_between_iterations = False

    def _send(self, tracked: Served, body: dict[str, Any]) -> None:
        request = self.track(tracked).request
        keys: dict[str, Any] = {"cache_salt": request.namespace or None, "session_id": request.session or None}
        if self.options.get("enable_priority_scheduling"):
            keys["priority"] = request.priority
        with self._front:
            self._loop.start(
                self._listen(tracked, GenerateReqInput(**body | keys | {"rid": tracked.rid, "stream": True}))
            )

    async def _listen(self, tracked: Served, message: Any) -> None:
        async for reply in self._manager.generate_request(message):
            facts, tokens = reply["meta_info"], reply["output_ids"]
            if (count := facts["completion_tokens"] - tracked.num_emitted) > 0 and self.role != "prefill":
                tracked.num_emitted += count
                self.emit(events.Emitted(self.role, tracked.name, [*tokens[-count:]]))
            if facts["finish_reason"]:
                tracked.ending, tracked.reported_tokens = facts["finish_reason"], facts.get("cached_tokens")

    def _hits(self, tracked: Served) -> events.Hits:
        """It counts what it fetched as storage's, even if that was on the device, so only the total is held to it."""
        hits, total = tracked.hits, tracked.reported_tokens
        if self.role == "decode":  # which reports the longer of its own hit and the prefill node's first
            is_comparable = not tracked.was_retracted and tracked.ending and tracked.ending["type"] in events.COMPLETE
            if total is None or not is_comparable:
                return hits
            total -= max(
                0, self.deployment.prefill_hits.get(tracked.number, 0) - hits.device - hits.host - hits.storage
            )
        return hits if total is None else events.Hits(total - hits.host - hits.storage, hits.host, hits.storage)

    def _is_done(self) -> bool:
        return not (self.requests or self._inbox.qsize()) and bool(self.scheduler.is_fully_idle())


def _process(environ: dict[str, str]) -> Process:
    """SGLang's settings are global."""
    (process := Process(dict(os.environ) | environ)).own_globals(runtime_context)
    with process:
        runtime_context._PARALLEL = type(runtime_context._PARALLEL)()
        runtime_context._CONTEXT = type(runtime_context._CONTEXT)(runtime_context._PARALLEL)
    return process


def _publish(options: dict[str, Any]) -> Any:
    args = ServerArgs(**options)
    runtime_context.publish(
        args, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    )
    args.check_server_args()
    return args
