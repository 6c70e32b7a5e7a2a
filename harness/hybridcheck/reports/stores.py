"""The reports of `store`."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from hybridcheck.commands.store import Suite
from hybridcheck.reports.document import document_of
from hybridcheck.reports.output import Check, Output, command_line, counted, printable
from hybridcheck.reports.terminal import examined_lines
from hybridcheck.schedule.files import format_case
from hybridcheck.stores.invariants import CLAIMS
from hybridcheck.subjects.results import LooseFinding

STATUSES: dict[str, Any] = {
    "holds": "passed",
    "broken": "failed",
    "not promised": "skipped",
    "not reached": "inconclusive",
}


def store_output(suite: Suite, replay: Sequence[str], replay_in_engine: Sequence[str]) -> Output:
    report, failures, rows, checks = suite.report, list[str](), [], []
    for number, (name, claim) in enumerate(CLAIMS.items(), 1):
        status, broken = suite.status(name), suite.violations(name)
        if status == "not reached" and report.seed is None:  # a replay does not set out to reach them all
            continue
        lines = [line for each in broken for line in _failure(each, replay if each.case else replay_in_engine)]
        failures += lines
        files = ", ".join(each.path.name for each in broken if each.path)
        evidence = counted(suite.checks[name], "check") if status == "holds" else files
        rows.append(f"{number:2} {name:<14}{claim:<52}{status.upper() if broken else status:<14}{evidence}".rstrip())
        message = broken[0].finding.message if broken else status
        checks.append(Check("store", name, STATUSES[status], message, printable(lines)))
    refusals = [f"Refused at start, {count} times: {reason}." for reason, count in suite.refusals.most_common(3)]
    engine = [f"In the engine's cases. {line}" for line in examined_lines(report) if report.examined]
    text = printable([*failures, *rows, *report.notes, *refusals, *engine, _summary(suite)])
    invariants = [{"name": name, "status": suite.status(name), "checks": suite.checks[name]} for name in CLAIMS]
    document = replace(document_of(report), invariants=invariants, refused=suite.refusals)
    return Output(text.rpartition("\n")[2], text, document, checks)


def _summary(suite: Suite) -> str:
    report, layouts = suite.report, ", ".join(f"{layout} {count}" for layout, count in sorted(suite.layouts.items()))
    facts = [f"{counted(suite.layouts.total(), 'case')} ({layouts})" if layouts else "0 cases"]
    if report.seed is not None:
        facts.append(f"seed {report.seed}")
    if report.is_interrupted:
        facts.append("interrupted")
    return f"{report.verdict.upper()}: {'; '.join(facts)}; {report.target.description}; {report.seconds:.1f} s"


def _failure(violation: LooseFinding, replay: Sequence[str]) -> Iterator[str]:
    finding = violation.finding
    yield f"FAIL {finding.signature}: {finding.message}"
    if violation.case:
        header, _, steps = format_case(violation.case).partition("steps:\n")
        yield from (f"    {line}" for line in header.splitlines()[1:])
        rows = [
            *(line.removeprefix("  - ") for line in steps.splitlines()),
            "(the final restart, and a load of each block)",
        ]
        for number, row in enumerate(rows[: finding.step or None], 1):
            yield f"  {'>' if number == finding.step else ' '} {number:3}  {row}"
    if violation.path:
        yield f"  Replay: {command_line(*replay, violation.path)}"
    yield ""
