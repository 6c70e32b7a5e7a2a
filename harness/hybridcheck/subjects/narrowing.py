"""A target says what it can run and shows what it did, so a change to it could narrow its own test."""

from hybridcheck.checks.run import Run
from hybridcheck.execution.target import Capabilities
from hybridcheck.subjects.results import Result, label
from hybridcheck_reference.events import Audit


def lost_capabilities(base: Capabilities, tree: Capabilities) -> list[str]:
    lost = [f"the family {family}" for family in base.families if family not in tree.families]
    lost += (f"{mode} mode" for mode in base.modes if mode not in tree.modes)
    lost += (f"the {model} model" for model in base.models if model not in tree.models)
    lost += (f"the probe `{probe}`" for probe in base.probes if probe not in tree.probes)
    shared = [family for family in base.families if family in tree.families]
    lost += sorted({feature for family in shared for feature in base.features_in(family) - tree.features_in(family)})
    lost += (f"a check of {label(what)}" for what in tree.not_shown if what not in base.not_shown)
    if base.follows_policy > tree.follows_policy or {*base.follows_until_eviction} - {*tree.follows_until_eviction}:
        lost.append("an exact policy")
    return lost


def lost_evidence(old: Run, before: Result, new: Run, after: Result, allows_change: bool) -> str | None:
    """What the base showed in this run, and the tree did not."""
    if before.is_cut_short or after.is_cut_short:
        return None
    if _num_pools(new) < _num_pools(old):
        return f"the base's audit has {_num_pools(old)} pools, and your tree's has {_num_pools(new)}"
    for what in ("cached_pages", "hits_owed"):
        if before.examined[what] and not after.examined[what] and not (allows_change or before.findings):
            return f"{label(what)} can be checked in the base, and not in your tree"
    return None


def _num_pools(run: Run) -> int:
    return len({pool.name for _, event in run.events if isinstance(event, Audit) for pool in event.pools})
