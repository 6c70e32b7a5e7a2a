"""One SGLang server. Its scheduler's own event loop runs as a thread, and is let through an iteration at a time."""

import re
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers.io_struct import CloseSessionReqInput, GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.server_args import PortArgs

from hybridcheck.session import Undrivable, events, with_folder
from hybridcheck.simulator import zeromq
from hybridcheck.simulator.collectives import Meeting, Member
from hybridcheck.simulator.event_loop import SteppedLoop
from hybridcheck.simulator.stdlib import Event
from hybridcheck.simulator.world import world

from .backends import prepare_backend
from .options import BOOTSTRAP_PORT, node_options
from .ranks import Follower, Rank, new_process
from .requests import Served, number_of
from .retention import retention
from .stand_ins import lift_decode_radix_refusal

MAX_WAIT_STEPS = 256


class Server(Rank):
    """With its tokenizer manager, and its first rank."""

    def __init__(self, deployment: Any, role: events.Role, has_radix: bool = True, has_tiers: bool = True) -> None:
        config = deployment.plan.config
        backend_options = with_folder(config.hicache_storage_backend_extra_config)
        if config.connector:
            self.connector = prepare_backend(config, role)
            backend_options = self.connector.options
        options, tp = node_options(deployment.plan, role, has_radix, has_tiers, backend_options), config.tp
        meetings: dict[object, Meeting] = {}
        first, *others = (Member(rank, tuple(range(tp)), meetings) for rank in range(tp))
        super().__init__(deployment, role, options, first if others else None)
        self.ranks: list[Rank] = [self, *(Follower(deployment, role, options, member) for member in others)]
        self.on_finished: Callable[[Served, events.Finished], None] = lambda tracked, event: self.emit(event)
        self.has_rested, self._turn, self._is_acting = True, Event(), False
        self._start_unless_refused()
        for rank in self.ranks:
            rank.attach_probes()
        for rank in self.ranks:
            world.spawn(rank.scheduler.run_event_loop, rank.process).is_event_loop = True
        world.settle()
        usual = retention(config, role, options)
        deployment.events += self.connector.declarations("storage", usual) if self.connector else usual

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

    def run_step(self) -> None:
        """SGLang looks for leaks only in an iteration that has nothing to do."""
        was_done = self._is_done()
        self._notify_followers_of_endings()
        for rank in self.ranks[1:]:
            with rank.process:
                for probe in rank.probes:
                    probe.before_step()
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
        while not self._are_all_between_iterations and world.is_busy:
            world.tick()
        for _ in range(MAX_WAIT_STEPS):
            if not self._are_all_between_iterations:
                self.deployment.step()
        if any(isinstance(each, Served) and each.number not in self.requests for each in arguments):
            return  # it has ended meanwhile
        if self._is_acting:  # then each rank has come to this by itself
            super().act(verb, *arguments)
            return
        self._is_acting = True
        self._notify_followers_of_endings()
        self._on_each_rank(
            lambda rank: Rank.act(
                rank, verb, *(rank.requests[each.number] if isinstance(each, Served) else each for each in arguments)
            )
        )
        self._is_acting = False

    def audit(self) -> None:
        self._notify_followers_of_endings()
        if self._are_all_between_iterations:
            for rank in reversed(self.ranks):
                Rank.audit(rank)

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

    @property
    def _are_all_between_iterations(self) -> bool:
        return all(rank.is_between_iterations for rank in self.ranks)

    def _notify_followers_of_endings(self) -> None:
        """Only between iterations, since a follower may be behind. Probes must then see the same on each rank."""
        if self._are_all_between_iterations:
            for rank in self.ranks[1:]:
                rank.requests = {number: rank.requests[number] for number in self.requests}
                for number, tracked in self.requests.items():
                    rank.requests[number].ending = tracked.ending

    def _on_each_rank(self, work: Callable[[Rank], None]) -> None:
        """Several do it side by side, since it may have collectives."""
        if len(self.ranks) == 1:
            with self.process:
                work(self)
            return
        errors: list[Exception] = []

        def attempt(rank: Rank) -> None:
            try:
                work(rank)
            except Exception as error:  # each rank may raise the same refusal, and the caller may go on after one
                errors.append(error)

        tasks = [world.spawn(partial(attempt, rank), rank.process) for rank in self.ranks]
        world.wait(lambda: errors or all(task.dead for task in tasks), [])
        if errors:
            raise errors[0]

    def _start_unless_refused(self) -> None:
        """These are the ways in which a backend says that it has no such geometry."""
        try:
            self._start()
        except (ValueError, AssertionError, NotImplementedError) as error:
            if not (self.connector and self.connector.has_raised(error)):
                raise
            raise Undrivable(f"{self.connector.name} refuses this config ({error})", part="options") from None

    def _start(self) -> None:
        with self.process:
            ports, self._front = PortArgs.init_new(self.args), new_process(self._environ)
            if self.role == "decode" and self.config.lift_decode_radix_refusal:
                lift_decode_radix_refusal()
        if self.role == "prefill":
            self.deployment.prefill = self
        with self._front:
            runtime_context.publish(self.args, role="tokenizer")
            self._loop, self._manager = SteppedLoop(), TokenizerManager(self.args, ports)
        self.bootstrap_server = self._manager.bootstrap_server
        self._on_each_rank(lambda rank: rank.start(ports))
        with self.process:
            info = self.scheduler.get_init_info()
        vars(self._manager).update(
            {name: info[name] for name in info if name.startswith("max_")}
        )  # as its launcher does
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
        for rank in self.ranks[1:]:
            rank.track(copy(tracked))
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
            if (num_new := facts["completion_tokens"] - tracked.num_emitted) > 0 and self.role != "prefill":
                tracked.num_emitted += num_new
                self.emit(events.Emitted(self.role, tracked.name, [*tokens[-num_new:]]))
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
