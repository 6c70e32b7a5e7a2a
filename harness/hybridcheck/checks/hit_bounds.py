"""What any cache may serve and which hits it must give, whatever its policy. docs/checks.md states these rules."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.history import History
from hybridcheck.checks.required_hits import RequiredHits
from hybridcheck.checks.run import Run, who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck_reference import events
from hybridcheck_reference.events import Event, Retains, Role, Tier


def check_hit_bounds(run: Run) -> Checked:
    checked, history = Checked(), History(run)
    # Two workers may share one storage tier.
    ever, beyond = dict[str, int](), dict[str, int]()
    followers, kept = {}, dict[tuple[Role, str], str]()
    for role in run.plan.roles:
        declared = {
            event.tier: event for _, event in run.decisions if isinstance(event, Retains) and event.worker == role
        }
        limits = Limits(history, role, *((ever, beyond) if run.plan.config.may_share_tiers else ({}, {})), kept)
        intended = [event for _, event in run.decisions if isinstance(event, events.Intends) and event.worker == role]
        but_for = {
            each.defect: RequiredHits(history, role, declared | {each.retains.tier: each.retains}, Checked())
            for each in intended
        }
        followers[role] = (limits, RequiredHits(history, role, declared, checked), but_for)
    resumed = (event for _, event in run.events if isinstance(event, events.Cells) and event.origin == "resumed")
    hazards = {(each.worker, each.request, each.end): each.hazard for each in resumed if each.hazard}
    for step, event in run.decisions:
        limits, required_hits, but_for = followers[event.worker]
        checked.findings += (_named(finding, event, hazards) for finding in limits.follow(step, event))
        if run.plan.config.engine_options:
            checked.not_checked["hits_owed"] = "`engine_options` may change what is cached, so no hit is required"
            continue
        checked.findings += (lost := [*required_hits.follow(step, event)])
        for defect, more in but_for.items():
            found = [replace(each, signature=f"{each.signature}.{defect}") for each in more.follow(step, event)]
            if not lost:
                checked.findings += found
    return checked


def _named(finding: Finding, event: Event, hazards: dict[tuple[Role, str, int], str]) -> Finding:
    """A hit on memory that was never computed is one defect, and accepting `hit.undue` would hide a clash of keys."""
    if not (isinstance(event, events.Matched | events.Loaded) and finding.signature.startswith("hit.undue")):
        return finding
    hazard = hazards.get((event.worker, event.request, event.position))
    return replace(finding, kind="state", signature=f"state.{hazard}") if hazard else finding


class Limits:
    """A tier may serve only what the worker has had, and after a flush at idle only what it has had since."""

    def __init__(
        self,
        history: History,
        role: Role,
        ever: dict[str, int],
        beyond: dict[str, int],
        kept: dict[tuple[Role, str], str],
    ) -> None:
        """Two say how far each request has got. `beyond` is for the host and storage, which feed each other.

        `kept` has each open session's last turn, which outlives a flush.
        """
        self._kept, self._closed, self._residents = kept, {""}, set[str]()
        self.history, self.role, self._ever, self._beyond = history, role, ever, beyond
        self._on_device: dict[str, int] = {}
        self._matched: dict[str, int] = {}
        self._num_emptied = 0  # tiers, since anything was last computed

    def follow(self, step: int, event: Event) -> Iterator[Finding]:
        match event:
            case events.Ran(chunks=chunks):
                for chunk in chunks:
                    self._reach(chunk.request, chunk.end)
            case events.Received(request=name, position=received):
                self._reach(name, received or self.history.length(name))
            case events.Matched(request=name, position=position):
                self._matched[name] = position
                self._residents.add(name)
                yield from self._check("device", name, position, self._on_device, step)
            case events.Loaded(request=name, position=position) if position > self._matched.get(name, 0):
                yield from self._check("host", name, position, self._beyond, step)
                self._reach(name, position)
            case events.Flushed(tier=tier, is_complete=True) if step in self.history.idle_steps:
                # A nearer tier may write back what it still has, so they count only in order.
                self._num_emptied += self.history.tiers[self._num_emptied :][:1] == (tier,)
                if tier == "device":
                    self._empty(self._on_device)
                if self._num_emptied == len(self.history.tiers):
                    self._empty(self._beyond)
            case events.Flushed() if self.history.is_done_in(step, "flush"):
                if not self._residents and len(self.history.tiers) == 1:  # or a copy may hold what it reads
                    self._empty(self._on_device)
            case events.Paused(request=name):
                self._residents.discard(name)
            case events.Finished(request=name, reason=reason):
                self._residents.discard(name)
                if reason in events.COMPLETE and (session := self.history.requests[name].session) not in self._closed:
                    self._kept[self.role, session] = name
            case events.Closed(session=session):
                self._closed.add(session)
                self._kept.pop((self.role, session), None)
            case events.Moved(link="offload" | "backup", request=name) if name not in self._beyond:
                self._beyond |= self._ever  # the flush itself started this copy

    def _empty(self, sources: dict[str, int]) -> None:
        for name in sources.keys() - self._kept.values():
            del sources[name]

    def _reach(self, name: str, position: int) -> None:
        self._num_emptied = 0
        for sources in (self._ever, self._on_device, self._beyond):
            sources[name] = max(position, sources.get(name, 0))

    def _check(self, tier: Tier, name: str, position: int, sources: dict[str, int], step: int) -> Iterator[Finding]:
        def has(sources: dict[str, int]) -> bool:
            return any(end >= position and self.history.shares(name, other, position) for other, end in sources.items())

        if not position or has(sources):
            return
        start = f"the {tier} tier resumes {who(name, self.role)} at {position}"
        if has(self._ever):
            message = f"{start}, from what a flush should have dropped"
            yield Finding("hit", f"hit.flushed.{tier}", message, step, harm=harm_to(name, position))
        else:
            limit = max((min(end, self.history.shared(name, other)) for other, end in self._ever.items()), default=0)
            message = f"{start}, but only {limit} of its tokens were ever computed"
            if len({request.namespace for request in self.history.requests.values()}) > 1:
                message += " in its namespace (cache salt)"
            yield Finding("hit", f"hit.undue.{tier}", message, step, harm=harm_to(name, position - limit))
