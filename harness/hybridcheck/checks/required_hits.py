"""The hits that a cache must give. They follow from its `Retains`, since "never checkpoint" is a valid policy."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import asdict

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.history import History
from hybridcheck.checks.run import who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Retains, Role, Tier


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

    def describe(self) -> tuple[str, str]:
        """A lost hit may be the declaration's fault."""
        plain, most = Retains(self.retains.worker), self.retains.capacity_points
        said = (f"{key}={value}" for key, value in asdict(self.retains).items() if value != getattr(plain, key))
        points = "no `capacity_points` is declared" if most is None else f"{self.num_points} of {most} points"
        room = f"Nothing had to be evicted: at most {self.num_tokens} of {self.capacity_tokens} tokens, and {points}."
        if not self.has_room:
            room = "A cache that drops a session for lack of room must say so, with `has_session` or a Closed event."
        return f"The target declares Retains({', '.join(said)}).", room

    def points(self, length: int, computed: int, is_whole: bool = True) -> list[int]:
        """Of a prompt of `length`. One that was paused may not be recognised as having had a prompt's end."""
        retains, page = self.retains, self.retains.page_tokens
        computed = max(0, computed - retains.unkeyed_tokens)
        last, every = computed if retains.in_output else length - 1, retains.every_tokens
        ends = []
        if retains.at_prompt_end and is_whole:
            ends.append(length - 1)
        if retains.at_output_end:
            ends.append(computed)
        if (interval := retains.decode_every_tokens) and is_whole and computed - computed % interval > length:
            ends.append(computed - computed % interval)
        return sorted({*(range(every, last + 1, every) if every else ()), *(end - end % page for end in ends)} - {0})


class RequiredHits:
    """While there is room, a request's first admission must hit what earlier requests cached or hit."""

    def __init__(self, history: History, role: Role, declared: dict[Tier, Retains], checked: Checked) -> None:
        self.history, self.role, self.checked, config = history, role, checked, history.config
        if config.family.resumes_anywhere and role != "decode":
            declared.setdefault("device", Retains(role, "device", config.page_tokens, config.page_tokens))
        for tier in history.tiers[: 1 if role == "decode" else None]:
            if tier not in declared:
                owner = "a decode worker" if role == "decode" else f"a {config.family.name} cache"
                what = "hits_owed" if tier == "device" else f"lost_{tier}_hits"
                checked.not_checked[what] = f"no hit is required of {owner} unless it declares `Retains`"
        self._ledgers = {
            tier: Ledger(retains, config.device_tokens if retains.capacity_tokens is None else retains.capacity_tokens)
            for tier, retains in declared.items()
            if tier in history.tiers and "device" in declared and (tier == "device" or role != "decode")
        }
        self._counted: set[str] = set()  # in the room, for their present admission
        self._paused: set[str] = set()  # and not run since
        self._admissions: dict[str, list[int]] = {}  # where each resumed from the device
        self._resumed: dict[str, int] = {}  # the furthest, with any tier's help
        self._furthest: dict[str, int] = {}
        self._ended: dict[str, int] = {}  # in which step
        self._shown: dict[str, int] = {}
        self._flushed_under: set[str] = set()
        self._last_flush = self._last_load = 0
        self._copies_all = True  # false once an outer tier may lack a part of what a nearer one has
        self._with_required_hit: set[str] = set()
        self._kept: dict[str, tuple[str, int]] = {}  # by open session: its last turn, and the point that it must hit
        self._closed = {""}
        self._maybe_on_device, self._maybe_on_host = set[str](), set[str]()  # requests, since each was last emptied

    def follow(self, step: int, event: Event) -> Iterator[Finding]:
        match event:
            case events.Arrived(request=name):
                self._count(name)
                self._maybe_on_device.add(name)
                self._maybe_on_host.add(name)
            case events.Matched(request=name, position=position):
                self._count(name)
                self._admissions.setdefault(name, []).append(position)
                self._resumed[name] = max(position, self._resumed.get(name, 0))
                if len(self._admissions[name]) == 1 and "device" in self._ledgers:
                    yield from self._check_hit("device", name, position, *self._required_on_device(name), step)
                self._furthest[name] = max(position + 1, self._furthest.get(name, 0))  # it may have taken the state
            case events.Loaded(request=name, position=position):
                self._resumed[name] = max(position, self._resumed.get(name, 0))
                if len(self._admissions.get(name, ())) == 1:
                    for tier in self.history.tiers[1:]:
                        if self._has_room("device") and self._has_room(tier):
                            yield from self._check_hit(tier, name, position, *self._required_beyond(tier, name), step)
                if position > self._admissions.get(name, [0])[-1]:
                    self._last_load = step
            case events.Ran(phase=phase, chunks=chunks):
                self._furthest |= {each.request: max(each.end, self._furthest.get(each.request, 0)) for each in chunks}
                self._paused -= {each.request for each in chunks}
                if phase == "prefill" and "device" in self._ledgers:
                    self._ledgers["device"].num_points += len(chunks)  # a cache may take a checkpoint after any
                if any(chunk.request not in self._admissions for chunk in chunks):
                    self.checked.lack_evidence("hits_owed", "the target sends no Matched event for a request")
            case events.Received(request=name, position=received):
                self._furthest[name] = received or self.history.length(name)
            case events.Paused(request=name):
                self._counted.discard(name)
                self._paused.add(name)
            case events.Rewound(request=name, position=position):
                self._admissions.setdefault(name, []).append(position)
            case events.Finished(request=name, reason="length" | "stop") if name in self._admissions:
                if name not in self._paused:  # or a step in flight has ended it, and it had nothing left to cache
                    self._leave(name, step)
                self._keep(name)
            case events.Closed(session=session):
                if self.history.is_done_in(step, "close_session") or not self._has_room("device"):
                    self._closed.add(session)
                    self._kept.pop(session, None)
            case events.Flushed(tier=tier, is_complete=is_complete):
                self._flush(tier, step, is_complete)
            case (
                events.Damaged()
                | events.Lost()
                | events.Moved(link="offload" | "backup" | "prefetch" | "load", ok=False)
            ):
                for tier in self.history.tiers[1:]:
                    self._flush(tier, step, is_complete=True)

    def _has_room(self, tier: Tier) -> bool:
        return tier in self._ledgers and self._ledgers[tier].has_room

    def _count(self, name: str) -> None:
        length, config = self.history.length(name), self.history.config
        final = length + self.history.requests[name].max_new_tokens + config.mtp_step
        if name not in self._counted:
            for ledger in self._ledgers.values():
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
            computed = min(self._furthest.get(name, 0), max(length, self.history.num_computed(name)))
            points = ledger.points(length, computed, len(admissions) == 1)
            points = points[-1:] if ledger.retains.one_per_path else points
            if not ledger.retains.keeps_shared_points:
                points = [point for point in points if not self._has_another_reached(name, point)]
            ledger.left[name] = [point for point in points if is_closed or point > self._resumed[name]]
        is_kept = "device" in self._ledgers and not self._ledgers["device"].retains.one_per_path
        if admissions[0] and is_kept and name not in self._flushed_under:
            self._shown[name] = admissions[0]

    def _keep(self, name: str) -> None:
        """What was there as the turn ended must be hit from then on, however short of room the cache becomes."""
        if (session := self.history.requests[name].session) in self._closed:
            return
        points, (other, pinned) = [0], self._kept.get(session, (name, 0))
        if (ledger := self._ledgers.get("device")) and self.role != "decode" and ledger.retains.pins_sessions:
            if ledger.has_room:
                points += [*ledger.left.get(name, ()), self._shown.get(name, 0)]
            is_continued = self.history.shares(name, other, pinned) and pinned <= self._furthest[name]
            if is_continued and not ledger.retains.one_per_path:
                points.append(pinned)
        self._kept[session] = name, max(points)

    def _flush(self, tier: Tier, step: int, is_complete: bool) -> None:
        self._last_flush = step
        if ledger := self._ledgers.get(tier):
            ledger.left.clear()
        is_emptied = is_complete and step in self.history.idle_steps and not self._kept
        if tier == "host" and is_emptied and self.history.is_done_in(step, "evict"):
            self._maybe_on_host = {*self._maybe_on_device}
        if tier != "device":
            self._copies_all = False
            return
        self._shown.clear()
        self._flushed_under |= self._admissions.keys()
        if is_emptied:
            self._maybe_on_device.clear()
        if ledger and is_emptied:
            ledger.num_tokens = ledger.num_points = 0

    def _is_passed(self, ledger: Ledger, name: str) -> bool:
        point = ledger.left[name][-1]
        return ledger.retains.one_per_path and self._has_another_reached(name, point, beyond=1)

    def _has_another_reached(self, name: str, point: int, beyond: int = 0) -> bool:
        """With the same tokens up to that point."""
        others = (other for other, end in self._furthest.items() if other != name and end >= point + beyond)
        return any(self.history.shares(name, other, point) for other in others)

    def _may_have_moved_past(self, limit: int, name: str, point: int) -> bool:
        """A step in flight as the request stopped may have put the next decode point in this one's place."""
        interval = self._ledgers["device"].retains.decode_every_tokens
        if not interval or point <= self.history.length(name):
            return False
        return limit < point + interval <= min(self._furthest[name], self.history.num_computed(name) + 1)

    def _required_on_device(self, name: str) -> tuple[int, str]:
        history, ledger = self.history, self._ledgers["device"]
        hits = [(0, "")]
        for session, (other, point) in self._kept.items():
            if (
                point
                and history.length(name) > self._furthest[other] + ledger.retains.margin_tokens
                and history.shares(name, other, self._furthest[other])
            ):
                hits.append((point, f"session {session} pins that prefix of request {other}"))
        if not ledger.has_room:
            return max(hits)
        for other, points in ledger.left.items():
            if points and history.shares(name, other, points[0]) and not self._is_passed(ledger, other):
                limit = min(history.shared(name, other), history.length(name) - 1) - ledger.retains.margin_tokens
                usable = points[: bisect(points, limit)]
                if usable and self._may_have_moved_past(limit, other, usable[-1]):
                    usable.pop()
                hits += [(point, f"request {other} cached that prefix") for point in usable[-1:]]
        for other, position in self._shown.items():
            if history.length(other) <= history.length(name) and history.shares(name, other, history.length(other)):
                hits.append(
                    (position, f"request {other} hit that many tokens, and this prompt equals or extends its prompt")
                )
        return max(hits, key=lambda hit: hit[0])

    def _required_beyond(self, tier: Tier, name: str) -> tuple[int, str]:
        """Only to the identical prompt, since a stored tail may serve no other, and only once all copies have ended."""
        history, ledger = self.history, self._ledgers[tier]
        (arrived, drained), length = history.arrivals[name], history.length(name)
        request = history.requests[name]
        is_slow = request.delay or "load" in request.fail  # a cache may give up waiting for its copies
        is_slow = is_slow or (self._last_load > drained and not ledger.retains.shares_loads)
        if is_slow or self._last_flush >= arrived:
            return 0, ""
        if self._admissions[name][0] and not ledger.retains.extends_device_hits:
            return 0, ""
        for other, points in ledger.left.items():
            is_same = history.length(other) == length and history.shares(name, other, length)
            if points and is_same and self._ended[other] <= drained and not self._is_passed(ledger, other):
                for point in points[: bisect(points, length - 1 - ledger.retains.margin_tokens)][-1:]:
                    return point, f"request {other}, with the same prompt, cached that prefix"
        return 0, ""

    def _skipped_on_host(self, name: str, position: int) -> int:
        """How many more tokens the host may hold, as too few to load. Storage is asked only for those after them."""
        if not (host := self._ledgers.get("host")):
            return 0
        shared = max((self.history.shared(name, other) for other in self._maybe_on_host - {name}), default=0)
        return max(0, min(shared - position, host.retains.min_tokens - 1))

    def _check_hit(
        self, tier: Tier, name: str, position: int, required: int, reason: str, step: int
    ) -> Iterator[Finding]:
        if not required or required < (least := self._ledgers[tier].retains.min_tokens):
            return
        self.checked.examined["hits_owed"] += name not in self._with_required_hit
        self._with_required_hit.add(name)
        skipped = self._skipped_on_host(name, position) if tier == "storage" else 0
        if required - position - skipped >= max(1, least):
            message = f"the {tier} tier resumes {who(name, self.role)} at {position}, but should resume at {required}"
            details = (f"{reason[0].upper()}{reason[1:]}.", *self._ledgers[tier].describe())
            yield Finding("hit", f"hit.lost.{tier}", message, step, details, harm_to(name, required - position))
