"""The reports of `store`."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from hybridcheck.case_files import format_case
from hybridcheck.reports.json_report import FORMAT, encode
from hybridcheck.reports.output import Check, Output, printable
from hybridcheck.stores.invariants import CLAIMS
from hybridcheck.stores.suite import StoreReport, Violation

STATUSES: dict[str, Any] = {
    "holds": "passed",
    "broken": "failed",
    "not promised": "skipped",
    "not reached": "inconclusive",
}
KINDS = {"tasks": "crash", "serialisation": "hang", "tokens": "token"} | dict.fromkeys(
    ("lookup", "honest-hit", "visible", "hybrid"), "hit"
)


def store_output(report: StoreReport, replay: Sequence[str], replay_in_engine: Sequence[str]) -> Output:
    text = _text(report, replay, replay_in_engine)
    checks = []
    for name in (name for name in CLAIMS if report.seed is not None or report.status(name) != "not reached"):
        broken = [violation for violation in report.violations.values() if violation.invariant == name]
        details = [line for item in broken for line in _failure(item, replay if item.case else replay_in_engine)]
        message = broken[0].message if broken else report.status(name)
        checks.append(Check("store", name, STATUSES[report.status(name)], message, printable(details)))
    return Output(report.verdict, text.rpartition("\n")[2], text, _json(report), checks)


def _text(report: StoreReport, replay: Sequence[str], replay_in_engine: Sequence[str]) -> str:
    lines: list[str] = []
    for violation in sorted(report.violations.values(), key=lambda violation: [*CLAIMS].index(violation.invariant)):
        lines += _failure(violation, replay if violation.case else replay_in_engine)
    for number, (invariant, claim) in enumerate(CLAIMS.items(), 1):
        status = report.status(invariant)
        files = [violation.file.name for violation in report.violations.values() if violation.invariant == invariant]
        evidence = ", ".join(files) or (f"{report.checks[invariant]} checks" if status == "holds" else "")
        if status != "not reached" or report.seed is not None:
            lines.append(
                f"{number:2} {invariant:<14}{claim:<52}{status.upper() if files else status:<14}{evidence}".rstrip()
            )
    lines += report.notes
    lines += [f"Refused at start, {count} times: {reason}." for reason, count in report.refusals.most_common(3)]
    layouts = ", ".join(f"{layout} {count}" for layout, count in sorted(report.layouts.items()))
    facts = [f"{report.layouts.total()} cases ({layouts})", *([] if report.seed is None else [f"seed {report.seed}"])]
    facts += ["interrupted"] * report.is_interrupted + [report.description, f"{report.seconds:.1f} s"]
    return printable([*lines, f"{report.verdict.upper()}: {'; '.join(facts)}"])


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
