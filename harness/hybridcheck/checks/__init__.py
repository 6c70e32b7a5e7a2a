"""Checks read a run, and say what they found and what they examined. They print nothing, and they know no target."""

from hybridcheck.checks.accounting import check_accounting
from hybridcheck.checks.checked import Checked, together
from hybridcheck.checks.contents import check_contents
from hybridcheck.checks.hit_bounds import check_hit_bounds
from hybridcheck.checks.hits import check_expectations, check_promises, check_reported_hits
from hybridcheck.checks.lockstep import check_policy
from hybridcheck.checks.paths import count_paths
from hybridcheck.checks.progress import check_endings, check_handoffs, check_steps_in_flight
from hybridcheck.checks.run import Run
from hybridcheck.checks.state import DAMAGE_SERVED, check_copies, check_coverage, check_state
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.core.findings import first_of_each
from hybridcheck.execution.target import Capabilities


def check_run(run: Run, capabilities: Capabilities) -> Checked:
    """With the first finding of each signature, earliest first."""
    checked = together(
        [
            Checked(paths=count_paths(run)),
            state := check_state(run),
            Checked() if state.findings and not state.spoiled else check_contents(run, state.spoiled),
            check_copies(run),
            check_coverage(run),
            check_tokens(run, state.spoiled),
            check_accounting(run),
            check_expectations(run, state.spoiled),
            check_reported_hits(run),
            _check_hits(run, capabilities),
            check_promises(run),
            check_handoffs(run, capabilities.follows_policy),
            check_steps_in_flight(run),
            check_endings(run),
        ]
    )
    findings = first_of_each(sorted(checked.findings, key=lambda finding: finding.step))
    if any(finding.signature == DAMAGE_SERVED for finding in findings):
        # Wrong tokens follow from it, and accepting their signature as known would hide every other wrong token.
        findings = [finding for finding in findings if finding.signature != "token.reference"]
    checked.findings = findings
    checked.not_checked |= capabilities.not_shown
    checked.withheld -= capabilities.not_shown.keys()
    return checked


def _check_hits(run: Run, capabilities: Capabilities) -> Checked:
    if capabilities.follows_policy:
        return check_policy(run)
    parts = [check_hit_bounds(run)]
    if run.case.family in capabilities.follows_until_eviction:
        parts.append(check_policy(run, until_eviction=True))
    checked = together(parts)
    checked.examined["hits_owed"] = max(part.examined["hits_owed"] for part in parts)  # mostly the same admissions
    return checked
