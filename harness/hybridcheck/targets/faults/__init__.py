"""Faults planted in the bundled engine from outside, each modelled on a public report and as narrow as its original."""

from collections.abc import Sequence

from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.targets.faults import (  # noqa: F401
    checkpoints,
    deepseek_v4,
    holds,
    keys,
    linear_full,
    mla,
    overlap,
    padding,
    recovery,
    shapes,
    stops,
)
from hybridcheck.targets.faults.planting import FAULTS, Fault, Faulty

__all__ = ["FAULTS", "Fault", "Faulty", "choose_faults", "find_fault"]


def choose_faults(names: Sequence[str], families: Sequence[str]) -> list[Fault]:
    """Empty means all."""
    known = {fault.family for fault in FAULTS.values()}
    for family in set(families) - known:
        raise UsageError(f"no fault is planted in --family {family}; {suggest(family, known)}")
    chosen = [fault for fault in map(find_fault, names or FAULTS) if fault.family in (families or known)]
    if not chosen:
        raise UsageError("none of those faults is in that family; drop --family")
    return chosen


def find_fault(name: str) -> Fault:
    if name not in FAULTS:
        raise UsageError(f"there is no fault `{name}`; {suggest(name, FAULTS)}")
    return FAULTS[name]
