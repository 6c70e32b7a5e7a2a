"""Checks read a run, and say what they found and what they examined. They print nothing, and they know no target."""

from hybridcheck.checks.accounting import check_accounting
from hybridcheck.checks.checked import Checked, together
from hybridcheck.checks.contents import check_contents
from hybridcheck.checks.draft_kv import check_draft_kv
from hybridcheck.checks.handled import list_handled, with_likely_cause
from hybridcheck.checks.hit_bounds import check_hit_bounds
from hybridcheck.checks.hits import check_expectations, check_promises, check_reported_hits
from hybridcheck.checks.limits import check_limits
from hybridcheck.checks.lockstep import check_policy
from hybridcheck.checks.paths import count_paths
from hybridcheck.checks.progress import check_endings, check_handoffs, check_steps_in_flight
from hybridcheck.checks.run import Run
from hybridcheck.checks.state import check_copies, check_coverage, check_state
from hybridcheck.checks.taints import Taints, more_of
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.checks.unused import unused_keys
from hybridcheck.checks.write_back import check_write_back
from hybridcheck.core.findings import Finding, first_of_each, victim_name
from hybridcheck.execution.target import Capabilities


def check_run(run: Run, capabilities: Capabilities) -> Checked:
    """With the first finding of each signature, earliest first, and in each the harm that it did in the whole run."""
    if run.plan.config.engine_options:  # any of which may change the policy
        capabilities = capabilities.without_policy()
    wrong_cells = Taints(run)
    state = check_state(run, wrong_cells)
    parts = [state, check_contents(run, wrong_cells), check_copies(run), check_coverage(run)]
    parts += [check_draft_kv(run, state.tainted), check_tokens(run, state.tainted)]
    parts += [check_accounting(run), check_limits(run), check_write_back(run)]
    if run.trace.misfits.keys().isdisjoint(capabilities.request_probes):  # these reason from what no event tells of
        parts += [
            Checked(paths=count_paths(run), unused_keys=unused_keys(run)),
            check_expectations(run, state.tainted),
            check_reported_hits(run),
            _check_hits(run, capabilities),
            check_promises(run),
            check_handoffs(run, capabilities.follows_policy),
            check_steps_in_flight(run),
        ]
    checked = together([*parts, check_endings(run), list_handled(run)])
    findings = first_of_each(sorted(checked.findings, key=lambda finding: finding.step))
    checked.findings = [with_likely_cause(finding, run) for finding in findings]
    checked.not_checked |= capabilities.not_shown
    checked.missing_evidence -= capabilities.not_shown.keys()
    return checked


def _check_hits(run: Run, capabilities: Capabilities) -> Checked:
    departures = Taints(run)
    if capabilities.follows_policy:
        checked = check_policy(run, departures)
        if checked.findings:  # the policy says nothing of what follows, but any cache's bounds still hold
            checked.findings += _beside(checked.findings, check_hit_bounds(run).findings, run, departures)
        return checked
    parts = [bounds := check_hit_bounds(run)]
    if run.case.family in capabilities.follows_until_eviction:
        parts.append(policy := check_policy(run, departures, until_eviction=True))
        policy.findings = _beside(bounds.findings, policy.findings, run, Taints(run))
    checked = together(parts)
    checked.examined["hits_owed"] = max(part.examined["hits_owed"] for part in parts)  # mostly the same admissions
    return checked


def _beside(found: list[Finding], more: list[Finding], run: Run, causes: Taints) -> list[Finding]:
    """Of two checks of the same hits: leaves out what both saw, and puts what has a cause down to that."""
    seen = {(finding.signature, victim) for finding in found for victim, _ in finding.harm}
    by_victim = {victim_name(name): causes.cause(name, len(each.prompt)) for name, each in run.plan.requests.items()}
    return [
        more_of(by_victim.get(victim) or finding, ((victim, amount),))
        for finding in more
        for victim, amount in finding.harm
        if (finding.signature, victim) not in seen
    ]
