"""A cache adapter as a target: a plain scheduler and the witness around the user's cache."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import cast

from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.adapter import Adapter
from hybridcheck.execution.blame import PassedOn
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.features import Feature
from hybridcheck.targets.adapter_values import as_audit, as_count, as_declarations, as_reuse, refuse_if_malformed
from hybridcheck.targets.adapter_witness import witness_on
from hybridcheck.targets.toolkit.damage import Damage
from hybridcheck.targets.toolkit.session import EventQueue
from hybridcheck_reference import events
from hybridcheck_reference.events import Chunk, Event, Hits, Reason, Request, StoredComponent, Tier

SCHEDULER_FEATURES: frozenset[Feature] = frozenset({"pause", "namespace"})


class Adapted(Target):
    def __init__(self, caches: list[Adapter], name: str) -> None:
        """One adapter for each family."""
        for cache in caches:
            refuse_if_malformed(cache, name)
        self.caches = {cache.family: cache for cache in caches}
        self.capabilities = Capabilities(
            f"{name} under hybridcheck's scheduler, on CPU",
            tuple(self.caches),
            ("witness",),
            ("normal",),
            SCHEDULER_FEATURES,
            follows_policy=False,
            family_features={cache.family: cache.features for cache in caches},
            policies={cache.family: cache.case_policy for cache in caches if cache.case_policy},
            not_shown={"reported_hits": "an adapter reports none of its own"}
            | {what: reason for cache in caches for what, reason in cache.not_shown.items()},
        )

    @contextmanager
    def open(self, plan: Plan) -> Iterator[Session]:
        with closing(cast(Adapter, PassedOn(self.caches[plan.config.family.name]))) as cache:
            yield Scheduler(cache, plan)


@dataclass(eq=False)
class TrackedRequest:
    request: Request
    tokens: list[int]
    position: int | None = None  # None while it holds nothing in the cache
    num_admitted_tokens: int = 0  # those after them are decoded
    hits: Hits | None = None
    is_held_back: bool = False  # paused for lack of room, until another request leaves
    reason: Reason | None = None


class Scheduler(EventQueue):
    """Each step, every request runs one chunk, oldest first. When room runs out, the youngest is paused."""

    def __init__(self, cache: Adapter, plan: Plan) -> None:
        super().__init__()
        self.cache, self.config = cache, plan.config
        self.requests: dict[str, TrackedRequest] = {}
        self._damage = Damage()
        # A cache of whole pages needs room for a request's last one, and may keep one for padding.
        capacity, page = self.config.device_tokens, self.config.page_tokens
        config = replace(
            self.config,
            device_tokens=capacity + -capacity % page + page,
            running_max_req_size=min(self.config.running_max_req_size, len(plan.requests)),
        )
        self.witness = witness_on(cache, config)
        self.events += as_declarations(cache.retains(config))
        self._num_evictions = cache.num_evictions

    def submit(self, request: Request) -> None:
        self.requests[request.id] = TrackedRequest(request, request.prompt.tolist())

    def abort(self, request_id: str) -> None:
        if tracked := self.requests.get(request_id):
            tracked.reason = tracked.reason or "abort"

    def pause(self, request_id: str) -> None:
        if (tracked := self.requests.get(request_id)) and tracked.position is not None and not tracked.reason:
            self._pause(tracked)

    def evict(self, tier: Tier) -> None:
        {"device": self.cache.flush, "host": self.cache.flush_host, "storage": self.cache.flush_storage}[tier]()
        self._emit(events.Flushed("main", tier))

    def damage_storage(self, bit: int) -> None:
        self._damage.flip(self.cache.storage_files(), bit)
        self._emit(events.Damaged("main"))

    def lose_storage(self, component: StoredComponent) -> None:
        for path in self.cache.storage_files(component):
            path.unlink()
        self._emit(events.Lost("main", component))

    def step(self) -> None:
        for tracked in [tracked for tracked in self.requests.values() if tracked.reason]:
            self._finish(tracked)
        for tracked in list(self.requests.values())[: self.config.running_max_req_size]:
            if tracked.position is None and not (tracked.is_held_back and self._running()):
                self._match(tracked)
        prefill: list[Chunk] = []
        decode: list[Chunk] = []
        sampled: dict[TrackedRequest, int] = {}
        for tracked in self._running():
            if (start := tracked.position) is not None and (end := self._make_room(tracked, start)):
                (prefill if end <= tracked.num_admitted_tokens else decode).append(
                    Chunk(tracked.request.id, start, end, end - start)
                )
                sampled[tracked] = self._forward(tracked, start, end)
        if prefill:
            self._emit(events.Ran("main", "prefill", prefill))
        if decode:
            self._emit(events.Ran("main", "decode", decode))
        for tracked, token in sampled.items():
            if tracked.position == len(tracked.tokens):
                self._deliver(tracked, token)

    def is_idle(self) -> bool:
        return not self.requests

    def audit(self) -> None:
        self._emit(as_audit(self.cache.audit()))

    def _emit(self, event: Event) -> None:
        """An eviction is told before anything that it could have changed."""
        if self.cache.num_evictions != self._num_evictions:
            self._num_evictions = self.cache.num_evictions
            self.events.append(events.Evicted("main"))
        self.events.append(event)

    def _running(self) -> list[TrackedRequest]:
        return [tracked for tracked in self.requests.values() if tracked.position is not None]

    def _match(self, tracked: TrackedRequest) -> None:
        name = tracked.request.id
        reuse = as_reuse(self.cache.match(name, list(tracked.tokens), tracked.request.namespace))
        position = reuse.device + reuse.host + reuse.storage
        if not 0 <= position < len(tracked.tokens):
            message = f"request {name} matched {position} of {len(tracked.tokens)} tokens; the last must be computed"
            raise TargetFault("hit-out-of-range", message)
        tracked.position, tracked.num_admitted_tokens, tracked.is_held_back = position, len(tracked.tokens), False
        tracked.hits = tracked.hits or Hits(reuse.device, reuse.host, reuse.storage)
        self._emit(events.Arrived("main", name, reuse.device + reuse.host, reuse.promised))
        self._emit(events.Matched("main", name, reuse.device))
        self._emit(events.Loaded("main", name, position))
        self._emit(events.Cells("main", name, "resumed", position, self.witness.cells(name, 0, position)))

    def _make_room(self, tracked: TrackedRequest, start: int) -> int | None:
        """The end of the request's next chunk, or None if it was itself the one to be paused."""
        name, limit = tracked.request.id, min(len(tracked.tokens), start + self.config.chunk_tokens)
        if not start < (end := as_count(self.cache.cut(name, start, limit), "cut")) <= limit:
            raise TargetFault("cut-out-of-range", f"request {name}'s chunk [{start}, {limit}) was cut at {end}")
        while not self.cache.allocate(name, end):
            youngest = self._running()[-1]
            self._pause(youngest)
            youngest.is_held_back = True
            if youngest is tracked:
                return None
        return end

    def _forward(self, tracked: TrackedRequest, start: int, end: int) -> int:
        name = tracked.request.id
        token, logits = self.witness.forward(name, tracked.tokens[start:end], start)
        self.cache.commit(name, tracked.tokens[:end])
        tracked.position = end
        self._emit(events.Cells("main", name, "written", end, self.witness.cells(name, start, end) | logits))
        return token

    def _deliver(self, tracked: TrackedRequest, token: int) -> None:
        tracked.tokens.append(token)
        self._emit(events.Emitted("main", tracked.request.id, [token]))
        if len(tracked.tokens) == len(tracked.request.prompt) + tracked.request.max_new_tokens:
            tracked.reason = "length"

    def _pause(self, tracked: TrackedRequest) -> None:
        self.cache.release(tracked.request.id)
        tracked.position = None
        self._emit(events.Paused("main", tracked.request.id))

    def _finish(self, tracked: TrackedRequest) -> None:
        assert tracked.reason
        if tracked.reason == "length":
            self.cache.finish(tracked.request.id)
        if tracked.position is not None:
            self.cache.release(tracked.request.id)
        del self.requests[tracked.request.id]
        for other in self.requests.values():
            other.is_held_back = False
        self._emit(events.Finished("main", tracked.request.id, tracked.reason, tracked.hits or Hits()))
