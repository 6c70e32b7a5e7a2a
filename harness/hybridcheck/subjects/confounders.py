"""What we ourselves bring to a comparison, and may make the two sides differ by. Such a difference is not verified."""

from collections.abc import Collection, Iterator

from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck.execution.audits import num_unowned
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.experiments import CannotReplay, Experiments
from hybridcheck.subjects.results import Result
from hybridcheck_reference.events import COMPLETE, Audit, Finished, Moved, Pool, Role

# By the condition of a schedule without which it has no effect.
REASONS = {
    "full-pool": "when a pool is full, and the two had pools of different sizes, since they reserve different amounts",
    "failed-transfers": "after a failed PD transfer, which races with the request's other pages",
}


def confounder_of(
    difference: Finding, runs: tuple[Run, Run], comparison: Subject, result: Result, set_keys: Collection[str]
) -> str | None:
    """In words, if the two sides do the same in a replay without it."""
    experiments = Experiments(comparison, result, set_keys)
    for condition in _suspects(*runs):
        try:
            if (variant := experiments.without(condition)) and not experiments.run(variant).findings:
                return f"{difference.message}, but only {REASONS[condition]}"
        except CannotReplay:
            continue
    return None


def _suspects(old: Run, new: Run) -> Iterator[str]:
    # A target may enlarge a pool by what its engine reserves, so that a case has the room that it asks for.
    before, after = _pools_at_start(old), _pools_at_start(new)
    if any(_is_enlarged(before[key], after[key]) for key in before.keys() & after.keys()):
        yield "full-pool"
    # We pick one order for the pages in flight. That decides how soon a request fails, but not whether it does.
    if _loses_a_page(old) and _loses_a_page(new) and _completed(old) == _completed(new):
        yield "failed-transfers"


def _pools_at_start(run: Run) -> dict[tuple[Role, str], Pool]:
    audits = [event for step, event in run.events if step == 0 and isinstance(event, Audit)]
    return {(audit.worker, pool.name): pool for audit in audits for pool in audit.pools}


def _is_enlarged(before: Pool, after: Pool) -> bool:
    growth = after.capacity - before.capacity
    return growth != 0 and growth == num_unowned(after) - num_unowned(before)


def _loses_a_page(run: Run) -> bool:
    return any(isinstance(event, Moved) and event.link == "pd" and not event.ok for _, event in run.decisions)


def _completed(run: Run) -> set[str]:
    endings = (event for _, event in run.decisions if isinstance(event, Finished))
    return {event.request for event in endings if event.worker == run.plan.decode_role and event.reason in COMPLETE}
