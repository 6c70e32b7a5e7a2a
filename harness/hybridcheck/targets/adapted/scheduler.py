"""One worker's scheduler around an adapter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.adapter import Adapter, Reuse
from hybridcheck.execution.damage import Damage
from hybridcheck.execution.event_queue import EventQueue
from hybridcheck.execution.trace import Plan
from hybridcheck.targets.adapted.values import as_audit, as_contents, as_count, as_declarations, as_reuse
from hybridcheck.targets.adapted.witness import witness_on
from hybridcheck_engine import drafts
from hybridcheck_engine.memory import snapshot
from hybridcheck_reference import events
from hybridcheck_reference.events import COMPLETE, Chunk, Event, Hits, Reason, Request, Role, StoredComponent, Tier
from hybridcheck_reference.weights.witness import model_inputs


@dataclass(eq=False)
class TrackedRequest:
    request: Request
    tokens: list[int]
    position: int | None = None  # None while it holds nothing in the cache
    num_admitted_tokens: int = 0  # those after them are decoded
    hits: Hits | None = None
    is_held_back: bool = False  # paused for lack of room, until another request leaves
    reason: Reason | None = None
    num_verify_steps: int = 0
    is_busy: bool = False  # a step or a handoff names its memory
    wants_pause: bool = False
    num_to_rewind: int = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class Work(NamedTuple):
    """Tokens [start, end), and then the drafts."""

    tracked: TrackedRequest
    start: int
    end: int
    drafts: list[int]

    def chunk(self, num_kept: int) -> Chunk:
        """With that many of the drafts."""
        return Chunk(self.tracked.request.id, self.start, self.end + num_kept, self.end - self.start + len(self.drafts))


class Scheduler(EventQueue):
    """Each step, every request runs one chunk, by priority and then by age. When room runs out, the last is paused."""

    role: Role = "main"

    def __init__(self, cache: Adapter, plan: Plan, has_drafts: bool) -> None:
        super().__init__()
        self._most_drafts = plan.config.mtp_step if has_drafts else 0
        self.cache, self.config, self._names = cache, plan.config, plan.requests.keys()
        self.requests: dict[str, TrackedRequest] = {}
        self._damage, self._in_flight = Damage(), list[Work]()
        self._pinned, self._closed = list[str](), {""}  # sessions. The one whose turn was longest ago is first
        # A cache of whole pages needs room for a request's last one, and may keep one for padding.
        capacity, page = self.config.device_tokens, self.config.page_tokens
        self.cache_config = replace(
            self.config,
            device_tokens=capacity + -capacity % page + page,
            running_max_req_size=min(self.config.running_max_req_size, len(plan.requests)),
        )
        self.witness = witness_on(cache, self.cache_config)
        self.events += as_declarations(cache.retains(self.cache_config), self.role) if self.role != "decode" else ()
        self._num_evictions = cache.num_evictions

    def submit(self, request: Request) -> None:
        self.requests[request.id] = TrackedRequest(request, request.prompt.tolist())
        self.requests = dict(sorted(self.requests.items(), key=lambda item: item[1].request.priority))

    def abort(self, request_id: str) -> None:
        if tracked := self.requests.get(request_id):
            tracked.reason = tracked.reason or "abort"

    def pause(self, request_id: str) -> None:
        if (tracked := self.requests.get(request_id)) and tracked.position is not None:
            tracked.wants_pause = True
            self._obey(tracked)

    def rewind(self, request_id: str, num_tokens: int) -> None:
        if (tracked := self.requests.get(request_id)) and tracked.position is not None:
            tracked.num_to_rewind += num_tokens
            self._obey(tracked)

    def flush(self) -> None:
        self._land()
        for name in list(self.requests):
            self.pause(name)
        self.evict("device")

    def close_session(self, name: str) -> None:
        self._closed.add(name)
        if name in self._pinned:
            self._pinned.remove(name)
            self.cache.close_session(name)
        self._emit(events.Closed(self.role, name))

    def evict(self, tier: Tier) -> None:
        {"device": self.cache.flush, "host": self.cache.flush_host, "storage": self.cache.flush_storage}[tier]()
        self._emit(events.Flushed(self.role, tier))

    def damage_storage(self, bit: int) -> None:
        self._damage.flip(self.cache.storage_files(), bit)
        self._emit(events.Damaged(self.role))

    def lose_storage(self, component: StoredComponent) -> None:
        for path in self.cache.storage_files(component):
            path.unlink()
        self._emit(events.Lost(self.role, component))

    def step(self) -> None:
        for tracked in [tracked for tracked in self.requests.values() if tracked.reason and not tracked.is_busy]:
            self._finish(tracked)
        most, num_residents = self.config.running_max_req_size, len(self._residents())
        for tracked in list(self.requests.values())[:most]:
            if tracked.position is None and num_residents < most and not (tracked.is_held_back and num_residents):
                self._admit(tracked)
                num_residents += tracked.position is not None
        stopped = self._land()
        for tracked in self._residents():
            self._obey(tracked)
        if not self.config.overlap_schedule:
            return self._run(self._plan([]))
        self._in_flight = [*self._plan(stopped)]
        for work in self._in_flight:
            work.tracked.is_busy = True
        return self._emit_batch(events.Planned, [(work, work.chunk(len(work.drafts))) for work in self._in_flight])

    def is_idle(self) -> bool:
        return not self.requests

    def audit(self) -> None:
        self._emit(as_audit(self.cache.audit(), self.role))

    def show_cache(self) -> None:
        kinds = {component.page_kind for component in self.config.family.components}
        self.events += as_contents(self.cache.show_pages(), self.role, self._names, kinds)

    def _emit(self, event: Event) -> None:
        """An eviction, or the end of a session, is told before anything that it could have changed."""
        if self.cache.num_evictions != self._num_evictions:
            self._num_evictions = self.cache.num_evictions
            self.events.append(events.Evicted(self.role))
        for name in [name for name in self._pinned if not self.cache.has_session(name)]:
            self._pinned.remove(name)
            self._closed.add(name)
            self.events.append(events.Closed(self.role, name))
        self.events.append(event)

    def _residents(self) -> list[TrackedRequest]:
        return [tracked for tracked in self.requests.values() if tracked.position is not None]

    def _admit(self, tracked: TrackedRequest) -> None:
        self._arrive(tracked, self._look_up(tracked, "match"))
        self._show_resumed(tracked)

    def _look_up(self, tracked: TrackedRequest, method: str) -> Reuse:
        request = tracked.request
        if {"lora", "media"}.intersection(self.cache.features):
            self.cache.announce_keys(request.id, request.lora, request.media)
        if "load" in request.fail and not tracked.hits:
            self.cache.fail_host_load(request.id)
        reuse = as_reuse(getattr(self.cache, method)(request.id, list(tracked.tokens), request.namespace))
        if not 0 <= (position := sum(reuse[:3])) < len(tracked.tokens):
            message = (
                f"request {request.id} matched {position} of {len(tracked.tokens)} tokens; the last must be computed"
            )
            raise TargetFault("hit-out-of-range", message)
        return reuse

    def _arrive(self, tracked: TrackedRequest, reuse: Reuse) -> None:
        name, position = tracked.request.id, sum(reuse[:3])
        tracked.position, tracked.num_admitted_tokens, tracked.is_held_back = position, len(tracked.tokens), False
        tracked.hits = tracked.hits or Hits(reuse.device, reuse.host, reuse.storage)
        self._emit(events.Arrived(self.role, name, reuse.device + reuse.host, reuse.promised))
        self._emit(events.Matched(self.role, name, reuse.device))
        if reuse.failed:
            self.events.append(events.Moved(self.role, name, "load", False))
        self._emit(events.Loaded(self.role, name, position))

    def _show_resumed(self, tracked: TrackedRequest) -> None:
        name, position = tracked.request.id, tracked.position or 0
        self._emit(events.Cells(self.role, name, "resumed", position, self.witness.cells(name, 0, position)))

    def _obey(self, tracked: TrackedRequest) -> None:
        """A pause or a rewind waits until nothing names the request's memory."""
        if tracked.is_busy or tracked.reason or tracked.position is None:
            return
        position, tracked.num_to_rewind = max(0, tracked.position - tracked.num_to_rewind), 0
        if tracked.wants_pause or (
            position < tracked.position and not self.cache.rewind_to(tracked.request.id, position)
        ):
            self._pause(tracked)
        elif position < tracked.position:
            tracked.position, tracked.num_admitted_tokens = position, len(tracked.tokens)
            self._emit(events.Rewound(self.role, tracked.request.id, position))
            self._show_resumed(tracked)

    def _plan(self, stopped: list[TrackedRequest]) -> Iterator[Work]:
        """A real scheduler plans before it sees the last step's tokens, so those that have just `stopped` run again."""
        for tracked in self._residents():
            request, start = tracked.request, tracked.position
            if start is None or tracked.is_busy or (tracked.reason and tracked not in stopped):
                continue
            limit = min(len(tracked.tokens), start + self.config.chunk_tokens)
            if not start < (end := as_count(self.cache.cut(request.id, start, limit), "cut")) <= limit:
                raise TargetFault(
                    "cut-out-of-range", f"request {request.id}'s chunk [{start}, {limit}) was cut at {end}"
                )
            is_decode = end > tracked.num_admitted_tokens and not tracked.reason
            count = min(self._most_drafts, request.max_new_tokens - tracked.num_output_tokens - 1) if is_decode else 0
            if self._make_room(tracked, end + count):
                yield Work(
                    tracked,
                    start,
                    end,
                    drafts.propose(request, tracked.num_output_tokens, tracked.num_verify_steps, count),
                )

    def _make_room(self, tracked: TrackedRequest, end: int) -> bool:
        """False if it was itself the one to be paused."""
        while not self.cache.allocate(tracked.request.id, end):
            if tracked.reason:
                return False
            if self._pinned:
                self.close_session(self._pinned[0])
                continue
            self._pause(last := [each for each in self._residents() if not (each.is_busy or each.reason)][-1])
            last.is_held_back = True
            if last is tracked:
                return False
        return True

    def _land(self) -> list[TrackedRequest]:
        """Runs the step in flight. Returns those that it has stopped short of their length."""
        works, self._in_flight = self._in_flight, []
        going = [work.tracked for work in works if not work.tracked.reason]
        for work in works:
            work.tracked.is_busy = False
        self._run(iter(works))
        return [
            each for each in going if each.reason == "stop" and each.num_output_tokens < each.request.max_new_tokens
        ]

    def _run(self, works: Iterator[Work]) -> None:
        """Without overlap, each is planned only once the one before has run."""
        accepted = [(work, self._forward(work)) for work in works]
        self._emit_batch(events.Ran, [(work, work.chunk(len(tokens) - 1)) for work, tokens in accepted])
        for work, tokens in accepted:
            if work.end == len(work.tracked.tokens) and work.tracked.reason not in COMPLETE:
                self._deliver(work.tracked, tokens)

    def _emit_batch(self, kind: type[events.Planned | events.Ran], chunks: list[tuple[Work, Chunk]]) -> None:
        phases: dict[Literal["prefill", "decode"], list[Chunk]] = {"prefill": [], "decode": []}
        for work, chunk in chunks:
            phases["prefill" if work.end <= work.tracked.num_admitted_tokens else "decode"].append(chunk)
        for phase, own in phases.items():
            if own:
                self._emit(kind(self.role, phase, own))

    def _forward(self, work: Work) -> list[int]:
        """Returns the tokens that stand."""
        tracked, start, end, proposed = work
        request = tracked.request
        inputs = np.append(model_inputs(request), np.array(tracked.tokens[len(request.prompt) :] + proposed, np.int64))
        output = self.witness.forward(request.id, inputs[start : end + len(proposed)], start, len(proposed))
        accepted = drafts.verify(proposed, output.tokens, request.stop_token)
        if proposed:
            tracked.num_verify_steps += 1
            self.cache.reject_drafts(request.id, len(proposed) + 1 - len(accepted))
        self.cache.commit(request.id, tracked.tokens[:end] + accepted[:-1])
        tracked.position = end = end + len(accepted) - 1
        cells = self.witness.cells(request.id, start, end) | {"logits": snapshot(output.logits)[: len(accepted), None]}
        self._emit(events.Cells(self.role, request.id, "written", end, cells))
        return accepted

    def _deliver(self, tracked: TrackedRequest, tokens: list[int]) -> None:
        tracked.tokens += tokens
        self._emit(events.Emitted(self.role, tracked.request.id, tokens))
        if tokens[-1] == tracked.request.stop_token:
            tracked.reason = tracked.reason or "stop"
        elif tracked.num_output_tokens == tracked.request.max_new_tokens:
            tracked.reason = tracked.reason or "length"

    def _pause(self, tracked: TrackedRequest) -> None:
        self.cache.release(tracked.request.id)
        tracked.position, tracked.wants_pause = None, False
        self._emit(events.Paused(self.role, tracked.request.id))

    def _finish(self, tracked: TrackedRequest) -> None:
        assert tracked.reason
        name, session = tracked.request.id, tracked.request.session
        if tracked.reason in COMPLETE:
            self.cache.finish(name)
            if session not in self._closed:
                self._pinned = [*(each for each in self._pinned if each != session), session]
                self.cache.pin_session(name, session)
        if tracked.position is not None:
            self.cache.release(name)
        del self.requests[name]
        for other in self.requests.values():
            other.is_held_back = False
        self._emit(events.Finished(self.role, name, tracked.reason, tracked.hits or Hits()))
