"""The report for people. It reads without colour in a CI log, and pastes into a pull request."""

import re
from collections import Counter
from collections.abc import Iterator

from hybridcheck.core.findings import Finding
from hybridcheck.reports.changes import FILES_SHOWN, change_lines
from hybridcheck.reports.output import Replay, command_line, counted, printable
from hybridcheck.schedule.files import format_case, format_step
from hybridcheck.subjects.results import LooseFinding, Report, Result, label
from hybridcheck.subjects.review import PRE_EXISTING

STEPS_SHOWN = 14
REASONS_SHOWN = 3
FAILURES_SHOWN = 1  # in full, of those of a change


def render_text(report: Report, replay: Replay, files_shown: int | None = FILES_SHOWN) -> str:
    lines: list[str] = []
    alike: dict[object, list[Result]] = {}  # one case that fails in the same way in several runs is shown once
    is_of_a_change = bool(report.reach and report.reach.change)  # where many cases fail for one cause
    for result in (result for result in report.results if result.findings):
        where = () if is_of_a_change else (result.file, result.name)
        alike.setdefault((*where, result.findings[0].signature), []).append(result)
    groups = [*alike.values()]
    if is_of_a_change:
        groups = sorted((sorted(group, key=_size) for group in groups), key=lambda group: _size(group[0]))
    for first, *others in groups[: FAILURES_SHOWN if is_of_a_change else None]:
        lines += failure_lines(first, others, replay)
    for first, *others in groups[FAILURES_SHOWN:] if is_of_a_change else ():
        lines += [
            f"FAIL {first.name} ({first.mode}){f' and {len(others)} more' * bool(others)}: {_lead(first).message}"
        ]
    lines += [*report.history.describe(), ""] if report.history else []
    for loose in report.loose_findings:
        lines += loose_lines(loose, replay)
    lines += [f"INCONCLUSIVE {doubt}" for doubt in report.all_doubts]
    lines += _excused(report)
    lines += [f"NOT SEEN {entry.signature} is listed as known, but did not fire." for entry in report.silent_entries]
    lines += report.notes
    if report.outcomes:
        lines.append(
            f"Against cold runs: {', '.join(f'{name} {count}' for name, count in report.outcomes.most_common())}."
        )
    if matches := report.matches:
        counts = (f"{matches[f'identical {name}']} of {matches[name]} {name}" for name in ("requests", "token IDs"))
        lines.append(f"Identical on both sides: {' and '.join(counts)}.")
    if report.target.untested:
        lines.append(f"Not tested: {report.target.untested}.")
    if report.skipped:
        lines.append(_skips(report))
    return printable([*lines, *change_lines(report, files_shown), *summary_lines(report)])


def _size(result: Result) -> int:
    return len(result.case.steps)


def _lead(result: Result) -> Finding:
    """A changed token is what users notice, so it leads even if the state went wrong earlier."""
    return min(result.findings, key=lambda finding: finding.signature != "token.reference")


def _excused(report: Report) -> Iterator[str]:
    for signature, (finding, reason) in report.excused.items():
        if reason != PRE_EXISTING:
            yield f"EXCUSED {signature}, in {counted(report.num_excused[signature], 'run')}: {reason}"
            yield f"    {finding.message}"
    if old := sorted(signature for signature, (_, reason) in report.excused.items() if reason == PRE_EXISTING):
        yield f"Defects that were there before, and fail nothing: {', '.join(old)}."


def _skips(report: Report) -> str:
    reasons = Counter(re.sub(r"family \w+", "another family", reason) for _, reason in report.skipped).most_common()
    groups = [f"{reason} ({count})" for reason, count in reasons[:REASONS_SHOWN]]
    if rest := sum(count for _, count in reasons[REASONS_SHOWN:]):
        groups.append(f"other reasons ({rest})")
    return f"Skipped {counted(len(report.skipped), 'case')}: {'; '.join(groups)}."


def loose_lines(loose: LooseFinding, replay: Replay) -> Iterator[str]:
    yield f"FAIL {loose.finding.message}"
    yield from _details(loose.finding)
    if loose.path and loose.mode:
        yield f"  Signatures: {loose.finding.signature}"
        yield f"  Replay: {command_line(*replay.words, *replay.settings, loose.path, '--mode', loose.mode)}"
    yield ""


def failure_lines(result: Result, others: list[Result], replay: Replay) -> Iterator[str]:
    lead = _lead(result)
    rest = [finding for finding in result.findings if finding is not lead]
    yield f"FAIL {result.name} ({result.model}, {result.mode}): {lead.message}"
    yield from _details(lead)
    yield ""
    if marked := {finding.step for finding in result.findings if finding.step}:
        yield from _schedule(result, marked)
        yield ""
    for finding in rest:
        label = f"First wrong {'read' if result.origin else 'state'}" if finding.kind == "state" else "Also"
        yield f"  {label}{f', step {finding.step}' if finding.step else ''}: {finding.message}"
        yield from _details(finding)
    yield from (f"  {line}".rstrip() for line in result.diagnosis)
    if names := sorted({other.name for other in others} - {result.name}):
        yield f"  Fails likewise in {', '.join(names)}."
    elif others:
        yield f"  Fails likewise with {'; '.join(f'{other.model}, {other.mode}' for other in others)}."
    if result.replays:
        yield "  It comes and goes, as a race would: it showed again in {} of {} replays.".format(*result.replays)
    yield f"  Signatures: {', '.join(finding.signature for finding in result.findings)}"
    if result.file:
        words = [*replay.words, *(() if result.is_from_search else replay.settings), *replay.before_file]
        yield f"  Replay: {command_line(*words, result.file, '--model', result.model, '--mode', result.mode)}"
    else:
        yield "  It could not be saved, so here it is:"
        yield from (f"    {line}" for line in format_case(result.case).splitlines())
    yield ""


def _details(finding: Finding) -> list[str]:
    return [f"    {line}" for line in finding.details]


def _schedule(result: Result, marked: set[int]) -> Iterator[str]:
    case = result.case
    shrunk = (
        f", shrunk from {result.shrunk_from_steps} steps to {len(case.steps)}"
        if (result.shrunk_from_steps or 0) > len(case.steps)
        else ""
    )
    sizes = ""
    if result.run:
        config = result.run.plan.config
        sizes = f" ({config.geometry}, {config.device_tokens} device tokens, {config.host_pages} host pages)"
    yield f"  Schedule{shrunk}{sizes}"
    steps = [*map(format_step, case.steps), "(the final drain)"]
    last = min(max(marked), min(marked) + STEPS_SHOWN // 2)
    last = max(last, len(case.steps)) if len(case.steps) < STEPS_SHOWN else last
    for number in range(max(1, last - STEPS_SHOWN + 1), last + 1):
        yield f"  {'>' if number in marked else ' '} {number:3}  {steps[number - 1]}"


def summary_lines(report: Report) -> list[str]:
    if not report.target.families:
        return [headline(report)]
    taken = ", ".join(f"{path} {count}" for path, count in report.path_counts.items() if count)
    missed = ", ".join(path for path, count in report.path_counts.items() if not count)
    exercised = f"Exercised: {taken or 'nothing'}." + (f" Never ran: {missed}." if missed else "")
    return [headline(report), *examined_lines(report), exercised]


def headline(report: Report) -> str:
    if not report.target.families:
        return f"{report.verdict.upper()}: {report.target.description}"
    others = ((report.num_failed, "failed"), (report.num_cut_short, "cut short"))
    counts = [f"{counted(report.num_passed, 'run')} passed", *(f"{count} {how}" for count, how in others if count)]
    sizes = map(
        counted, (report.num_schedules, report.num_requests, report.num_tokens), ("schedule", "request", "token ID")
    )
    seed = [] if report.seed is None else [f"seed {report.seed}"]
    facts = [", ".join(counts), ", ".join(sizes), *seed, report.target.description, f"{report.seconds:.1f} s"]
    return f"{report.verdict.upper()}: {'; '.join(facts)}"


def examined_lines(report: Report) -> Iterator[str]:
    nouns = {"tokens": "token", "cells": "cell", "hits_owed": "owed hit", "slots": "slot", "pd_pages": "PD page"}
    nouns["cached_pages"] = "cached page"
    counts = [
        f"{count:,} {noun}{'s' * (count != 1)}" for what, noun in nouns.items() if (count := report.examined[what])
    ]
    yield f"Examined: {', '.join(counts) or 'nothing'}."
    by_reason: dict[str, list[str]] = {}
    for what, reason in report.not_checked.items():
        by_reason.setdefault(reason, []).append(label(what))
    if by_reason:
        groups = (f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
        yield f"Not checked: {'; '.join(groups)}."
