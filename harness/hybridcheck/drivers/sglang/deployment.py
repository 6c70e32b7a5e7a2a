"""The session of one run: its nodes, and the clock, the network and the storage folder that they share."""

import shutil
import tempfile
from pathlib import Path

from hybridcheck.drivers.sglang.hazards import Hazards
from hybridcheck.drivers.sglang.network import Network
from hybridcheck.drivers.sglang.source import Source, their
from hybridcheck.drivers.sglang.tiers import Clock
from hybridcheck.drivers.sglang.worker import Worker
from hybridcheck.execution.runner import IDLE_STEPS
from hybridcheck.execution.trace import Plan
from hybridcheck.session.damage import Damage
from hybridcheck.session.event_queue import EventQueue
from hybridcheck.targets.sglang.files import stored_files
from hybridcheck_reference import events
from hybridcheck_reference.events import Request, StoredComponent, Tier


class Deployment(EventQueue):
    def __init__(self, source: Source, plan: Plan) -> None:
        super().__init__()
        self.source, self.plan, self.network, self.clock = source, plan, Network(), Clock()
        self.numbers = {name: number for number, name in enumerate(plan.requests, 1)}
        self.storage, self._damage = Path(tempfile.mkdtemp()), Damage()
        self.workers: list[Worker] = []
        self.hazards = Hazards(plan.config)  # which the nodes share through storage
        self.prefill_hits: dict[int, int] = {}  # by request, in all tiers
        self._was_quiet = False

    def start(self) -> None:
        self.workers = [Worker(self, "main")]

    def close(self) -> None:
        shutil.rmtree(self.storage)

    def submit(self, request: Request) -> None:
        for worker in self.workers:
            worker.submit(request)

    def abort(self, request_id: str) -> None:
        for worker in self.workers:
            if tracked := worker.requests.get(self.numbers[request_id]):
                tracked.is_aborted = True
                worker.node.inbox.append(their.AbortReq(rid=tracked.rid))

    def pause(self, request_id: str) -> None:
        self.workers[-1].pause(self.numbers[request_id])

    def flush(self) -> None:
        for worker in self.workers:
            worker.flush()

    def evict(self, tier: Tier) -> None:
        """With no request left, the copies that it starts are let end, so that the next tier can be emptied too."""
        for worker in self.workers:
            worker.evict(tier)
        for _ in range(IDLE_STEPS):
            if self.is_idle() or any(worker.requests for worker in self.workers):
                break
            self.step()

    def close_session(self, name: str) -> None:
        for worker in self.workers:
            worker.node.inbox.append(their.CloseSessionReqInput(session_id=name))
            worker.tell(events.Closed(worker.role, name))

    def damage_storage(self, bit: int) -> None:
        self._damage.flip(stored_files(self.storage), bit)
        self.events += [events.Damaged(worker.role) for worker in self.workers]

    def lose_storage(self, component: StoredComponent) -> None:
        for path in stored_files(self.storage, component):
            path.unlink()
        self.events += [events.Lost(worker.role, component) for worker in self.workers]

    def step(self) -> None:
        self.clock.tick(self._was_quiet)
        self.take_turns()
        self._was_quiet = all(isinstance(event, events.Audit) for event in self.events)

    def take_turns(self) -> None:
        self.workers[0].step()

    def is_idle(self) -> bool:
        return self.clock.is_idle and all(worker.is_idle() for worker in self.workers)

    def audit(self) -> None:
        for worker in self.workers:
            worker.audit()
