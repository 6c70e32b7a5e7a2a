"""The reference's cache rules run in lockstep with the target, and say what it must hit, cut, save and evict."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.hits import describe
from hybridcheck.checks.policies import POLICIES
from hybridcheck.checks.run import Run, who
from hybridcheck.checks.taints import Taints
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck.execution.trace import Plan
from hybridcheck_reference import events
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Event, Role, Tier
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.prompts import Prefix, Prompts

PAGE_NAMES = {"swa": "window page", "linear_att_state": "checkpoint"}


class Departure(Exception):
    """It concerns the request's first `end` tokens, or else all of its prompt."""

    def __init__(self, name: str, message: str, request: str, end: int | None = None, amount: int = 1) -> None:
        super().__init__(message)
        self.name, self.request, self.end, self.amount = name, request, end, amount


def check_policy(run: Run, taints: Taints, until_eviction: bool = False) -> Checked:
    """Adds its first departure from the policy to `taints`."""
    config, checked = run.plan.config, Checked()
    if not POLICIES[config.policy].has_rules(config):
        checked.lack_evidence(
            "policy", f"the {config.policy} policy has no rules for {run.case.family}; set follows_policy=False"
        )
        return checked
    follower = Follower(run.plan, run.prompts(), checked, until_eviction)
    for step, event in run.events:
        follower.see(step, event)
    if not run.trace.failure and not checked.findings:
        checked.findings += follower.unfinished(run.events[-1][0] if run.events else 0)
    if departure := follower.departure:
        end = departure.end or len(run.plan.requests[departure.request].prompt)
        taints.add(departure.request, end - 1, checked.findings[0])
    if checked.findings:
        checked.paths.clear()
        checked.not_checked["policy"] = "what followed the first departure from it"
    return checked


class Follower:
    """Follows all workers to the first departure only: after it, the two caches no longer hold the same things."""

    def __init__(self, plan: Plan, prompts: Prompts, checked: Checked, until_eviction: bool = False) -> None:
        kind = LockstepUntilEviction if until_eviction else Lockstep
        self._workers = {role: kind(plan, role, prompts, checked) for role in plan.roles}
        self._checked = checked
        self.departure: Departure | None = None

    def see(self, step: int, event: Event) -> None:
        if findings := self._checked.findings:
            return
        try:
            self._workers[event.worker].follow(event)
        except Departure as departure:
            self.departure, harm = departure, harm_to(departure.request, departure.amount)
            findings.append(Finding("hit", f"hit.{departure.name}", str(departure), step, harm=harm))
        except Impossible as impossible:
            message, harm = f"the scheduler {impossible}", ((f"the {event.worker} worker", 1),)
            findings.append(Finding("accounting", "accounting.overcommitted", message, step, harm=harm))

    def unfinished(self, step: int) -> Iterator[Finding]:
        for role, worker in self._workers.items():
            for request, link, _ in worker.rules.host.in_flight:
                message = f"the expected {link} of {who(request, role)} never happened"
                yield Finding("hit", f"hit.missing-{link}", message, step, harm=harm_to(request))


class Lockstep:
    def __init__(self, plan: Plan, role: Role, prompts: Prompts, checked: Checked) -> None:
        self.requests, self.role, self.prompts, self.checked = plan.requests, role, prompts, checked
        self.policy = POLICIES[plan.config.policy]
        self.rules = self.policy.rules(self._config(plan.config), role, prompts, checked.paths)
        self._with_required_hit: set[str] = set()
        self._variants: dict[Tier, str] = {}
        self._from_storage: dict[str, int] = {}  # where the target shows it, and does not only report it
        self._planned: dict[str, events.Chunk] = {}
        self._residents, self._loaded, self._closed = set[str](), set[str](), {""}

    def follow(self, event: Event) -> None:
        rules = self.rules
        match event:
            case events.Cells() | events.Held():
                pass
            case events.Retains(tier=tier, variant=variant):
                self._variants[tier] = variant
            case events.Audit():
                self._compare_contents(event)
            case events.Planned():
                self._allocate(event)
                self._planned |= {chunk.request: chunk for chunk in event.chunks}
            case events.Ran():
                self._run(event)
            case events.Holds(request=request):
                rules.hold(request, event.end)
            case events.Rewound(request=request):
                rules.advance(request, event.position)
            case events.Closed(session=session):
                self._closed.add(session)
                rules.close(session)
            case events.Emitted(request=request):
                rules.num_tokens[request] += len(event.tokens)
            case events.Arrived(request=request):
                rules.arrive(request)
            case events.Matched(request=request):
                self._residents.add(request)
                self._compare_hit("device", event, rules.match(request))
            case events.Loaded(request=request):
                matched = rules.position(request)
                ok = request in self._loaded or "load" not in self.requests[request].fail
                self._loaded.add(request)
                self._compare_hit("host", event, rules.load(request, ok))
                if event.host_end is not None:
                    self._from_storage[request] = max(0, event.position - max(matched, event.host_end))
            case events.Reserved(request=request):
                if event.promised not in (None, expected := rules.reserve(request)):
                    promised = f"{who(request, self.role)} is promised {event.promised} tokens"
                    message = f"{promised}, but the policy expects {expected}"
                    raise Departure("promise", message, request)
            case events.Received(request=request):
                rules.receive(request)
            case events.Discarded(request=request):
                rules.advance(request, rules.position(request))
            case events.Retired(request=request):
                rules.retire(request)
            case events.Paused(request=request):
                self._residents.discard(request)
                rules.release(request, is_complete=False)
            case events.Finished(request=request):
                self._residents.discard(request)
                self._finish_request(event)
            case events.Moved() if event.link not in ("pd", "load"):
                self._settle(event)
            case events.Flushed(tier=tier):
                rules.flush(tier)
            case events.Damaged():
                rules.host.damage()
            case events.Lost(component=component):
                rules.host.lose(events.PAGE_KINDS[component])

    def _config(self, config: Config) -> Config:
        return config

    def _compare_hit(self, tier: Tier, event: events.Matched | events.Loaded, expected: int) -> None:
        if expected and event.request not in self._with_required_hit:
            self._with_required_hit.add(event.request)
            self.checked.examined["hits_owed"] += 1
        if event.position != expected:
            resumes = f"the {tier} tier resumes {who(event.request, self.role)} at {event.position}"
            message = f"{resumes}, but should resume at {expected}"
            lost = f"lost.{tier}.{self._variants.get(tier, '')}".rstrip(".")
            name = lost if event.position < expected else f"undue.{tier}"
            raise Departure(name, message, event.request, max(event.position, expected), abs(expected - event.position))

    def _allocate(self, batch: events.Planned | events.Ran) -> None:
        rules = self.rules
        for chunk in batch.chunks:
            if chunk.request not in self._residents:
                raise Impossible(f"ran {who(chunk.request, self.role)}, which holds no memory")
            start, planned = rules.position(chunk.request), self._planned.pop(chunk.request, None)
            end = chunk.end if batch.phase == "decode" else planned.end if planned else rules.chunk_end(chunk.request)
            if (chunk.start, chunk.end) != (start, end):
                subject = who(chunk.request, self.role)
                message = f"{subject} ran [{chunk.start}, {chunk.end}), but the policy expects [{start}, {end})"
                raise Departure("chunk", message, chunk.request, min(chunk.end, end))
            if not planned:
                rules.allocate(chunk.request, chunk.num_slots)

    def _run(self, batch: events.Ran) -> None:
        """All of a batch's slots are taken before any checkpoint is, so eviction comes before stealing."""
        rules = self.rules
        self._allocate(batch)
        for chunk in batch.chunks:
            rules.advance(chunk.request, chunk.end)
            expected = (rules.after_prefill if batch.phase == "prefill" else rules.after_decode)(chunk.request)
            if chunk.checkpoint != expected:
                took, wanted = (f"a {size}" if size else "no" for size in (chunk.checkpoint, expected))
                subject = who(chunk.request, self.role)
                message = f"{subject} took {took} checkpoint at {chunk.end}, but the policy expects {wanted} checkpoint"
                raise Departure("checkpoint", message, chunk.request, chunk.end)

    def _settle(self, moved: events.Moved) -> None:
        subject = f"the {moved.link} of {who(moved.request, self.role)}"
        if (transfer := (moved.request, moved.link, moved.ordinal)) not in self.rules.host.in_flight:
            raise Departure(f"undue-{moved.link}", f"the policy does not expect {subject}", moved.request)
        if sorted(moved.order) == [*range(len(keys := self.rules.host.in_flight[transfer]))]:
            keys[:] = [keys[index] for index in moved.order]
        expected = self.rules.settle(transfer, self.requests[moved.request].fail.get(moved.link) != moved.ordinal)
        if moved.ok != expected:
            verdict = "succeeded, although it was made to fail" if moved.ok else "failed for no reason in the schedule"
            raise Departure(f"{moved.link}-verdict", f"{subject} {verdict}", moved.request)

    def _finish_request(self, event: events.Finished) -> None:
        subject = who(event.request, self.role)
        if self.policy.holds_until_offloaded and (event.request, "offload", 0) in self.rules.host.in_flight:
            message = f"{subject} gave up its memory before its offload"
            raise Departure("unfinished-offload", message, event.request)
        expected = self.rules.hits.get(event.request, events.Hits())
        hits = replace(event.hits, storage=self._from_storage.pop(event.request, event.hits.storage))
        if hits.storage != expected.storage:
            raise Departure(
                "split",
                f"{subject} reports {describe(hits)}, but the policy expects {describe(expected)}",
                event.request,
            )
        self.rules.release(event.request, is_complete := event.reason in events.COMPLETE)
        if is_complete and (session := self.requests[event.request].session) not in self._closed:
            self.rules.keep(event.request, session)

    def _compare_contents(self, audit: events.Audit) -> None:
        expected = self.rules.contents()
        held = {(entry.tier, entry.page_kind, self._prefix(entry)): entry.resumable for entry in audit.entries}
        if held == expected:
            return
        # What is missing comes first: it is the hit that users lose.
        tier, kind, prefix = key = next(key for key in [*expected, *held] if held.get(key) != expected.get(key))
        request, end = next(
            (request, end)
            for request, prompt in self.prompts.items()
            for end, name in prompt.prefixes.items()
            if name == prefix
        )
        page = f"request {request}'s {PAGE_NAMES.get(kind, 'page')} that ends at {end}"
        where = f"the {tier} tier" if self.role == "main" else f"the {self.role} worker's {tier} tier"
        if key not in held:
            raise Departure(f"dropped.{tier}", f"{where} lacks {page}, which the policy keeps", request, end)
        if key not in expected:
            raise Departure(
                f"kept.{tier}", f"{where} has {page}, which the policy evicts or never inserts", request, end
            )
        can, should = ("can", "should not") if held[key] else ("cannot", "should")
        message = f"{where} {can} resume from {page}, and by the policy it {should}"
        raise Departure(f"resumable.{tier}", message, request, end)

    def _prefix(self, entry: events.Entry) -> Prefix:
        prefix = self.prompts[entry.request].prefixes.get(entry.end)
        if prefix is None:
            message = (
                f"the {entry.tier} tier has a page of request {entry.request} that ends at {entry.end}, where none can"
            )
            raise Departure(f"misplaced.{entry.tier}", message, entry.request, entry.end)
        return prefix


class LockstepUntilEviction(Lockstep):
    """For a cache whose copies end at once and whose victims are its own choice: it is followed until it picks one."""

    is_off_track = False

    def follow(self, event: Event) -> None:
        self.is_off_track = self.is_off_track or not self._can_follow(event)
        if self.is_off_track:
            self.checked.not_checked["policy"] = "what followed the first eviction, damage or partial flush"
        elif not isinstance(event, events.Audit):
            super().follow(event)
            while self.rules.host.in_flight:
                self.rules.settle(next(iter(self.rules.host.in_flight)), ok=True)

    def _can_follow(self, event: Event) -> bool:
        if isinstance(event, events.Flushed) and event.tier == "host":
            return not self.rules.device_contents()  # upstream spares the host copy of a node that is on the device
        return not isinstance(event, events.Evicted | events.Damaged | events.Lost)

    def _config(self, config: Config) -> Config:
        return self.policy.with_ample_memory(config)
