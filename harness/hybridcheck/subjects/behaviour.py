"""What a run did that a refactor must not change. Slot numbers, and which scheduler step did what, are left out."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from hybridcheck.checks.hits import describe
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Kind
from hybridcheck.subjects.costs import costs_of
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Role
from hybridcheck_reference.rules.prompts import Prefix

ASPECTS: dict[str, Kind] = {
    "tokens": "token",
    "endings": "token",
    "hits": "hit",
    "reported hits": "hit",
    "chunk cuts": "hit",
    "checkpoints": "hit",
    "evictions": "hit",
    "insertions": "hit",
    "KV events": "hit",
    "page bytes": "state",
    "PD pages": "accounting",
    "peak memory": "accounting",
    "preemptions": "hit",
    "recomputed tokens": "hit",
}
KINDS = {"": "", "kv": "", "swa": "window ", "linear_att_state": "state "}


class Item(NamedTuple):
    """Something that is cached, in words."""

    tier: str
    what: str
    is_state: bool = False


@dataclass(frozen=True)
class Moment:
    step: int
    fraction: float  # how far through the run's events, which orders moments within a step


class Behaviour:
    """`values[aspect][subject]` lists what was seen, in order, and `moments` when."""

    def __init__(self, run: Run) -> None:
        self.values: dict[str, dict[str, list[object]]] = {aspect: defaultdict(list) for aspect in ASPECTS}
        self.moments: dict[tuple[str, str], list[Moment]] = defaultdict(list)
        self.resumes: dict[str, list[int]] = defaultdict(list)  # by request, where each of its admissions did
        self._prompts = run.prompts()
        self._first_with: dict[Prefix, str] = {}
        for request in run.plan.requests.values():
            for prefix in self._prompts[request.id].prefixes.values():
                self._first_with.setdefault(prefix, request.id)
        self._cached: dict[Role, set[Item]] = defaultdict(set)
        self._listed: dict[Role, list[events.Entry]] = {}
        self._items: dict[tuple[Role, events.Entry], list[Item]] = {}
        for index, (step, event) in enumerate(run.events):
            self._now = Moment(step, index / len(run.events))
            self._see(event)
        # These come last, since another difference is mostly their cause.
        self._now, self.costs = Moment(len(run.plan.steps) + 1, 1.0), costs_of(run)
        for (aspect, subject), amount in self.costs.items():
            self._add(aspect, subject, amount)

    def _see(self, event: Event) -> None:
        match event:
            case events.Emitted(request=request):
                self._add("tokens", f"request {request}", *event.tokens)
            case events.Matched():
                self._add("hits", who(event.request, event.worker), f"a device hit of {event.position}")
                self.resumes[who(event.request, event.worker)].append(event.position)
            case events.Loaded():
                self._add("hits", who(event.request, event.worker), f"a total hit of {event.position}")
                self.resumes[who(event.request, event.worker)][-1:] = [event.position]
            case events.Finished():
                self._add("endings", who(event.request, event.worker), event.reason)
                self._add("reported hits", who(event.request, event.worker), describe(event.hits))
            case events.Ran(phase="prefill"):
                for chunk in event.chunks:
                    self._add("chunk cuts", who(chunk.request, event.worker), chunk.end)
                    if chunk.checkpoint:
                        self._add("checkpoints", who(chunk.request, event.worker), f"{chunk.checkpoint} at {chunk.end}")
            case events.Moved(link="pd"):
                self._add("PD pages", f"request {event.request}", f"{event.page_kind} [{event.start}, {event.end})")
            case events.Stored():
                name = self._name(event.request, event.end)
                page = f"the {event.tier} {_kind(event.page_kind)}page of {name} that ends at {event.end}"
                # A target may or may not write a page again that is still on its way.
                if event.content not in self.values["page bytes"][page]:
                    self._add("page bytes", page, event.content)
            case events.Announced():
                for verb, blocks in (("stored", event.stored), ("removed", event.removed)):
                    self._add("KV events", f"what the {event.worker} worker {verb}", *blocks)
            case events.Audit():
                self._see_contents(event)

    def _see_contents(self, audit: events.Audit) -> None:
        role = audit.worker
        if audit.entries == self._listed.get(role):
            return
        self._listed[role], cached = audit.entries, set[Item]()
        for entry in audit.entries:
            if (role, entry) not in self._items:
                self._items[role, entry] = self._describe(role, entry)
            cached.update(self._items[role, entry])
        before, self._cached[role] = self._cached[role], cached
        for item in sorted(before - cached):
            self._add("evictions", item.tier, item.what)
        for item in sorted(cached - before):
            self._add("checkpoints" if item.is_state else "insertions", item.tier, item.what)

    def _describe(self, role: Role, entry: events.Entry) -> list[Item]:
        tier = f"the {entry.tier} tier" + ("" if role == "main" else f" of the {role} worker")
        name, items = self._name(entry.request, entry.end), []
        if entry.tier == "device" or entry.resumable:
            if entry.page_kind == "linear_att_state":
                items.append(Item(tier, f"{name} state at {entry.end}", is_state=True))
            else:
                items.append(Item(tier, f"{name} {_kind(entry.page_kind)}[{entry.start}, {entry.end})"))
        if (entry.tier, entry.page_kind) == ("device", "kv") and entry.resumable:
            items.append(Item(tier, f"{name} checkpoint {entry.end}"))
        return items

    def _name(self, request: str, end: int) -> str:
        """Targets may name one prefix after different requests."""
        return self._first_with.get(self._prompts[request].prefixes.get(end, -1), request)

    def _add(self, aspect: str, subject: str, *values: object) -> None:
        self.values[aspect][subject] += values
        self.moments[aspect, subject] += [self._now] * len(values)


def _kind(page_kind: str) -> str:
    return KINDS.get(page_kind, f"{page_kind} ")
