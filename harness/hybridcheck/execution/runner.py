"""Plays a schedule against a target and records what happens. It judges nothing but crashes and hangs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, cast

from hybridcheck.core.errors import AdapterFault, UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.execution.blame import Blame, Stopped
from hybridcheck.execution.trace import Frame, Plan
from hybridcheck.schedule.case import Action, Span, Step, Submit
from hybridcheck_reference.config import MAX_TOKENS
from hybridcheck_reference.events import (
    Emitted,
    Event,
    Finished,
    Moved,
    Paused,
    Planned,
    Ran,
    Request,
    StoredComponent,
    Tier,
)

# Steps that a scheduler may idle for reasons of its own. LightLLM looks at paused requests every 100.
IDLE_STEPS = 256


class Session(Protocol):
    """One deployment, from empty caches on. Only `step` advances time. Any call may add events."""

    def submit(self, request: Request) -> None: ...

    def abort(self, request_id: str) -> None:
        """Does nothing if the request has ended."""

    def pause(self, request_id: str) -> None:
        """Does nothing unless the request is running."""

    def evict(self, tier: Tier) -> None: ...

    def damage_storage(self, bit: int) -> None:
        """Flips that bit, modulo the file's size, in every file of the storage tier."""

    def step(self) -> None: ...

    def is_idle(self) -> bool:
        """Whether no request and no transfer is left."""

    def audit(self) -> None:
        """Adds an Audit event for each worker."""

    def take_events(self) -> list[Event]: ...


class V4Session(Session, Protocol):
    def lose_storage(self, component: StoredComponent) -> None:
        """Deletes every file of the storage tier that holds the component."""


class FullSession(V4Session, Protocol):
    """Each of the first three is called only on a target that has the feature."""

    def rewind(self, request_id: str, num_tokens: int) -> None:
        """A running request gives up its last computed tokens, and computes them again. It may be paused instead."""

    def flush(self) -> None:
        """Pauses the running requests, and empties the device."""

    def close_session(self, name: str) -> None: ...

    def show_cache(self) -> None:
        """Optional. Adds a Held event for each cached page, so that damage is seen although nobody reads it."""


def run_plan(
    plan: Plan,
    open_session: Callable[[Plan], AbstractContextManager[Session]],
    record: Callable[[Frame], None],
    sources: Sequence[Path] = (),
) -> Finding | None:
    """Gives each frame to `record` as it ends. Returns the crash or hang that cut the run short, if any."""
    runner, failure = Runner(plan, record, sources), None
    try:
        with Blame(len(plan.steps) + 1, sources), ExitStack() as stack:  # closing may fail too
            with runner.blaming():
                session = stack.enter_context(open_session(plan))
            try:
                runner.play(session)
            except Stopped as stopped:
                failure = stopped  # of which the target may have more to say as it closes
                raise
            except (UsageError, AdapterFault):
                raise
            except Exception as error:  # no call into the target raised it
                raise AdapterFault("the runner failed") from error
    except Stopped as stopped:
        failure = failure or stopped
    return failure.finding if failure else None


class Runner:
    def __init__(self, plan: Plan, record: Callable[[Frame], None], sources: Sequence[Path]) -> None:
        self.plan, self._record, self._sources = plan, record, sources
        self._step, self._has_run = 0, False  # the second since the cache was last shown
        self._furthest: dict[tuple[str, str], int] = {}
        self._reached = Counter[str]()  # by any of a request's steps, once it is planned
        # A paused request may recompute a token at a time before it gets any further than it was.
        self._longest = max(len(request.prompt) + request.max_new_tokens for request in plan.requests.values())
        delays = [delay for request in plan.requests.values() for link in request.delay.values() for delay in link]
        self._patience = IDLE_STEPS + self._longest + max(delays, default=0)

    def play(self, session: Session) -> None:
        steps: list[Step] = [*self.plan.steps, "drain"]
        full = cast(FullSession, session)
        self._call(session, session.audit)  # of what it has reserved
        for self._step, step in enumerate(steps, 1):
            self._record(Frame(self._step, []))  # so that the step is known even if the target's process dies
            match step:
                case Action(submit=Submit(id=request_id)):
                    self._call(session, session.submit, self.plan.requests[request_id])
                case Action(step=int(count)):
                    for _ in range(count):
                        self._tick(session)
                case Action(abort=str(request_id)):
                    self._call(session, session.abort, request_id)
                case Action(pause=str(request_id)):
                    self._call(session, session.pause, request_id)
                case Action(evict=str(tier)):
                    self._show_cache(full)
                    self._call(session, session.evict, tier)
                    self._call(session, session.audit)
                case Action(damage_storage=int(bit)):
                    self._call(session, session.damage_storage, bit)
                case Action(lose_storage=str(component)):
                    self._call(session, full.lose_storage, component)
                case Action(rewind=Span(id=request_id, tokens=num_tokens)):
                    self._call(session, full.rewind, request_id, num_tokens)
                case Action(flush=str()):
                    self._show_cache(full)
                    self._call(session, full.flush)
                    self._call(session, session.audit)
                case Action(close_session=str(name)):
                    self._call(session, full.close_session, name)
                    self._call(session, session.audit)
                case Action(until=Span() as goal):
                    self._drain(session, goal)
                case "drain":
                    self._drain(session)
        self._call(session, session.audit)
        self._show_cache(full)

    @contextmanager
    def blaming(self) -> Iterator[None]:
        blame = Blame(self._step, self._sources)
        try:
            with blame:
                yield
        finally:
            if handled := blame.handled(self.plan.roles[0]):
                self._record(Frame(self._step, [*handled]))

    def _show_cache(self, session: FullSession) -> None:
        """Only the witness's words can be told in any layout."""
        if self.plan.model == "witness" and self._has_run and hasattr(session, "show_cache"):
            self._call(session, session.show_cache)
        self._has_run = False

    def _call(self, session: Session, method: Callable[..., None], *arguments: Any) -> list[Event]:
        events: list[Event] = []
        try:
            with self.blaming():
                try:
                    method(*arguments)
                finally:
                    events = session.take_events()
        finally:
            if events:
                self._record(Frame(self._step, events))
        return events

    def _tick(self, session: Session) -> list[Event]:
        if events := self._call(session, session.step):
            self._has_run = True
            self._call(session, session.audit)
        for event in events:
            if isinstance(event, Planned | Ran):
                for chunk in event.chunks:
                    self._reached[chunk.request] = max(self._reached[chunk.request], chunk.end)
            elif isinstance(event, Finished) and event.worker == self.plan.decode_role:
                self._reached[event.request] = MAX_TOKENS
        return events

    def _drain(self, session: Session, goal: Span | None = None) -> None:
        steps_without_progress, pauses = 0, Counter[str]()
        while not (goal and self._reached[goal.id] >= goal.tokens) and not self._is_idle(session):
            events = self._tick(session)
            pauses.update(event.request for event in events if isinstance(event, Paused))
            steps_without_progress = 0 if sum(map(self._is_progress, events)) else steps_without_progress + 1
            if steps_without_progress > self._patience:
                message = f"work is left, but nothing got further in {self._patience} scheduler steps"
                details = (f"Request {name} was paused {count} times." for name, count in pauses.most_common(1))
                raise Stopped(Finding("hang", "hang.no-progress", message, self._step, tuple(details)))

    def _is_idle(self, session: Session) -> bool:
        with self.blaming():
            return session.is_idle()

    def _is_progress(self, event: Event) -> bool:
        """Whether something happened that can happen only so often: work that is redone does not count."""
        match event:
            case Ran(chunks=chunks):
                ends = ((chunk.request, min(chunk.end, self._longest)) for chunk in chunks)
                return sum(self._passes((event.worker, request), end) for request, end in ends) > 0
            case Emitted(request=request) if self.plan.without_probes:  # and so perhaps with no Ran
                count = self._furthest.get(key := ("emitted", request), 0) + 1
                return self._passes(key, min(count, self._longest))
            case Moved() | Finished():
                return self._passes((event.worker, repr(event)), 1)
        return False

    def _passes(self, key: tuple[str, str], value: int) -> bool:
        is_further = value > self._furthest.get(key, 0)
        if is_further:
            self._furthest[key] = value
        return is_further
