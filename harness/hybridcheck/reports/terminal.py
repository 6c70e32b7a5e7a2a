"""The report for people. It reads without colour in a CI log, and pastes into a pull request."""

import shlex
from collections.abc import Iterator, Sequence

from hybridcheck.core.findings import Finding
from hybridcheck.reports.output import counted, printable
from hybridcheck.schedule.files import format_step
from hybridcheck.subjects.results import Report, Result
from hybridcheck_reference.config import DeepseekV4Config

STEPS_SHOWN = 14


def render_text(report: Report, replay: Sequence[str] = ("verify",)) -> str:
    """`replay` is the command that runs a case file again, with the options that it needs."""
    lines: list[str] = []
    alike: dict[object, list[Result]] = {}  # one case that fails in the same way in several runs is shown once
    for result in report.results:
        if result.findings:
            alike.setdefault((result.file, result.name, result.findings[0].signature), []).append(result)
    for first, *others in alike.values():
        lines += failure_lines(first, others, replay)
    lines += [*report.history.describe(), ""] if report.history else []
    for _, finding in report.loose_findings:
        lines += [f"FAIL {finding.message}", *_details(finding), ""]
    lines += [f"INCONCLUSIVE {doubt}" for doubt in report.all_doubts]
    for signature, item in report.excused.items():
        lines += [f"EXCUSED {signature}, in {counted(item.count, 'run')}: {item.reason}", f"    {item.finding.message}"]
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
        lines.append(f"Skipped: {'; '.join(report.skipped)}.")
    return printable(lines + summary_lines(report))


def failure_lines(result: Result, others: list[Result], replay: Sequence[str]) -> Iterator[str]:
    # A changed token is what users notice, so it leads even if the state went wrong earlier.
    lead, *rest = sorted(result.findings, key=lambda finding: finding.signature != "token.reference")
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
    if others:
        yield f"  Fails likewise with {'; '.join(f'{other.model}, {other.mode}' for other in others)}."
    command = ["hybridcheck", *replay, str(result.file), "--model", result.model, "--mode", result.mode]
    yield f"  Signatures: {', '.join(finding.signature for finding in result.findings)}"
    yield f"  Replay: {shlex.join(command)}"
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
    config = case.settings()
    span = f"big page {config.big_page_tokens}, " * config.recurrent
    if isinstance(config, DeepseekV4Config):
        span = f"window {config.sliding_window}, "
    sizes = f"page {config.page_tokens}, {span}chunk {config.chunk_tokens}"
    sizes = f" ({sizes}, {config.device_tokens} device tokens, {config.host_pages} host pages)"
    yield f"  Schedule{shrunk}{sizes * (result.run is not None)}"
    steps = [*map(format_step, case.steps), "(the final drain)"]
    last = min(max(marked), min(marked) + STEPS_SHOWN // 2)
    last = max(last, len(case.steps)) if len(case.steps) < STEPS_SHOWN else last
    for number in range(max(1, last - STEPS_SHOWN + 1), last + 1):
        yield f"  {'>' if number in marked else ' '} {number:3}  {steps[number - 1]}"


def summary_lines(report: Report) -> list[str]:
    counts = f"{counted(report.num_passed, 'run')} passed" + (
        f", {report.num_failed} failed" if report.num_failed else ""
    )
    checked = ", ".join(
        map(
            counted, (report.num_schedules, report.num_requests, report.num_tokens), ("schedule", "request", "token ID")
        )
    )
    seed = [] if report.seed is None else [f"seed {report.seed}"]
    headline = "; ".join([counts, checked, *seed, report.target.description, f"{report.seconds:.1f} s"])
    taken = ", ".join(f"{path} {count}" for path, count in report.path_counts.items() if count)
    missed = ", ".join(path for path, count in report.path_counts.items() if not count)
    return [
        f"{report.verdict.upper()}: {headline}",
        f"Exercised: {taken or 'nothing'}." + (f" Never ran: {missed}." if missed else ""),
    ]
