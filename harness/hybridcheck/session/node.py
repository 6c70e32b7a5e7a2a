"""One server of an engine, and the probes that watch it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.execution.trace import Plan
from hybridcheck.session.misfits import DRIVER
from hybridcheck.session.requests import Tracked
from hybridcheck.session.witness import Row
from hybridcheck.simulator.transfers import Kind, Transfer
from hybridcheck.simulator.world import Process, world
from hybridcheck_reference import events
from hybridcheck_reference.events import Audit, Event, Link, Request, Role, Tier

T = TypeVar("T", bound=Tracked)
N = TypeVar("N", bound="Node[Any]")
P = TypeVar("P", bound="Probe[Any]")
ROUTINE = (events.Cells, events.Emitted, events.Ran, events.Audit, events.InUse)

LINKS: dict[Kind, Link] = {
    "to host": "offload", "to device": "load", "to disk": "backup", "from disk": "prefetch", "network": "pd",
}  # fmt: skip


class Probe(Generic[N]):
    """Knows some of an engine's private names. Each module in a driver's `probes` has one, which it calls `PROBE`."""

    needs: ClassVar[tuple[str, ...]] = ()  # other probes, without which it is left out
    # A probe may also act for a step of the schedule, with any of these.
    pause: Callable[[Any], None]
    evict: Callable[[Tier], None]
    flush: Callable[[], None]
    leak: Callable[[], None]  # takes a slot and never gives it back, for `driver test`

    def __init__(self, node: N) -> None:
        """Before the engine starts."""
        self.node, self.role, self.config, self.emit = node, node.role, node.config, node.emit

    def applies(self) -> bool:
        return True

    def attach(self) -> None:
        """Once it has started."""

    def before_forward(self, rows: Sequence[Any]) -> None: ...

    def after_forward(self, rows: Sequence[Any]) -> None: ...

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...

    def on_transfer(self, transfer: Transfer) -> bool:
        """Returns whether it knows whose the copy is, and so has timed it. See `Node.schedule`."""
        return False

    def audit(self, audit: Audit) -> None:
        """Adds its pools, tallies and entries."""

    def show_cache(self) -> None: ...

    def is_idle(self) -> bool:
        return True


class Node(ABC, Generic[T]):
    changes_per_audit = 1  # a large pool is audited less often, and always when it comes to rest

    def __init__(self, deployment: Any, role: Role, process: Process) -> None:
        self.deployment, self.role, self.process = deployment, role, process
        self.plan: Plan = deployment.plan
        self.config: Any = self.plan.config
        self.requests: dict[int, T] = {}  # those that it still has, by number
        self.newest: Request | None = None
        self._num_changes, self._has_stepped = 1 << 30, False  # since the last audit
        self._in_use: dict[str, int] = {}
        process.owner = self
        kinds = [_probe_class(name) for name in deployment.probe_names]
        with process:
            probes = [kind(self) for kind in kinds if {*kind.needs} <= {*deployment.probe_names}]
        self.probes = [probe for probe in probes if probe.applies()]
        self._left_out = [kind for kind in kinds if not any(type(probe) is kind for probe in probes)]

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def abort(self, tracked: T) -> None: ...

    @abstractmethod
    def run_step(self) -> None:
        """One iteration of its scheduler."""

    def has_work(self) -> bool:
        return bool(self.requests)

    def attach_probes(self) -> None:
        with self.process:
            for probe in self.probes:
                probe.attach()

    def probe(self, kind: type[P]) -> P | None:
        return next((probe for probe in self.probes if isinstance(probe, kind)), None)

    def needed(self, kind: type[P]) -> P:
        """For a probe that `needs` it."""
        return next(probe for probe in self.probes if isinstance(probe, kind))

    def act(self, verb: str, *arguments: object) -> None:
        """Through each probe that can."""
        actions = [getattr(probe, verb) for probe in self.probes if hasattr(probe, verb)]
        try:
            is_lacking = any(
                hasattr(each, verb) for each in (*self._left_out, *map(_probe_class, self.plan.without_probes))
            )
        except ImportError:
            is_lacking = True
        if is_lacking:
            raise Undrivable("they need a probe that does not fit", part="some_cases")
        with self.process:
            for action in actions:
                action(*arguments)

    def pause(self, tracked: T) -> None:
        self.act("pause", tracked)

    def evict(self, tier: Tier) -> None:
        self.act("evict", tier)
        self.emit(events.Flushed(self.role, tier))

    def flush(self) -> None:
        self.act("flush")

    def track(self, tracked: T) -> T:
        self.requests[tracked.number], self.newest = tracked, tracked.request
        return tracked

    def tracked(self, number: int) -> T:
        if number not in self.requests:
            raise TargetFault("ended-request", "it goes on with a request that it was never given, or that has ended")
        return self.requests[number]

    def emit(self, event: Event) -> None:
        self.deployment.events.append(event)
        self._num_changes += not isinstance(event, ROUTINE)

    def note_use(self, key: str, amount: int, unit: int = 1, least: int = 0) -> None:
        """Of a pool. See `events.InUse`."""
        if amount != self._in_use.get(key):
            self._in_use[key] = amount
            self.emit(events.InUse(self.role, key, amount, unit, least))

    def note_change(self) -> None:
        """Of the cache, that no event tells of."""
        self._num_changes += 1

    def step(self) -> None:
        if self.is_idle():
            return
        self._has_stepped = True
        with self.process:
            for probe in self.probes:
                probe.before_step()
            self.run_step()
            for probe in self.probes:
                probe.after_step()

    def is_idle(self) -> bool:
        with self.process:
            return not self.has_work() and all(probe.is_idle() for probe in self.probes)

    def before_forward(self, rows: Sequence[Row]) -> None:
        self.deployment.on_forward(rows)
        for probe in self.probes:
            probe.before_forward(rows)

    def after_forward(self, rows: Sequence[Row]) -> None:
        for probe in self.probes:
            probe.after_forward(rows)

    def on_transfer(self, transfer: Transfer) -> None:
        """One that no probe knows takes as long as the newest request's would, and does not fail."""
        if not any(probe.on_transfer(transfer) for probe in self.probes) and self.newest:
            transfer.num_steps = self.deployment.draw(self.newest, LINKS[transfer.kind])[0]
        self.deployment.on_transfer(transfer)

    def schedule(self, transfer: Transfer, request: Request, timed_as: Link | None = None) -> None:
        """It takes as long, and fails, as the case says of that request's next one on the link."""
        transfer.num_steps, fails = self.deployment.draw(request, LINKS[transfer.kind], timed_as)
        if fails:
            transfer.failure = self.config.pd_fault if transfer.kind == "network" else "status"

    def audit(self) -> None:
        """A wrong count stays wrong, so the pools are gone through only after other events than forward passes."""
        is_due = self._num_changes >= self.changes_per_audit or self.plan.with_contents
        if not (is_due or ((self._num_changes or self._has_stepped) and self.is_idle())):
            return
        self._num_changes, self._has_stepped, audit = 0, False, Audit(self.role, [], [], [])
        with self.process:
            for probe in self.probes:
                probe.audit(audit)
        if audit.pools:
            self.emit(audit)

    def show_cache(self) -> None:
        with self.process:
            for probe in self.probes:
                probe.show_cache()


def _probe_class(name: str) -> type[Probe[Any]]:
    kind: type[Probe[Any]] = import_module(f"{DRIVER}.probes.{name}").PROBE
    return kind


def current_rank() -> int:
    return int(world.process.member.rank) if world.process.member else 0


def current_node() -> Any:
    """That of the running thread."""
    return world.process.owner
