"""The reference's cache rules run in lockstep with the target, and say what it must hit, cut, save and evict."""

from collections import Counter
from collections.abc import Iterator

from hybridcheck.checks.hits import describe
from hybridcheck.findings import Finding, Kind
from hybridcheck.run import Run, who
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Role, Tier
from hybridcheck_reference.rules.cache import CacheRules
from hybridcheck_reference.rules.device import Impossible
from hybridcheck_reference.rules.prompts import Prefix, Prompts


class Departure(Exception):
    def __init__(self, name: str, message: str, kind: Kind = "hit") -> None:
        super().__init__(message)
        self.name, self.kind = name, kind


def check_policy(run: Run, paths: Counter[str]) -> Iterator[Finding]:
    """Reports the first departure only: after it, the two caches no longer hold the same things."""
    prompts = Prompts(run.plan.config)
    for request in run.plan.requests.values():
        prompts.add(request)
    seen: Counter[str] = Counter()
    workers = {role: Lockstep(run, role, prompts, seen) for role in {run.plan.prefill_role, run.plan.decode_role}}
    step = 0
    try:
        for step, event in run.events:  # noqa: B007 (the handler names the step)
            workers[event.worker].follow(event)
        if not run.trace.failure:
            workers[run.plan.prefill_role].finish()
    except Departure as departure:
        yield Finding(departure.kind, f"{departure.kind}.{departure.name}", str(departure), step)
    except Impossible as impossible:
        yield Finding("accounting", "accounting.overcommitted", f"the scheduler {impossible}", step)
    else:
        paths += seen


class Lockstep:
    def __init__(self, run: Run, role: Role, prompts: Prompts, paths: Counter[str]) -> None:
        self.requests, self.role, self.prompts = run.plan.requests, role, prompts
        self.rules = CacheRules(run.plan.config, role, prompts, paths)
        self.num_tokens = {request: prompt.length for request, prompt in prompts.items()}

    def follow(self, event: Event) -> None:
        rules = self.rules
        match event:
            case events.Cells():
                pass
            case events.Audit():
                self._compare_contents(event)
            case events.Ran():
                self._run(event)
            case events.Emitted(request=request):
                self.num_tokens[request] += len(event.tokens)
            case events.Arrived(request=request):
                rules.arrive(request)
            case events.Matched(request=request):
                self._compare_hit("device", event, rules.match(request))
            case events.Loaded(request=request):
                self._compare_hit("host", event, rules.load(request))
            case events.Reserved(request=request):
                rules.device.allocate(request, self.prompts[request].length - rules.device.tenants[request].position)
            case events.Received(request=request):
                rules.device.advance(request, self.prompts[request].length)
            case events.Discarded(request=request):
                rules.device.advance(request, rules.device.tenants[request].position)
            case events.Retired(request=request):
                rules.retire(request)
            case events.Paused(request=request):
                rules.release(request)
            case events.Finished():
                self._finish_request(event)
            case events.Moved() if event.link != "pd":
                self._settle(event)
            case events.Flushed(tier=tier):
                rules.flush(tier)
            case events.Damaged():
                rules.damage_storage()

    def finish(self) -> None:
        for request, link in self.rules.host.in_flight:
            raise Departure(f"missing-{link}", f"the {link} that {who(request, self.role)} was due never happened")

    def _compare_hit(self, tier: Tier, event: events.Matched | events.Loaded, due: int) -> None:
        if event.position != due:
            message = f"the {tier} tier resumes {who(event.request, self.role)} at {event.position}, and {due} is due"
            raise Departure(f"{'lost' if event.position < due else 'undue'}.{tier}", message)

    def _run(self, batch: events.Ran) -> None:
        """All of a batch's slots are taken before any checkpoint is, so eviction comes before stealing."""
        device = self.rules.device
        for chunk in batch.chunks:
            start = device.tenants[chunk.request].position
            end = (
                device.chunk_end(chunk.request, self.num_tokens[chunk.request])
                if batch.phase == "prefill"
                else chunk.end
            )
            if (chunk.start, chunk.end) != (start, end):
                subject = who(chunk.request, self.role)
                raise Departure("chunk", f"{subject} ran [{chunk.start}, {chunk.end}), and [{start}, {end}) is due")
            device.allocate(chunk.request, chunk.num_slots)
        for chunk in batch.chunks:
            device.advance(chunk.request, chunk.end)
            due = device.checkpoint(chunk.request) if batch.phase == "prefill" else None
            if chunk.checkpoint != due:
                took, wanted = (f"a {size}" if size else "no" for size in (chunk.checkpoint, due))
                subject = who(chunk.request, self.role)
                message = f"{subject} took {took} checkpoint at {chunk.end}, and {wanted} checkpoint is due"
                raise Departure("checkpoint", message)

    def _settle(self, moved: events.Moved) -> None:
        subject = f"the {moved.link} of {who(moved.request, self.role)}"
        if (moved.request, moved.link) not in self.rules.host.in_flight:
            raise Departure(f"undue-{moved.link}", f"{subject} was not due")
        due = self.rules.host.settle(moved.request, moved.link, self.requests[moved.request].fail.get(moved.link) != 0)
        if moved.ok != due:
            verdict = "succeeded, although it was made to fail" if moved.ok else "failed for no reason in the schedule"
            raise Departure(f"{moved.link}-verdict", f"{subject} {verdict}")

    def _finish_request(self, event: events.Finished) -> None:
        subject = who(event.request, self.role)
        if (event.request, "offload") in self.rules.host.in_flight:
            raise Departure("unfinished-offload", f"{subject} gave up its memory with its offload still due")
        due = self.rules.hits.get(event.request, events.Hits())
        if event.hits.storage != due.storage:
            raise Departure("split", f"{subject} reports {describe(event.hits)}, and {describe(due)} is due")
        self.rules.release(event.request)

    def _compare_contents(self, audit: events.Audit) -> None:
        due = self.rules.contents()
        held = {(entry.tier, self._prefix(entry)): entry.resumable for entry in audit.entries}
        if held == due:
            return
        # What is missing comes first: it is the hit that users lose.
        tier, prefix = key = next(key for key in [*due, *held] if held.get(key) != due.get(key))
        request, end = next(
            (request, end)
            for request, prompt in self.prompts.items()
            for end, name in prompt.prefixes.items()
            if name == prefix
        )
        page = f"request {request}'s page that ends at {end}"
        where = f"the {tier} tier" if self.role == "main" else f"the {self.role} worker's {tier} tier"
        if key not in held:
            raise Departure(f"dropped.{tier}", f"{where} lacks {page}, which the policy keeps")
        if key not in due:
            raise Departure(f"kept.{tier}", f"{where} has {page}, which the policy evicts or never inserts")
        can, should = ("can", "should not") if held[key] else ("cannot", "should")
        raise Departure(f"resumable.{tier}", f"{where} {can} resume from {page}, and by the policy it {should}")

    def _prefix(self, entry: events.Entry) -> Prefix:
        prefix = self.prompts[entry.request].prefixes.get(entry.end)
        if prefix is None:
            message = (
                f"the {entry.tier} tier has a page of request {entry.request} that ends at {entry.end}, where none can"
            )
            raise Departure(f"misplaced.{entry.tier}", message)
        return prefix
