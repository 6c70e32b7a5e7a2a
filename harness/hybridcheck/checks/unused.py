"""What a case asks for that a run gave no occasion to apply. A misplaced key would otherwise pass for a test."""

from collections.abc import Iterator

from hybridcheck.checks.run import Run
from hybridcheck.schedule.case import Submit
from hybridcheck_reference.events import Finished, Moved, Paused, Ran, Rewound


def unused_keys(run: Run) -> set[str]:
    """In words. Nothing can be said of a run that was cut short."""
    if run.trace.failure:
        return set()
    unused = set(_unused_steps(run))
    for name, submit in run.case.submits().items():
        unused.update(f"`{key}` of request {name}" for key in _unused_in(run, submit))
    return unused


def _unused_in(run: Run, submit: Submit) -> Iterator[str]:
    stays = run.outcomes[submit.id].stays
    if submit.expect and run.plan.prefill_role not in stays:
        yield "expect"
    if submit.expect_decode and "decode" not in stays:
        yield "expect_decode"
    moves = [event for _, event in run.decisions if isinstance(event, Moved) and event.request == submit.id]
    links = {move.link for move in moves}
    if any(stay.loaded > stay.matched for stay in stays.values()):  # a load that succeeds may have no event of its own
        links.add("load")
    yield from (f"delay.{link}" for link in submit.delay.keys() - links)
    yield from (f"fail.{link}" for link in submit.fail.keys() - {move.link for move in moves if not move.ok})
    decodes = (event for _, event in run.decisions if isinstance(event, Ran) and event.phase == "decode")
    has_decoded = any(chunk.request == submit.id for batch in decodes for chunk in batch.chunks)
    if submit.accept and not (run.plan.config.mtp_step and has_decoded):
        yield "accept"


def _unused_steps(run: Run) -> Iterator[str]:
    aborted, set_back = set[str](), set[str]()
    for _, event in run.decisions:
        if isinstance(event, Finished) and event.reason == "abort":
            aborted.add(event.request)
        elif isinstance(event, Paused | Rewound):  # a target may pause in place of a rewind
            set_back.add(event.request)
    for action in run.case.actions():
        if action.abort and action.abort not in aborted:
            yield f"`abort: {action.abort}`"
        if action.pause and action.pause not in set_back:
            yield f"`pause: {action.pause}`"
        if action.rewind and action.rewind.id not in set_back:
            yield f"`rewind` of request {action.rewind.id}"
        if action.evict and action.evict not in run.plan.config.tiers:
            yield f"`evict: {action.evict}`"
