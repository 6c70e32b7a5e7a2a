"""A finished run as the checks see it: the trace, what was asked, and what became of each request."""

from dataclasses import dataclass, field

from hybridcheck.case import Case
from hybridcheck.oracle import Oracle
from hybridcheck.trace import Plan, Trace
from hybridcheck_reference.events import Arrived, Emitted, Finished, Hits, Loaded, Matched, Role
from hybridcheck_reference.model import Pass
from hybridcheck_reference.rules.prompts import Prompts


@dataclass
class Visit:
    """A request's stay on one worker."""

    admitted_step: int | None = None
    matched: int = 0  # at its first admission
    loaded: int = 0
    found_on_host: int = 0
    resumed: list[int] = field(default_factory=list)  # what it matched after each pause
    finished: Finished | None = None
    finished_step: int = 0

    @property
    def reused(self) -> Hits:
        """What was really not computed. Only the split between host and storage is the target's word."""
        beyond_device = self.loaded - self.matched
        storage = min(beyond_device, self.finished.hits.storage) if self.finished else 0
        return Hits(self.matched, beyond_device - storage, storage)


@dataclass
class Outcome:
    tokens: list[int] = field(default_factory=list)
    token_steps: list[int] = field(default_factory=list)
    visits: dict[Role, Visit] = field(default_factory=dict)


class Run:
    def __init__(self, case: Case, plan: Plan, oracle: Oracle, trace: Trace) -> None:
        self.case, self.plan, self.oracle, self.trace = case, plan, oracle, trace
        self.events = list(trace)
        self.doubts: list[str] = []  # what could be neither confirmed nor faulted
        self._passes: dict[str, Pass] = {}
        self.outcomes = {request: Outcome() for request in plan.requests}
        for step, event in self.events:
            if isinstance(event, Emitted):
                self.outcomes[event.request].tokens += event.tokens
                self.outcomes[event.request].token_steps += [step] * len(event.tokens)
            elif isinstance(event, Arrived | Matched | Loaded | Finished):
                visit = self.outcomes[event.request].visits.setdefault(event.worker, Visit())
                if isinstance(event, Finished):
                    visit.finished, visit.finished_step = event, step
                elif isinstance(event, Arrived):
                    visit.found_on_host = event.host_tokens
                elif isinstance(event, Loaded):
                    visit.loaded = visit.loaded if visit.resumed else event.position
                elif visit.admitted_step is None:
                    visit.admitted_step, visit.matched, visit.loaded = step, event.position, event.position
                else:
                    visit.resumed.append(event.position)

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
        return self.outcomes[request].visits.get(role, Visit()).reused


def who(request: str, role: Role) -> str:
    return f"request {request}" if role == "main" else f"request {request} on the {role} worker"
