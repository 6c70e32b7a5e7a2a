"""What any cache may serve and what it owes, whatever its policy. docs/checks.md states these rules.

No lower bound is sound without the cache's word, since "never checkpoint" is a policy. So hits are owed by `Retains`.
"""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Retains, Role, Tier

TOKEN_BYTES = 8


def check_hit_bounds(run: Run) -> Checked:
    checked, history = Checked(), History(run)
    for role in run.plan.roles:
        own = [(step, event) for step, event in run.events if event.worker == role]
        declared = {event.tier: event for _, event in own if isinstance(event, Retains)}
        limits, debts = Limits(history, role), Debts(history, role, declared, checked)
        for step, event in own:
            checked.findings += limits.follow(step, event)
            checked.findings += debts.follow(step, event)
    return checked


class History:
    """What the requests share, and what the schedule says of each moment."""

    def __init__(self, run: Run) -> None:
        self.config, self.requests = run.plan.config, run.plan.requests
        self._tokens = {
            name: np.append(self.requests[name].prompt, np.array(outcome.tokens, np.int64)).tobytes()
            for name, outcome in run.outcomes.items()
        }
        self.tiers: list[Tier] = ["device"]
        self.tiers += ["host"] if self.config.host_pages else []
        self.tiers += ["storage"] if self.config.has_storage else []
        self.idle_steps: set[int] = set()  # no request has come since the last drain
        self.arrivals: dict[str, tuple[int, int]] = {}  # a request's step, and that of the last drain before it
        is_idle, drained = True, 0
        for number, step in enumerate(run.plan.steps, 1):
            if step == "drain":
                is_idle, drained = True, number
            elif step.submit:
                is_idle, self.arrivals[step.submit.id] = False, (number, drained)
            if is_idle:
                self.idle_steps.add(number)

    def length(self, name: str) -> int:
        return len(self.requests[name].prompt)

    def shares(self, a: str, b: str, num_tokens: int) -> bool:
        head = memoryview(self._tokens[a])[: num_tokens * TOKEN_BYTES]
        is_kin = self.requests[a].namespace == self.requests[b].namespace
        return is_kin and len(head) == num_tokens * TOKEN_BYTES and self._tokens[b].startswith(head)

    def shared(self, a: str, b: str) -> int:
        if not self.shares(a, b, 1):
            return 0
        count = min(len(self._tokens[a]), len(self._tokens[b])) // TOKEN_BYTES
        first, second = (np.frombuffer(self._tokens[name], np.int64, count) for name in (a, b))
        return int(np.append(first != second, True).argmax())


class Limits:
    """A tier may serve only what the worker has had, and after a flush at idle only what it has had since."""

    def __init__(self, history: History, role: Role) -> None:
        self.history, self.role = history, role
        self._ever: dict[str, int] = {}  # how far each request has got
        self._on_device: dict[str, int] = {}
        self._beyond: dict[str, int] = {}  # the host and storage, which feed each other
        self._matched: dict[str, int] = {}
        self._emptied: list[Tier] = []

    def follow(self, step: int, event: Event) -> Iterator[Finding]:
        match event:
            case events.Ran(chunks=chunks):
                for chunk in chunks:
                    self._reach(chunk.request, chunk.end)
            case events.Received(request=name):
                self._reach(name, self.history.length(name))
            case events.Matched(request=name, position=position):
                self._matched[name] = position
                yield from self._check("device", name, position, self._on_device, step)
            case events.Loaded(request=name, position=position) if position > self._matched.get(name, 0):
                yield from self._check("host", name, position, self._beyond, step)
                self._reach(name, position)
            case events.Flushed(tier=tier) if step in self.history.idle_steps:
                # A nearer tier may write back what it still has, so they count only in order.
                self._emptied += [tier] * (self.history.tiers[len(self._emptied) :][:1] == [tier])
                if tier == "device":
                    self._on_device.clear()
                if self._emptied == self.history.tiers:
                    self._beyond.clear()
            case events.Moved(link="offload" | "backup", request=name) if name not in self._beyond:
                self._beyond = dict(self._ever)  # the flush itself started this copy

    def _reach(self, name: str, position: int) -> None:
        self._emptied = []
        for sources in (self._ever, self._on_device, self._beyond):
            sources[name] = max(position, sources.get(name, 0))

    def _check(self, tier: Tier, name: str, position: int, sources: dict[str, int], step: int) -> Iterator[Finding]:
        def has(sources: dict[str, int]) -> bool:
            return any(end >= position and self.history.shares(name, other, position) for other, end in sources.items())

        if not position or has(sources):
            return
        start = f"the {tier} tier resumes {who(name, self.role)} at {position}"
        if has(self._ever):
            yield Finding("hit", f"hit.flushed.{tier}", f"{start}, from what a flush should have dropped", step)
        else:
            limit = max((min(end, self.history.shared(name, other)) for other, end in self._ever.items()), default=0)
            message = f"{start}, but only {limit} of its tokens were ever computed"
            yield Finding("hit", f"hit.undue.{tier}", message, step)


@dataclass
class Ledger:
    """One tier's. We count the room ourselves, so a cache cannot excuse a lost hit by evicting early."""

    retains: Retains
    capacity_tokens: int
    num_tokens: int = 0
    num_points: int = 0
    left: dict[str, list[int]] = field(default_factory=dict)  # the points that each ended request left, in order

    @property
    def has_room(self) -> bool:
        most = self.retains.capacity_points
        return self.num_tokens <= self.capacity_tokens and (most is None or self.num_points <= most)

    def points(self, length: int, computed: int, is_whole: bool = True) -> list[int]:
        """Of a prompt of `length`. One that was paused may not be recognised as having had a prompt's end."""
        retains, page = self.retains, self.retains.page_tokens
        last, every = computed if retains.in_output else length - 1, retains.every_tokens
        ends = [length - 1] * (retains.at_prompt_end and is_whole) + [computed] * retains.at_output_end
        return sorted({*(range(every, last + 1, every) if every else ()), *(end - end % page for end in ends)} - {0})


class Debts:
    """While there is room, a request's first admission is owed what earlier requests left and were shown."""

    def __init__(self, history: History, role: Role, declared: dict[Tier, Retains], checked: Checked) -> None:
        self.history, self.role, self.checked, config = history, role, checked, history.config
        if config.family.resumes_anywhere and role != "decode":
            declared.setdefault("device", Retains(role, "device", config.page_tokens, config.page_tokens))
        for tier in history.tiers[: 1 if role == "decode" else None]:
            if tier not in declared:
                owner = "a decode worker" if role == "decode" else f"a {config.family.name} cache"
                what = "hits_owed" if tier == "device" else f"lost_{tier}_hits"
                checked.not_checked[what] = f"{owner} owes none until it says what it retains"
        self._ledgers = {
            tier: Ledger(retains, config.device_tokens if retains.capacity_tokens is None else retains.capacity_tokens)
            for tier, retains in declared.items()
            if tier in history.tiers and "device" in declared and (tier == "device" or role != "decode")
        }
        self._counted: set[str] = set()  # in the room, for their present admission
        self._admissions: dict[str, list[int]] = {}  # where each resumed from the device
        self._resumed: dict[str, int] = {}  # the furthest, with any tier's help
        self._furthest: dict[str, int] = {}
        self._ended: dict[str, int] = {}  # in which step
        self._shown: dict[str, int] = {}
        self._flushed_under: set[str] = set()
        self._last_flush = 0
        self._copies_all = True  # false once an outer tier may lack a part of what a nearer one has
        self._owed: set[str] = set()

    def follow(self, step: int, event: Event) -> Iterator[Finding]:
        match event:
            case events.Arrived(request=name):
                self._count(name)
            case events.Matched(request=name, position=position):
                self._count(name)
                self._admissions.setdefault(name, []).append(position)
                self._resumed[name] = max(position, self._resumed.get(name, 0))
                if len(self._admissions[name]) == 1 and self._has_room("device"):
                    yield from self._collect("device", name, position, *self._due_on_device(name), step)
            case events.Loaded(request=name, position=position):
                self._resumed[name] = max(position, self._resumed.get(name, 0))
                for tier in self.history.tiers[1:] if len(self._admissions.get(name, ())) == 1 else ():
                    if self._has_room("device") and self._has_room(tier):
                        yield from self._collect(tier, name, position, *self._due_beyond(tier, name), step)
            case events.Ran(phase=phase, chunks=chunks):
                self._furthest |= {each.request: max(each.end, self._furthest.get(each.request, 0)) for each in chunks}
                if phase == "prefill" and "device" in self._ledgers:
                    self._ledgers["device"].num_points += len(chunks)  # a cache may take a checkpoint after any
                if any(chunk.request not in self._admissions for chunk in chunks):
                    self.checked.withhold("hits_owed", "the target does not say where a request has Matched")
            case events.Received(request=name):
                self._furthest[name] = self.history.length(name)
            case events.Paused(request=name):
                self._counted.discard(name)
            case events.Finished(request=name, reason="length") if name in self._admissions:
                self._leave(name, step)
            case events.Flushed(tier=tier):
                self._flush(tier, step)
            case events.Damaged() | events.Lost() | events.Moved(link="offload" | "backup" | "prefetch", ok=False):
                for tier in self.history.tiers[1:]:
                    self._flush(tier, step)

    def _has_room(self, tier: Tier) -> bool:
        return tier in self._ledgers and self._ledgers[tier].has_room

    def _count(self, name: str) -> None:
        length, config = self.history.length(name), self.history.config
        final = length + self.history.requests[name].max_new_tokens + config.mtp_step
        for ledger in self._ledgers.values() if name not in self._counted else ():
            ledger.num_tokens += final + 2 * ledger.retains.page_tokens
            ledger.num_points += len(ledger.points(length, final)) + 1  # and one for its live state
        self._counted.add(name)

    def _leave(self, name: str, step: int) -> None:
        self._ended[name] = step
        length, admissions = self.history.length(name), self._admissions[name]
        for tier, ledger in self._ledgers.items():
            # What the device had no room for, it may never have had to copy.
            if name in self._flushed_under if tier == "device" else not (self._copies_all and self._has_room("device")):
                continue
            is_closed = tier == "device" and self.history.config.family.resumes_anywhere
            points = ledger.points(length, self._furthest.get(name, 0), len(admissions) == 1)
            points = points[-1:] if ledger.retains.one_per_path else points
            ledger.left[name] = [point for point in points if is_closed or point > self._resumed[name]]
        is_kept = "device" in self._ledgers and not self._ledgers["device"].retains.one_per_path
        if admissions[0] and is_kept and name not in self._flushed_under:
            self._shown[name] = admissions[0]

    def _flush(self, tier: Tier, step: int) -> None:
        self._last_flush = step
        if ledger := self._ledgers.get(tier):
            ledger.left.clear()
        if tier != "device":
            self._copies_all = False
            return
        self._shown.clear()
        self._flushed_under |= self._admissions.keys()
        if ledger and step in self.history.idle_steps:
            ledger.num_tokens = ledger.num_points = 0

    def _is_passed(self, ledger: Ledger, name: str) -> bool:
        point, others = ledger.left[name][-1], self._furthest.items() if ledger.retains.one_per_path else ()
        return any(end > point and other != name and self.history.shares(name, other, point) for other, end in others)

    def _due_on_device(self, name: str) -> tuple[int, str]:
        history, ledger = self.history, self._ledgers["device"]
        debts = [(0, "")]
        for other, points in ledger.left.items():
            if points and history.shares(name, other, points[0]) and not self._is_passed(ledger, other):
                limit = min(history.shared(name, other), history.length(name) - 1) - ledger.retains.margin_tokens
                debts += [(point, f"request {other} left that point") for point in points[: bisect(points, limit)][-1:]]
        for other, position in self._shown.items():
            if history.length(other) <= history.length(name) and history.shares(name, other, history.length(other)):
                debts.append((position, f"request {other}, which it equals or extends, resumed there"))
        return max(debts, key=lambda debt: debt[0])

    def _due_beyond(self, tier: Tier, name: str) -> tuple[int, str]:
        """Only to the identical prompt, since a stored tail may serve no other, and only once all copies have ended."""
        history, ledger = self.history, self._ledgers[tier]
        (arrived, drained), length = history.arrivals[name], history.length(name)
        for other, points in ledger.left.items() if self._last_flush < arrived else ():
            if not points or self._is_passed(ledger, other):
                continue
            if (
                self._ended[other] <= drained
                and history.length(other) == length
                and history.shares(name, other, length)
            ):
                for point in points[: bisect(points, length - 1 - ledger.retains.margin_tokens)][-1:]:
                    return point, f"request {other}, with the same prompt, left that point"
        return 0, ""

    def _collect(self, tier: Tier, name: str, position: int, due: int, reason: str, step: int) -> Iterator[Finding]:
        if not due or due < (least := self._ledgers[tier].retains.min_tokens):
            return
        self.checked.examined["hits_owed"] += name not in self._owed
        self._owed.add(name)
        if due - position >= max(1, least):
            message = f"the {tier} tier resumes {who(name, self.role)} at {position}, and {due} is due"
            details = (f"{reason[0].upper()}{reason[1:]}, and there has been room for everything since.",)
            yield Finding("hit", f"hit.lost.{tier}", message, step, details)
