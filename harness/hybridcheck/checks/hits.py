"""Hits must be those that the case expects, and those that the target reports."""

from collections.abc import Collection
from itertools import takewhile
from typing import get_args

from hybridcheck.checks.checked import Checked
from hybridcheck.checks.history import History
from hybridcheck.checks.run import Run, WorkerStay, who
from hybridcheck.core.findings import Finding, harm_to
from hybridcheck.schedule.case import Expect
from hybridcheck_reference.events import (
    PAGE_KINDS,
    Arrived,
    Evicted,
    Finished,
    Flushed,
    Hits,
    Lost,
    Matched,
    Ran,
    Retains,
    Role,
    Tier,
)

TIERS: tuple[Tier, ...] = get_args(Tier)
NO_DECODE_CACHE, NO_PINS = "expect_decode", "expect_in_sessions"  # keys of `not_checked`


def check_expectations(run: Run, tainted: Collection[str] = ()) -> Checked:
    checked = Checked()
    for request, submit in run.case.submits().items():
        if tainted and _rests_on(run, request, tainted):
            continue
        outcome = run.outcomes[request]
        for role in run.plan.roles:
            if not (expect := submit.expect_decode if role == "decode" else submit.expect):
                continue
            if lack := _declared_lack(run, request, role, expect):
                checked.not_checked.update([lack])
                continue
            if not (stay := outcome.stays.get(role)):
                checked.not_checked["expect"] = f"the {role} worker reported no hits for a request with an `expect`"
                if outcome.tokens and not (role == "prefill" and _needed_no_prefill(run, request)):
                    checked.missing_evidence.add("expect")
                continue
            for tier in TIERS:
                expected, reused = getattr(expect, tier), getattr(stay.reused, tier)
                if expected is not None and expected != reused:
                    message = (
                        f"{who(request, role)} reused {reused} tokens from {tier}, and the case expects {expected}"
                    )
                    step = stay.admitted_step or stay.finished_step
                    harm = harm_to(request, abs(reused - expected))
                    checked.findings.append(Finding("hit", f"hit.expect.{tier}", message, step, harm=harm))
    return checked


def _rests_on(run: Run, request: str, tainted: Collection[str]) -> bool:
    """Whether it is tainted, or its prompt goes on with the output that a tainted request should have had."""
    history = History(run)
    shorter = (other for other in tainted if history.length(other) < history.length(request))
    return request in tainted or any(history.shares(request, other, history.length(other)) for other in shorter)


def _declared_lack(run: Run, request: str, role: Role, expect: Expect) -> tuple[str, str] | None:
    """A case counts on the tiers of its config, and on sessions being pinned. A worker may say that it has neither."""
    declared = [event for _, event in run.decisions if isinstance(event, Retains) and event.worker == role]
    if role == "decode":
        for each in declared:
            counts_on_it = each.tier == "device" or expect.host or expect.storage
            if each.capacity_tokens == 0 and each.tier in run.plan.config.tiers and counts_on_it:
                return NO_DECODE_CACHE, f"the decode worker has no cache in its {each.tier} tier for this model"
    if not all(each.pins_sessions for each in declared):
        history, num_tokens = History(run), expect.device or run.plan.config.page_tokens
        earlier = takewhile(lambda each: each.id != request, run.plan.requests.values())
        if any(turn.session and history.shares(request, turn.id, num_tokens) for turn in earlier):
            return NO_PINS, "the target does not pin sessions"
    return None


def _needed_no_prefill(run: Run, request: str) -> bool:
    return run.outcomes[request].stays.get("decode", WorkerStay()).matched + 1 == len(run.plan.requests[request].prompt)


def check_reported_hits(run: Run) -> Checked:
    """Users are billed and dashboards drawn by these numbers."""
    checked = Checked()
    for request, outcome in run.outcomes.items():
        for role, stay in outcome.stays.items():
            reported = stay.finished.hits if stay.finished else stay.reused
            for tier in TIERS:
                if getattr(reported, tier) != getattr(stay.reused, tier):
                    cause, details = _explain(stay, reported, tier)
                    message = f"{who(request, role)} reports {describe(reported)}, but reused {describe(stay.reused)}"
                    signature = f"hit.reported.{tier}.{cause}"
                    harm = harm_to(request, abs(getattr(reported, tier) - getattr(stay.reused, tier)))
                    checked.findings.append(Finding("hit", signature, message, stay.finished_step, details, harm))
    return checked


def check_promises(run: Run) -> Checked:
    """A prefill worker does not send what a decode worker says it has, so storage must count only whole pages."""
    checked, fills_on_eviction = Checked(), False
    lacking = ""  # what no page in storage has, for as long as nothing can have been stored since
    for step, event in run.decisions:
        match event:
            case Retains(tier="storage"):
                fills_on_eviction = event.fills_on_eviction
            case Lost(component=component) if PAGE_KINDS[component] == "kv":
                lacking = f"its {component} file"
            case Flushed(tier="storage"):
                lacking = "any file"
            case Ran() | Finished():
                lacking = ""
            case Flushed() | Evicted() | Matched() if fills_on_eviction:
                lacking = ""
            case Arrived(request=request, promised=promised) if promised and lacking:
                message = f"storage promises {who(request, event.worker)} {promised} tokens, and can restore none"
                details = (f"No stored page has {lacking}.",)
                harm = harm_to(request, promised)
                checked.findings.append(Finding("hit", "hit.over-promise", message, step, details, harm))
    return checked


def _explain(stay: WorkerStay, reported: Hits, tier: Tier) -> tuple[str, tuple[str, ...]]:
    """Names a miscount by where its number comes from, so that accepting one does not hide the others."""
    if tier == "device" and reported.device in stay.resumed:
        return "after-pause", ("That is what it matched on resuming after a pause.",)
    if tier == "host" and not stay.reused.host and reported.host == stay.found_on_host - stay.matched:
        return "not-loaded", ("That is what was found on the host, although it was not loaded.",)
    if tier == "storage" and reported.storage == stay.fetched > stay.reused.storage:
        return "as-fetched", ("That is all that was read from storage, although not all of it was loaded.",)
    return "too-high" if getattr(reported, tier) > getattr(stay.reused, tier) else "too-low", ()


def describe(hits: Hits) -> str:
    return f"device {hits.device}, host {hits.host}" + (f", storage {hits.storage}" if hits.storage else "")
