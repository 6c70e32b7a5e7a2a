"""What a run has cost beyond its hits: peak memory, preemptions and recomputed tokens."""

from collections import Counter, defaultdict

from hybridcheck.checks.run import Run
from hybridcheck_reference.events import InUse, Paused, Ran, Role

PEAK_MEMORY, PREEMPTIONS, RECOMPUTED = "peak memory", "preemptions", "recomputed tokens"
Costs = Counter[tuple[str, str]]  # by one of those three, and whose it is


def costs_of(run: Run) -> Costs:
    costs = Costs({(cost, _worker(role)): 0 for cost in (PREEMPTIONS, RECOMPUTED) for role in run.plan.roles})
    furthest = Counter[tuple[Role, str]]()
    for _, event in run.decisions:
        worker = _worker(event.worker)
        if isinstance(event, InUse):
            pool = PEAK_MEMORY, f"the pool that `{event.key}` sizes, on {worker}"
            costs[pool] = max(costs[pool], event.amount)
        elif isinstance(event, Paused):
            costs[PREEMPTIONS, worker] += 1
        elif isinstance(event, Ran):
            for chunk in event.chunks:
                reached = furthest[event.worker, chunk.request]
                costs[RECOMPUTED, worker] += max(0, min(chunk.end, reached) - chunk.start)
                furthest[event.worker, chunk.request] = max(reached, chunk.end)
    return costs


def changes_between(before: Costs, after: Costs) -> dict[str, Counter[str]]:
    """Each cost's `rise` and `fall`. Pools have no unit in common, so their peaks are counted and not summed."""
    changes = defaultdict[str, Counter[str]](Counter)
    for cost, subject in before.keys() & after.keys():
        if change := after[cost, subject] - before[cost, subject]:
            changes[cost]["rise" if change > 0 else "fall"] += 1 if cost == PEAK_MEMORY else abs(change)
    return dict(changes)


def _worker(role: Role) -> str:
    return "the server" if role == "main" else f"the {role} worker"
