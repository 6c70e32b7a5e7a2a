"""A server's case with one feature taken out, for `bisect` and for shrinking."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.schedule.case import Case, Step
from hybridcheck.schedule.variants import without_reuse

VERBS = {"disconnects": "abort", "eviction": "evict", "slot restore": "restore_slot"}


def server_variants(case: Case) -> Iterator[tuple[str, Case | None]]:
    """None for a feature that the case does not use."""
    yield "reuse", without_reuse(case)
    yield "concurrency", in_turn(case) if in_turn(case) != case else None
    for feature, verb in VERBS.items():
        steps = tuple(step for step in case.steps if not getattr(step, verb, None))
        yield feature, replace(case, steps=steps) if steps != case.steps else None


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
