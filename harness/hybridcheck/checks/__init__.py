"""Checks read a run and return findings. They print nothing, and they know no target."""

from collections import Counter

from hybridcheck.checks.accounting import check_accounting
from hybridcheck.checks.hit_bounds import check_any_policy
from hybridcheck.checks.hits import check_expectations, check_promises, check_reported_hits
from hybridcheck.checks.lockstep import check_policy
from hybridcheck.checks.progress import check_endings, check_handoffs
from hybridcheck.checks.run import Run
from hybridcheck.checks.state import DAMAGE_SERVED, check_copies, check_state
from hybridcheck.checks.tokens import check_tokens
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities


def check_run(run: Run, paths: Counter[str], capabilities: Capabilities) -> list[Finding]:
    """The first finding with each signature, earliest first. Adds to `paths` those that the cache rules confirm."""
    findings = [
        *check_state(run),
        *check_copies(run),
        *check_tokens(run),
        *check_accounting(run),
        *check_expectations(run),
        *check_reported_hits(run),
        *(check_policy(run, paths) if capabilities.follows_policy else check_any_policy(run)),
        *(check_policy(run, paths, True) if run.case.family in capabilities.follows_until_eviction else ()),
        *check_promises(run),
        *check_handoffs(run),
        *check_endings(run),
    ]
    if any(finding.signature == DAMAGE_SERVED for finding in findings):
        # Wrong tokens follow from it, and accepting their signature as known would hide every other wrong token.
        findings = [finding for finding in findings if finding.signature != "token.reference"]
    first: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.step):
        first.setdefault(finding.signature, finding)
    return list(first.values())
