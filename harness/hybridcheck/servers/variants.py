"""The conditions that can be taken out of a server's case, for `bisect`, `when:` and shrinking."""

from msgspec.structs import replace

from hybridcheck.schedule.case import Case, Step
from hybridcheck.schedule.variants import CONDITIONS, Condition


def in_turn(case: Case) -> Case:
    """With a drain before each request that could otherwise overlap an earlier one."""
    steps: list[Step] = []
    is_busy = False
    for step in case.steps:
        if step != "drain" and step.submit:
            if is_busy:
                steps.append("drain")
            is_busy = True
        elif step == "drain" or not (step.step or step.abort):  # all other steps drain first
            is_busy = False
        steps.append(step)
    return replace(case, steps=tuple(steps))


SERVER_CONDITIONS = {
    "reuse": CONDITIONS["reuse"],
    "concurrency": Condition("concurrency", in_turn, True),
    "aborts": Condition("disconnects", CONDITIONS["aborts"].remove, True),
    "evictions": Condition("eviction", CONDITIONS["evictions"].remove, True),
    "slot-restores": Condition("slot restore", CONDITIONS["slot-restores"].remove, True),
    "namespaces": CONDITIONS["namespaces"],
}
