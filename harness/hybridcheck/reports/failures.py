"""A failure in words: its cause, and the steps that led there."""

from collections.abc import Iterator

from hybridcheck.core.findings import Finding
from hybridcheck.reports.causes import Group, lead_of, suspects_of
from hybridcheck.reports.changes import clipped, place_of
from hybridcheck.reports.output import Replay, command_line
from hybridcheck.schedule.files import format_case, format_step
from hybridcheck.subjects.records import records_for
from hybridcheck.subjects.results import LooseFinding, Report, Result

STEPS_SHOWN, NAMES_SHOWN, SUSPECTS_SHOWN = 14, 8, 4


def suspect_lines(report: Report) -> Iterator[str]:
    if suspects := suspects_of(report):
        yield "Changed lines most likely at fault:"
        yield from (f"  {place_of(each)}: {clipped(each.text)}" for each in suspects[:SUSPECTS_SHOWN])
        yield ""


def loose_lines(loose: LooseFinding, replay: Replay) -> Iterator[str]:
    yield f"FAIL {loose.finding.message}"
    yield from _details(loose.finding)
    if loose.path and loose.mode:
        yield f"  Signatures: {loose.finding.signature}"
        yield f"  Replay: {command_line(*replay.words, *replay.settings, loose.path, '--mode', loose.mode)}"
    yield ""


def failure_lines(group: Group, replay: Replay) -> Iterator[str]:
    result, *others = group
    yield from cause_lines(group, f"FAIL {result.name} ({result.model}, {result.mode})")
    yield ""
    yield from story_lines(result, replay)
    if names := sorted({other.name for other in others} - {result.name}):
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        yield f"  Fails likewise in {', '.join(names[:NAMES_SHOWN])}{more}."
    elif others:
        yield f"  Fails likewise with {'; '.join(f'{other.model}, {other.mode}' for other in others)}."
    yield ""


def cause_lines(group: Group, title: str) -> Iterator[str]:
    yield f"{title}: {group.lead.message}"
    yield from _details(group.lead)


def story_lines(result: Result, replay: Replay) -> Iterator[str]:
    """All but its cause."""
    if marked := {finding.step for finding in result.findings if finding.step}:
        yield from _schedule(result, marked)
        yield ""
    first_state = next((finding for finding in result.findings if finding.kind == "state"), None)
    for finding in result.findings:
        if finding is not lead_of(result):
            label = f"First wrong {'read' if result.origin else 'state'}" if finding is first_state else "Also"
            yield f"  {label}{f', step {finding.step}' if finding.step else ''}: {finding.message}"
            yield from _details(finding)
    yield from (f"  {line}".rstrip() for line in result.diagnosis)
    if result.replays:
        yield "  It is intermittent, like a race: it failed again in {} of {} replays.".format(*result.replays)
    yield f"  Signatures: {', '.join(finding.signature for finding in result.findings)}"
    lead = lead_of(result)
    if not any(step == lead.step for _, step in result.refuted):
        for record in records_for(replay.findings, lead.signature, result.case, result.mode):
            fixed = f", which was fixed in {record.fixed_in}" if record.fixed_in else ""
            yield f"  That is the signature of the known defect `{record.name}`{fixed}: {record.summary}"
            yield f"    See {' and '.join(filter(None, [f'docs/findings.md#{record.name}', record.public]))}"
    if result.file:
        words = [*replay.words, *(() if result.is_from_search else replay.settings), *replay.before_file]
        model = [] if "--model" in words else ["--model", result.model]  # a checkpoint is among the options
        yield f"  Replay: {command_line(*words, result.file, *model, '--mode', result.mode)}"
    else:
        yield "  It could not be saved, so here it is:"
        yield from (f"    {line}" for line in format_case(result.case).splitlines())


def _details(finding: Finding) -> list[str]:
    return [f"    {line}" for line in finding.details]


def _schedule(result: Result, marked: set[int]) -> Iterator[str]:
    case = result.case
    is_shrunk = (result.shrunk_from_steps or 0) > len(case.steps)
    shrunk = f", shrunk from {result.shrunk_from_steps} steps to {len(case.steps)}" if is_shrunk else ""
    sizes = ""
    if result.run:
        config = result.run.plan.config
        pools = f"{config.device_tokens} device tokens, {config.host_pages} host pages"
        sizes = f" (family {case.family}, {config.geometry}, {pools})"
    yield f"  Schedule{shrunk}{sizes}"
    if case.config:
        yield f"         {format_step({'config': case.config})}"
    steps = [*map(format_step, case.steps), "(the final drain)"]
    last = min(max(marked), min(marked) + STEPS_SHOWN // 2)
    last = max(last, len(case.steps)) if len(case.steps) < STEPS_SHOWN else last
    for number in range(max(1, last - STEPS_SHOWN + 1), last + 1):
        yield f"  {'>' if number in marked else ' '} {number:3}  {steps[number - 1]}"
