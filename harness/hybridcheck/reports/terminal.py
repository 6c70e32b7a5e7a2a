"""The report for people. It reads without colour in a CI log, and pastes into a pull request."""

import re
from collections import Counter
from collections.abc import Iterator

from hybridcheck.reports.causes import groups_of
from hybridcheck.reports.changes import FILES_SHOWN, change_lines, mutant_lines
from hybridcheck.reports.failures import failure_lines, loose_lines, suspect_lines
from hybridcheck.reports.output import Replay, counted, printable
from hybridcheck.subjects.results import Report, label
from hybridcheck.subjects.review import PRE_EXISTING

REASONS_SHOWN = 3
LINE_CHARACTERS = 120


def render_text(report: Report, replay: Replay, files_shown: int | None = FILES_SHOWN) -> str:
    """It begins with the verdict: each failure, or else the headline."""
    lines: list[str] = []
    for group in groups_of(report):
        lines += failure_lines(group, replay)
    lines += suspect_lines(report)
    if report.history:
        lines += [*report.history.describe(), ""]
    for loose in report.loose_findings:
        lines += loose_lines(loose, replay)
    lines.append(headline(report))
    lines += [f"INCONCLUSIVE {doubt}" for doubt in report.all_doubts]
    lines += report.notes
    lines += change_lines(report, files_shown)
    if report.mutants is not None:
        lines += mutant_lines(report)
    return printable([*lines, *detail_lines(report)])


def detail_lines(report: Report) -> Iterator[str]:
    yield from _excused(report)
    if unseen := dict.fromkeys(entry.signature for entry in report.silent_entries):
        yield from _wrapped(f"NOT SEEN {', '.join(unseen)} (listed as known, but did not occur).")
    yield from (f"HANDLED by the target, in {place}: {message}" for place, message in report.handled.items())
    if report.outcomes:
        yield f"Against cold runs: {', '.join(f'{name} {count}' for name, count in report.outcomes.most_common())}."
    if matches := report.matches:
        counts = (f"{matches[f'identical {name}']} of {matches[name]} {name}" for name in ("requests", "token IDs"))
        yield f"Identical on both sides: {' and '.join(counts)}."
    if report.skipped:
        yield _skips(report)
    if not report.target.families:
        return
    yield from examined_lines(report)
    if report.target.untested:
        yield from _wrapped(f"Not tested: {report.target.untested}.")
    taken = ", ".join(f"{path} {count}" for path, count in report.path_counts.items() if count)
    yield from _wrapped(f"Exercised: {taken or 'nothing'}.")
    if report.num_with_connector:
        share = f"{report.num_restoring.total()} of {report.num_with_connector.total()}"
        yield f"Restored through the connector in {share} generated schedules."
    if missed := [path for path, count in report.path_counts.items() if not count]:
        yield from _wrapped(f"Never ran: {', '.join(missed)}.")


def _wrapped(text: str) -> list[str]:
    """Only after a comma, so that a name can still be searched for."""
    first, *parts = text.split(", ")
    lines = [first]
    for part in parts:
        if len(lines[-1]) + len(part) + 3 > LINE_CHARACTERS:
            lines[-1] += ","
            lines.append(f"  {part}")
        else:
            lines[-1] += f", {part}"
    return lines


def _excused(report: Report) -> Iterator[str]:
    for signature, (finding, reason) in report.excused.items():
        if reason != PRE_EXISTING:
            yield f"EXCUSED {signature}, in {counted(report.num_excused[signature], 'run')}: {reason}"
            yield f"    {finding.message}"
    if old := sorted(signature for signature, (_, reason) in report.excused.items() if reason == PRE_EXISTING):
        yield f"Defects that the base has too, which do not fail the check: {', '.join(old)}."


def _skips(report: Report) -> str:
    reasons = Counter(re.sub(r"family \w+", "another family", reason) for _, reason in report.skipped).most_common()
    groups = [f"{reason} ({count})" for reason, count in reasons[:REASONS_SHOWN]]
    if rest := sum(count for _, count in reasons[REASONS_SHOWN:]):
        groups.append(f"other reasons ({rest})")
    return f"Skipped {counted(len(report.skipped), 'case')}: {'; '.join(groups)}."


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
    nouns = {"tokens": "token", "cells": "cell", "hits_owed": "required hit", "slots": "slot", "pd_pages": "PD page"}
    nouns["cached_pages"] = "cached page"
    counts = [
        f"{count:,} {noun}{'' if count == 1 else 's'}"
        for what, noun in nouns.items()
        if (count := report.examined[what])
    ]
    yield f"Examined: {', '.join(counts) or 'nothing'}."
    by_reason: dict[str, list[str]] = {}
    for what, reason in report.not_checked.items():
        by_reason.setdefault(reason, []).append(label(what))
    if by_reason:
        yield "Not checked:"
        yield from (f"  {', '.join(names)} ({reason})" for reason, names in by_reason.items())
