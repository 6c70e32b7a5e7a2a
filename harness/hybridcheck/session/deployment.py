"""One run's nodes, and their clock. A driver's subclass starts them, and in PD plays the router between the two."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from hybridcheck.core.errors import Undrivable
from hybridcheck.execution.event_queue import EventQueue
from hybridcheck.execution.runner import IDLE_STEPS
from hybridcheck.execution.trace import Plan
from hybridcheck.session.misfits import DRIVER
from hybridcheck.session.node import Node
from hybridcheck.session.planted import Planter
from hybridcheck.session.witness import Row
from hybridcheck.simulator.stdlib import restart_uuids
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world
from hybridcheck_reference.events import Audit, Link, Request, Tier

N = TypeVar("N", bound=Node[Any])


class Deployment(EventQueue, Generic[N]):
    """Next to no time passes while anything happens, since a case says in steps how long each copy takes."""

    step_seconds = 0.0
    quiet_seconds = 1.0  # of each step that follows more than `quiet_steps` in which nothing happened or was due
    quiet_steps = 0

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        driver = sys.modules[DRIVER].DRIVER
        self.plan, self.nodes = plan, list[N]()  # in PD, the prefill node and the decode node
        self.numbers = {name: number for number, name in enumerate(plan.requests, 1)}
        self.by_number: dict[int, Request] = {}  # those that have come
        self.probe_names = [each for each in (*driver.request_probes, *driver.other_probes) if self._has(each)]
        self.is_fully_observed = all(map(self._has, driver.request_probes))
        if not self.is_fully_observed and any(each.lora or each.media for each in plan.requests.values()):
            raise Undrivable("they need a probe that does not fit", part="some_cases")
        self._ordinals, self._planter = Counter[tuple[str, Link]](), Planter(plan.planted)
        self._num_quiet, self._has_run = 0, False

    def submit(self, request: Request) -> None:
        self.by_number[self.numbers[request.id]] = request
        restart_uuids(self.numbers[request.id])  # an engine may put one in the request's ID, and keep those in a set
        self._planter.before_request(self.nodes)
        self.route(request)

    def route(self, request: Request) -> None:
        self.nodes[0].submit(request)

    def abort(self, request_id: str) -> None:
        for node in self.nodes:
            if tracked := node.requests.get(self.numbers[request_id]):
                with node.process:
                    node.abort(tracked)

    def pause(self, request_id: str) -> None:
        for node in self.nodes:
            if tracked := node.requests.get(self.numbers[request_id]):
                node.pause(tracked)

    def evict(self, tier: Tier) -> None:
        for node in self.nodes:
            node.evict(tier)

    def flush(self) -> None:
        for node in self.nodes:
            node.flush()

    def damage_storage(self, bit: int) -> None:
        raise NotImplementedError

    def step(self) -> None:
        self._has_run = False
        world.tick(self.quiet_seconds if self._num_quiet > self.quiet_steps else self.step_seconds)
        self.take_turns()
        is_quiet = not (self._has_run or world.is_busy) and all(isinstance(each, Audit) for each in self.events)
        self._num_quiet = self._num_quiet + 1 if is_quiet else 0

    def take_turns(self) -> None:
        for node in self.nodes:
            node.step()

    def finish_copies(self) -> None:
        """Lets those that are under way end, if no request is left."""
        for _ in range(IDLE_STEPS):
            if self.is_idle() or any(node.requests for node in self.nodes):
                break
            self.step()

    def is_idle(self) -> bool:
        return not world.is_busy and all(node.is_idle() for node in self.nodes)

    def audit(self) -> None:
        for node in self.nodes:
            node.audit()

    def show_cache(self) -> None:
        for node in self.nodes:
            node.show_cache()

    def close(self) -> None:
        """Its threads are still there."""

    def draw(self, request: Request, link: Link, timed_as: Link | None = None) -> tuple[int, bool]:
        """The steps that its next copy takes, and whether that fails. Only a probe can tell what a failure harmed."""
        ordinal, delays = self._ordinals[request.id, link], request.delay.get(timed_as or link) or (0,)
        self._ordinals[request.id, link] += 1
        return delays[ordinal % len(delays)], self.is_fully_observed and request.fail.get(link) == ordinal

    def on_forward(self, rows: Sequence[Row]) -> None:
        self._has_run = True
        self._planter.before_forward(rows)

    def on_transfer(self, transfer: Transfer) -> None:
        self._planter.on_transfer(transfer)

    def _has(self, probe: str) -> bool:
        return probe not in self.plan.without_probes
