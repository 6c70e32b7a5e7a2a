"""One SGLang server: the tokenizer manager's part, and hooks that turn calls into events."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.sglang.audit import Auditor
from hybridcheck.drivers.sglang.contents import Contents
from hybridcheck.drivers.sglang.drafts import num_right
from hybridcheck.drivers.sglang.memory import RequestRows
from hybridcheck.drivers.sglang.models.witness import Forward
from hybridcheck.drivers.sglang.node import Node
from hybridcheck.drivers.sglang.options import RADIX_OPTION, default_options, server_options, tier_options
from hybridcheck.drivers.sglang.requests import Tracked, replies
from hybridcheck.drivers.sglang.retention import retention
from hybridcheck.drivers.sglang.source import their
from hybridcheck.drivers.sglang.tiers import Tiers
from hybridcheck.session.drafts import scripted_drafts
from hybridcheck.session.hooks import around, before
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Event, Hits, Reason, Request, Role, Tier
from hybridcheck_reference.weights.witness import model_inputs

if TYPE_CHECKING:
    from hybridcheck.drivers.sglang.deployment import Deployment

EVERYTHING = 1 << 30
ORPHANED_STEPS = 200  # fewer than the runner waits before it reports a hang
ROUTINE = (events.Cells, events.Emitted, events.Ran, events.Audit)


class Worker:
    def __init__(
        self, deployment: "Deployment", role: Role, more: dict[str, Any] | None = None, has_tiers: bool = True
    ) -> None:
        plan = deployment.plan
        self.deployment, self.role = deployment, role
        self.config: Any = plan.config
        self.requests: dict[int, Tracked] = {}
        self.gaps: dict[int, range] = {}
        self.tiers, self._victims = Tiers(deployment.clock, role, self.tell), set[int]()
        self._num_orphaned_steps = 0
        self._running: list[tuple[Tracked, Forward]] = []
        self._has_changed, self._has_rested = True, True  # since the last audit, and since the last request

        requests = plan.requests.values()
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        options = server_options(self.config, role, longest, len(requests)) | (more or {})
        options |= tier_options(self.config, options["max_total_tokens"]) if has_tiers else {}
        options["enable_session_radix_cache"] = options.get(RADIX_OPTION, True) and any(
            each.session for each in requests
        )
        if any(request.priority for request in requests):
            options |= {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}
            options["priority_scheduling_preemption_threshold"] = 0
        environ = {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(deployment.storage),
            "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": str(EVERYTHING),  # so that a hang is reported as one
            "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": str(EVERYTHING),
            "SGLANG_SWA_EVICTION_INTERVAL": str(min(128, self.config.page_tokens)),  # its 128, for tiny pages
        }
        callbacks = {
            "network": deployment.network,
            "carry": self.tiers.carry,
            "draft": self._draft,
            "tick": deployment.clock.tick,
        }
        callbacks |= {"iterated": self._finish_ended, "retracted": self._on_retracted, "victims": self._order}
        defaults = partial(default_options, self.config, role)
        self.node = node = Node(deployment.source, options, defaults, environ, callbacks)
        self.has_host = bool(options.get("enable_hierarchical_cache"))
        node.runner.model.watcher, self.memory = self, node.runner.model.memory
        self._auditor = Auditor(node, self.memory, role, self.tell)
        is_listed = plan.with_entries and deployment.source.lists_cache
        self._contents = Contents(node.tree, role, self.config.page_tokens) if is_listed else None
        if self.has_host:
            self.tiers.watch(node.tree, self.of)
        before(node.scheduler, "_add_request_to_queue", self._on_queued)
        around(node.scheduler, "run_batch", self._run_batch)
        node.start(self._on_output)
        deployment.events += retention(self.config, role, options)

    def tell(self, event: Event) -> None:
        self.deployment.events.append(event)
        self._has_changed |= not isinstance(event, ROUTINE)

    def of(self, rid: str) -> Tracked:
        if not (tracked := self.requests.get(int(rid.rstrip(".")))):
            raise TargetFault("ended-request", "it goes on with a request that has ended and given up its memory")
        return tracked

    def submit(self, request: Request, again: dict[str, Any] | None = None) -> None:
        tracked = Tracked(request, self.deployment.numbers[request.id])
        self.requests[tracked.number] = tracked
        self.tiers.newest, tracked.is_admitted = request, bool(again)
        self.node.inbox.append(tracked.message(self.role != "main", again))

    def pause(self, number: int) -> None:
        """SGLang retracts one of a batch. A request that runs alone goes only when all are told to."""
        if not (tracked := self.requests.get(number)) or tracked.reached is None or tracked.ending:
            return
        if sum(each.reached is not None for each in self.requests.values()) > 1:
            self._victims.add(number)
        else:
            self._retract_all(lambda: None)

    def flush(self) -> None:
        """SGLang refuses while a copy is under way, and then what can be evicted is."""

        def empty() -> None:
            with self.deployment.clock.hurried():  # it joins its storage threads, and time passes while it does
                is_flushed = self.node.scheduler.flush_cache()
            if not is_flushed:
                self.evict("device")
                return
            for tier in self.config.tiers[:2]:
                self.tell(events.Flushed(self.role, tier))

        self._retract_all(empty)

    def evict(self, tier: Tier) -> None:
        tree = self.node.tree
        with self.node.process:
            if tier == "device":
                tree.evict(their.EvictParams(num_tokens=EVERYTHING))
            elif tier == "host" and self.has_host:
                tree.evict_host(EVERYTHING)
            elif self.has_host:
                tree.clear_storage_backend()
        self.tell(events.Flushed(self.role, tier))
        if tier == "host" and self.has_host and self.deployment.is_idle():
            with self.node.process:
                self._tell_audit(replace(self._auditor.audit((), {}, False), tallies=self._auditor.emptied_host()))

    def step(self) -> None:
        """SGLang looks for leaks only in an iteration that has nothing to do."""
        if self.is_idle():
            return
        was_idle = self._is_done()
        self._victims &= self.requests.keys()
        self.deployment.source.set("scheduler.py", TEST_RETRACT=bool(self._victims), TEST_RETRACT_INTERVAL=1)
        self.node.iterate()
        self._has_rested = was_idle and self._is_done()
        self._check_loads()
        if self._has_rested:
            self._has_changed = True
            self.audit(has_rested=True)

    def _check_loads(self) -> None:
        """A queued load holds its pages, so the requests that would start it may never be let in."""
        is_queued = self.has_host and self.node.tree.cache_controller.load_queue
        is_orphaned = is_queued and all(each.row is None for each in self.requests.values())
        self._num_orphaned_steps = self._num_orphaned_steps + 1 if is_orphaned else 0
        if self._num_orphaned_steps > (ORPHANED_STEPS if self.requests or self.node.inbox else 0):
            raise TargetFault("load-never-started", "a load from the host is still queued, and its request has gone")

    def is_idle(self) -> bool:
        return self._has_rested and self._is_done()

    def audit(self, has_rested: bool = False) -> None:
        """What a forward pass alone has spoilt stays so until the next audit, which any other event brings."""
        if self.node.is_between_iterations and (self._has_changed or self.deployment.plan.with_contents):
            with self.node.process:
                audit = self._auditor.audit(self.requests.values(), self.gaps, self.deployment.clock.is_idle)
                audit.tallies.extend(self._auditor.announced() if has_rested else ())
                self._tell_audit(audit)
            self._has_changed = False

    def _tell_audit(self, audit: events.Audit) -> None:
        if self._contents:
            audit.entries.extend(self._contents.entries())
            if self.has_host and self.deployment.plan.with_pages:
                self.deployment.events += self._contents.new_pages()
        self.tell(audit)

    def show(self, tracked: Tracked, end: int, state_slot: int | None) -> None:
        assert tracked.row is not None
        cells = RequestRows(self.memory, tracked.row).cells(0, end, state_slot or 0)
        route = tracked.route + ".mixed-chunks" * (self.role == "main" and self.config.enable_mixed_chunk)
        name, hazard = tracked.request.id, self.deployment.hazards.at(tracked.request, end)
        if hazard and tracked.route == "hit":  # which speaks only for the state, so the KV is judged apart
            state = {component: cells.pop(component) for component in ("conv", "ssm")}
            self.tell(events.Cells(self.role, name, "resumed", end, cells, route))
            self.tell(events.Cells(self.role, name, "resumed", end, state, route, hazard))
        else:
            self.tell(events.Cells(self.role, name, "resumed", end, cells, route))

    def before_forward(self, forwards: list[Forward]) -> None:
        self.tiers.before_forward()
        self._finish_ended()
        by_row = {tracked.row: tracked for tracked in self.requests.values()}
        for forward in forwards:
            if not (tracked := by_row.get(forward.rows.row)):
                raise TargetFault("batch", f"a batch has row {forward.rows.row}, which no request holds")
            start, request = forward.rows.start, tracked.request
            if tracked.reached is None and self.role != "decode":
                self._admit(tracked, start)
            if start and tracked.reached != start:
                self.show(tracked, start, forward.state_slot)
            if request.lora and not start:
                forward.inputs[0] += model_inputs(request)[0] - request.prompt[0]
            self._running.append((tracked, forward))

    def _admit(self, tracked: Tracked, start: int) -> None:
        """Only how much of a load came from storage is SGLang's word."""
        name, loaded, tracked.loaded_tokens = tracked.request.id, min(start, tracked.loaded_tokens), 0
        device, stored = start - loaded, min(loaded, tracked.req.cached_tokens_storage)
        host_end = start - stored
        if not tracked.is_admitted:
            tracked.hits = Hits(device, loaded - stored, stored)
        self.deployment.prefill_hits.setdefault(tracked.number, start)
        self.tell(events.Matched(self.role, name, device))
        self.tell(events.Loaded(self.role, name, start, host_end))
        tracked.is_admitted, tracked.route = True, "hit"

    def _run_batch(self, real: Any, batch: Any, *arguments: object, **keywords: object) -> Any:
        """The cells are read afterwards, when the accepted drafts' state is in place."""
        result = real(batch, *arguments, **keywords)
        running, self._running, chunks, cells = self._running, [], [], []
        is_decode = batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()
        for tracked, forward in running:
            start, count, output = forward.rows.start, forward.num_candidates, forward.output
            kept = 1 + num_right(forward.inputs.tolist(), output.tokens) if count > 1 else 1
            tracked.reached = end = forward.end - count + kept
            self.deployment.hazards.follow(tracked, start, end, is_decode)
            chunks.append(Chunk(tracked.request.id, start, end, len(forward.inputs)))
            written = forward.rows.cells(start, end, forward.state_slot) | {
                "logits": output.logits[-count:][:kept, None]
            }
            cells.append(events.Cells(self.role, tracked.request.id, "written", end, written))
        if chunks:
            self.tell(events.Ran(self.role, "decode" if batch.forward_mode.is_decode() else "prefill", chunks))
            self._has_changed |= not batch.forward_mode.is_decode()
        self.deployment.events += cells
        return result

    def _on_queued(self, req: Any, *more: object) -> None:
        if (tracked := self.of(req.rid)).req is None:
            self.tell(events.Arrived(self.role, tracked.request.id))
            if self._contents:
                self._contents.add(tracked)
        tracked.req = req

    def _on_retracted(self, _: None, req: Any, *more: object) -> None:
        tracked = self.of(req.rid)
        tracked.reached, tracked.route, tracked.was_retracted = None, "retraction", True
        tracked.last_decode = None
        self._victims.discard(tracked.number)
        self.tell(events.Paused(self.role, tracked.request.id))

    def _on_output(self, output: Any) -> None:
        for rid, tokens, ending, hit in replies(output):
            if not (tracked := self.requests.get(int(rid.rstrip(".")))) or tracked.ending:
                continue  # the tokenizer manager has forgotten it
            if tokens and self.role != "prefill":
                self.tell(events.Emitted(self.role, tracked.request.id, tokens))
            tracked.ending = ending
            # It counts what it fetched as storage's, even if that was on the device, so only the total is held to it.
            if hit is not None and (own := self.own_hit(tracked, hit)) is not None:
                tracked.hits = replace(tracked.hits, device=own - tracked.hits.host - tracked.hits.storage)

    def own_hit(self, tracked: Tracked, reported: int) -> int | None:
        """What the hit that it reports says of this node's cache, if anything."""
        return reported

    def _finish_ended(self) -> None:
        for tracked in [each for each in self.requests.values() if each.ending and each.row is None]:
            assert tracked.ending
            kind, message = tracked.ending["type"], str(tracked.ending.get("message") or "")
            reason: Reason = kind if kind in events.COMPLETE else "abort" if tracked.is_aborted else "error"
            cause = (tracked.cause or "-".join(re.findall("[a-z]+", message.lower())[:3])) if reason == "error" else ""
            del self.requests[tracked.number]
            self.on_finished(
                tracked, events.Finished(self.role, tracked.request.id, reason, tracked.hits, cause, message)
            )

    def on_finished(self, tracked: Tracked, event: events.Finished) -> None:
        self.tell(event)

    def _is_done(self) -> bool:
        if self.node.inbox or self.requests:
            return False
        with self.node.process:
            return bool(self.node.scheduler.is_fully_idle())

    def _retract_all(self, meanwhile: Callable[[], None]) -> None:
        with self.node.process:
            self.node.scheduler.pause_generation(their.PauseGenerationReqInput(mode="retract"))
            self._finish_ended()
            meanwhile()
            self.node.scheduler.continue_generation(their.ContinueGenerationReqInput(torch_empty_cache=False))

    def _is_victim(self, req: Any) -> bool:
        return int(req.rid.rstrip(".")) in self._victims and not req.finished()

    def _order(self, order: list[int], reqs: list[Any]) -> list[int]:
        """The last is retracted first."""
        if not any(map(self._is_victim, reqs)) and any(
            self.requests[each].reached for each in self._victims & self.requests.keys()
        ):
            self._victims.clear()  # one that is still in prefill cannot be retracted alone, so another goes
        return sorted(order, key=lambda index: self._is_victim(reqs[index]))

    def _draft(self, rid: str, length: int) -> list[int]:
        tracked = self.of(rid)
        tracked.num_drafted += 1
        return scripted_drafts(tracked.request, tracked.num_drafted - 1, length, self.config.mtp_step)
