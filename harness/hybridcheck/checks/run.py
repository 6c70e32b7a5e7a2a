"""A finished run as the checks see it: the trace, what was asked, and what became of each request."""

from dataclasses import dataclass, field

from hybridcheck.checks.oracle import Oracle
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.case import Case
from hybridcheck_reference.events import (
    Arrived,
    Audit,
    Cells,
    Emitted,
    Finished,
    Held,
    Hits,
    Loaded,
    Matched,
    Moved,
    Role,
)
from hybridcheck_reference.model import Pass
from hybridcheck_reference.rules.prompts import Prompts


@dataclass
class WorkerStay:
    """A request's stay on one worker."""

    admitted_step: int | None = None
    matched: int = 0  # at its first admission
    loaded: int = 0
    found_on_host: int = 0
    host_end: int | None = None  # of what it loaded, if the target says
    fetched: int = 0  # from storage to the host
    resumed: list[int] = field(default_factory=list)  # what it matched after each pause
    finished: Finished | None = None
    finished_step: int = 0

    @property
    def reused(self) -> Hits:
        """What was really not computed. Only the split between host and storage is the target's word."""
        beyond_device = self.loaded - self.matched
        said = self.finished.hits.storage if self.finished else 0
        storage = min(beyond_device, said if self.host_end is None else max(0, self.loaded - self.host_end))
        return Hits(self.matched, beyond_device - storage, storage)


@dataclass
class Outcome:
    tokens: list[int] = field(default_factory=list)
    token_steps: list[int] = field(default_factory=list)
    stays: dict[Role, WorkerStay] = field(default_factory=dict)


class Run:
    def __init__(self, case: Case, plan: Plan, oracle: Oracle, trace: Trace) -> None:
        self.case, self.plan, self.oracle, self.trace = case, plan, oracle, trace
        self.events = list(trace)
        self.decisions = [each for each in self.events if type(each[1]) not in (Cells, Held, Audit)]  # the few
        self._passes: dict[str, Pass] = {}
        self.outcomes = {request: Outcome() for request in plan.requests}
        for step, event in self.decisions:
            if isinstance(event, Emitted):
                self.outcomes[event.request].tokens += event.tokens
                self.outcomes[event.request].token_steps += [step] * len(event.tokens)
            elif isinstance(event, Moved) and event.link == "prefetch" and event.ok:
                if stay := self.outcomes[event.request].stays.get(event.worker):
                    stay.fetched = event.end - event.start
            elif isinstance(event, Arrived | Matched | Loaded | Finished):
                stay = self.outcomes[event.request].stays.setdefault(event.worker, WorkerStay())
                if isinstance(event, Finished):
                    stay.finished, stay.finished_step = event, step
                elif isinstance(event, Arrived):
                    stay.found_on_host = event.host_tokens
                elif isinstance(event, Loaded):
                    if not stay.resumed:
                        stay.loaded, stay.host_end = event.position, event.host_end
                elif stay.admitted_step is None:
                    stay.admitted_step, stay.matched, stay.loaded = step, event.position, event.position
                else:
                    stay.resumed.append(event.position)

    def reference(self, request: str) -> Pass:
        """The cells of the request's prompt, and of the output that the target gave it."""
        if request not in self._passes:
            self._passes[request] = self.oracle.run(request, self.outcomes[request].tokens)
        return self._passes[request]

    def prompts(self) -> Prompts:
        prompts = Prompts(self.plan.config)
        for name, request in self.plan.requests.items():
            prompts.add(request, self.outcomes[name].tokens)
        return prompts

    def reused(self, request: str, role: Role) -> Hits:
        return self.outcomes[request].stays.get(role, WorkerStay()).reused


def who(request: str, role: Role) -> str:
    return f"request {request}" if role == "main" else f"request {request} on the {role} worker"
