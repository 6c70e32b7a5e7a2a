"""The reference's cache rules run in lockstep with the target, and say what it must hit, cut, save and evict."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.checks.hits import describe
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding, Kind
from hybridcheck.execution.trace import Plan
from hybridcheck_reference import events
from hybridcheck_reference.config import MAX_TOKENS, Config, DeepseekV4Config, LightLLMConfig, SGLangConfig
from hybridcheck_reference.events import Event, Role, Tier
from hybridcheck_reference.rules.base import Impossible, Rules
from hybridcheck_reference.rules.lightllm.cache import LightLLMRules
from hybridcheck_reference.rules.prompts import Prefix, Prompts
from hybridcheck_reference.rules.sglang.cache import SGLangRules


class Departure(Exception):
    def __init__(self, name: str, message: str, kind: Kind = "hit") -> None:
        super().__init__(message)
        self.name, self.kind = name, kind


def check_policy(run: Run, paths: Counter[str], until_eviction: bool = False) -> Iterator[Finding]:
    """Reports the first departure only: after it, the two caches no longer hold the same things."""
    seen: Counter[str] = Counter()
    prompts, follower = run.prompts(), AmpleLockstep if until_eviction else Lockstep
    workers = {role: follower(run.plan, role, prompts, seen) for role in {run.plan.prefill_role, run.plan.decode_role}}
    step = 0
    try:
        for step, event in run.events:  # noqa: B007 (the handler names the step)
            workers[event.worker].follow(event)
        for worker in workers.values() if not run.trace.failure else ():
            worker.finish()
    except Departure as departure:
        yield Finding(departure.kind, f"{departure.kind}.{departure.name}", str(departure), step)
    except Impossible as impossible:
        yield Finding("accounting", "accounting.overcommitted", f"the scheduler {impossible}", step)
    else:
        paths += seen


class Lockstep:
    def __init__(self, plan: Plan, role: Role, prompts: Prompts, paths: Counter[str]) -> None:
        self.requests, self.role, self.prompts = plan.requests, role, prompts
        config = self._config(plan.config)
        self.rules: Rules
        if isinstance(config, SGLangConfig):
            self.rules = SGLangRules(config, role, prompts, paths)
        else:
            assert isinstance(config, LightLLMConfig)
            self.rules = LightLLMRules(config, role, prompts, paths)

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
                rules.num_tokens[request] += len(event.tokens)
            case events.Arrived(request=request):
                rules.arrive(request)
            case events.Matched(request=request):
                self._compare_hit("device", event, rules.match(request))
            case events.Loaded(request=request):
                self._compare_hit("host", event, rules.load(request))
            case events.Reserved(request=request):
                if event.promised not in (None, due := rules.reserve(request)):
                    message = f"{who(request, self.role)} is promised {event.promised} tokens, and {due} are due"
                    raise Departure("promise", message)
            case events.Received(request=request):
                rules.receive(request)
            case events.Discarded(request=request):
                rules.advance(request, rules.position(request))
            case events.Retired(request=request):
                rules.retire(request)
            case events.Paused(request=request):
                rules.release(request, is_complete=False)
            case events.Finished():
                self._finish_request(event)
            case events.Moved() if event.link != "pd":
                self._settle(event)
            case events.Flushed(tier=tier):
                rules.flush(tier)
            case events.Damaged():
                rules.host.damage()
            case events.Lost(component=component):
                rules.host.lose(events.PAGE_KINDS[component])

    def finish(self) -> None:
        for request, link, _ in self.rules.host.in_flight:
            raise Departure(f"missing-{link}", f"the {link} that {who(request, self.role)} was due never happened")

    def _config(self, config: Config) -> Config:
        return config

    def _compare_hit(self, tier: Tier, event: events.Matched | events.Loaded, due: int) -> None:
        if event.position != due:
            message = f"the {tier} tier resumes {who(event.request, self.role)} at {event.position}, and {due} is due"
            raise Departure(f"{'lost' if event.position < due else 'undue'}.{tier}", message)

    def _run(self, batch: events.Ran) -> None:
        """All of a batch's slots are taken before any checkpoint is, so eviction comes before stealing."""
        rules = self.rules
        for chunk in batch.chunks:
            start = rules.position(chunk.request)
            end = rules.chunk_end(chunk.request) if batch.phase == "prefill" else chunk.end
            if (chunk.start, chunk.end) != (start, end):
                subject = who(chunk.request, self.role)
                raise Departure("chunk", f"{subject} ran [{chunk.start}, {chunk.end}), and [{start}, {end}) is due")
            rules.allocate(chunk.request, chunk.num_slots)
        for chunk in batch.chunks:
            rules.advance(chunk.request, chunk.end)
            due = (rules.after_prefill if batch.phase == "prefill" else rules.after_decode)(chunk.request)
            if chunk.checkpoint != due:
                took, wanted = (f"a {size}" if size else "no" for size in (chunk.checkpoint, due))
                subject = who(chunk.request, self.role)
                message = f"{subject} took {took} checkpoint at {chunk.end}, and {wanted} checkpoint is due"
                raise Departure("checkpoint", message)

    def _settle(self, moved: events.Moved) -> None:
        subject = f"the {moved.link} of {who(moved.request, self.role)}"
        if (transfer := (moved.request, moved.link, moved.ordinal)) not in self.rules.host.in_flight:
            raise Departure(f"undue-{moved.link}", f"{subject} was not due")
        due = self.rules.settle(transfer, self.requests[moved.request].fail.get(moved.link) != moved.ordinal)
        if moved.ok != due:
            verdict = "succeeded, although it was made to fail" if moved.ok else "failed for no reason in the schedule"
            raise Departure(f"{moved.link}-verdict", f"{subject} {verdict}")

    def _finish_request(self, event: events.Finished) -> None:
        subject = who(event.request, self.role)
        if isinstance(self.rules, LightLLMRules) and (event.request, "offload", 0) in self.rules.host.in_flight:
            raise Departure("unfinished-offload", f"{subject} gave up its memory with its offload still due")
        due = self.rules.hits.get(event.request, events.Hits())
        if event.hits.storage != due.storage:
            raise Departure("split", f"{subject} reports {describe(event.hits)}, and {describe(due)} is due")
        self.rules.release(event.request, event.reason == "length")

    def _compare_contents(self, audit: events.Audit) -> None:
        due = self.rules.contents()
        held = {(entry.tier, entry.page_kind, self._prefix(entry)): entry.resumable for entry in audit.entries}
        if held == due:
            return
        # What is missing comes first: it is the hit that users lose.
        tier, kind, prefix = key = next(key for key in [*due, *held] if held.get(key) != due.get(key))
        request, end = next(
            (request, end)
            for request, prompt in self.prompts.items()
            for end, name in prompt.prefixes.items()
            if name == prefix
        )
        page = f"request {request}'s {'window page' if kind == 'swa' else 'page'} that ends at {end}"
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


class AmpleLockstep(Lockstep):
    """For a cache whose copies end at once and whose victims are its own choice: it is followed until it picks one."""

    is_off_track = False

    def follow(self, event: Event) -> None:
        self.is_off_track = self.is_off_track or not self._can_follow(event)
        if not self.is_off_track and not isinstance(event, events.Audit):
            super().follow(event)
            while self.rules.host.in_flight:
                self.rules.settle(next(iter(self.rules.host.in_flight)), ok=True)

    def _compare_hit(self, tier: Tier, event: events.Matched | events.Loaded, due: int) -> None:
        """SGLang counts hits by node, and splits a new leaf before it counts, so its head misses the first."""
        self.is_off_track = tier == "host" and self._counts_hits and event.position < due
        if not self.is_off_track:
            super()._compare_hit(tier, event, due)

    def _can_follow(self, event: Event) -> bool:
        if isinstance(event, events.Flushed) and event.tier == "host":
            return not self.rules.device_contents()  # upstream spares the host copy of a node that is on the device
        return not isinstance(event, events.Evicted | events.Damaged | events.Lost)

    def _config(self, config: Config) -> Config:
        assert isinstance(config, DeepseekV4Config)
        self._counts_hits = config.hicache_write_policy == "write_through_selective"
        ample = replace(config, chunked_prefill_size=config.chunk_tokens, device_tokens=MAX_TOKENS, window_tokens=None)
        return replace(ample, host_pages=MAX_TOKENS // config.page_size if config.host_pages else 0)
