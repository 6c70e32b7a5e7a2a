"""The reports of `store`."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from hybridcheck.commands.store import StoreReport, Violation
from hybridcheck.reports.json_report import FORMAT, encode
from hybridcheck.reports.output import Check, Output, counted, printable
from hybridcheck.schedule.files import format_case
from hybridcheck.stores.invariants import CLAIMS, Invariant

STATUSES: dict[str, Any] = {
    "holds": "passed",
    "broken": "failed",
    "not promised": "skipped",
    "not reached": "inconclusive",
}
KINDS = {
    "lookup": "hit",
    "honest-hit": "hit",
    "visible": "hit",
    "hybrid": "hit",
    "tasks": "crash",
    "serialisation": "hang",
    "tokens": "token",
}


def store_output(report: StoreReport, replay: Sequence[str], replay_in_engine: Sequence[str]) -> Output:
    failures: dict[Invariant, list[str]] = {name: [] for name in CLAIMS}
    for violation in report.violations.values():
        failures[violation.invariant] += _failure(violation, replay if violation.case else replay_in_engine)
    rows, checks = [], []
    for number, (name, claim) in enumerate(CLAIMS.items(), 1):
        status = report.status(name)
        if status == "not reached" and report.seed is None:  # a replay does not set out to reach them all
            continue
        broken = [violation for violation in report.violations.values() if violation.invariant == name]
        evidence = (
            counted(report.checks[name], "check") if status == "holds" else ", ".join(each.file.name for each in broken)
        )
        rows.append(f"{number:2} {name:<14}{claim:<52}{status.upper() if broken else status:<14}{evidence}".rstrip())
        message = broken[0].message if broken else status
        checks.append(Check("store", name, STATUSES[status], message, printable(failures[name])))
    refusals = [f"Refused at start, {count} times: {reason}." for reason, count in report.refusals.most_common(3)]
    text = printable([*chain(*failures.values()), *rows, *report.notes, *refusals, _summary(report)])
    return Output(report.verdict, text.rpartition("\n")[2], text, _json(report), checks)


def _summary(report: StoreReport) -> str:
    layouts = ", ".join(f"{layout} {count}" for layout, count in sorted(report.layouts.items()))
    facts = [f"{counted(report.layouts.total(), 'case')} ({layouts})" if layouts else "0 cases"]
    if report.seed is not None:
        facts.append(f"seed {report.seed}")
    if report.is_interrupted:
        facts.append("interrupted")
    return f"{report.verdict.upper()}: {'; '.join(facts)}; {report.description}; {report.seconds:.1f} s"


def _json(report: StoreReport) -> str:
    findings = [
        {
            "kind": KINDS.get(violation.invariant, "state"),
            "signature": violation.signature,
            "message": violation.message,
            "step": violation.step,
            "case_file": str(violation.file),
        }
        for violation in report.violations.values()
    ]
    return encode(
        {
            "format": FORMAT,
            "verdict": report.verdict,
            "target": report.description,
            "seed": report.seed,
            "runs": [],
            "findings": findings,
            "invariants": [
                {"name": name, "status": report.status(name), "checks": report.checks[name]} for name in CLAIMS
            ],
            "refused": report.refusals,
            "stats": {
                "schedules": report.layouts.total(),
                "requests": report.checks["tokens"],
                "seconds": round(report.seconds, 3),
            },
        }
    )


def _failure(violation: Violation, replay: Sequence[str]) -> Iterator[str]:
    yield f"FAIL {violation.signature}: {violation.message}"
    if violation.case:
        header, _, steps = format_case(violation.case).partition("steps:\n")
        yield from (f"    {line}" for line in header.splitlines()[1:])
        rows = [
            *(line.removeprefix("  - ") for line in steps.splitlines()),
            "(the final restart, and a load of each block)",
        ]
        for number, row in enumerate(rows[: violation.step or None], 1):
            yield f"  {'>' if number == violation.step else ' '} {number:3}  {row}"
    yield f"  Replay: {shlex.join(['hybridcheck', *replay, str(violation.file)])}"
    yield ""
