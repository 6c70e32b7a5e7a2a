"""The reports of `faults`."""

import time
from typing import Any, Literal

from hybridcheck.commands.baselines import KL_GATE
from hybridcheck.commands.scorecard import Score, Scorecard
from hybridcheck.reports.json_report import FORMAT, encode
from hybridcheck.reports.output import Check, Output, printable

MARKS = {True: "yes", False: "no", None: "-"}
ROW = "{:<38}{:<32}{:>8}{:>7}{:>9}{:>8}{:>5}"


def faults_output(card: Scorecard) -> Output:
    lines = [ROW.format("fault", "kind", "found", "steps", "located", "tokens", "KL"), *map(_row, card.scores), ""]
    lines += [
        f"FALSE ALARM with no fault: {result.findings[0].message} ({result.file})" for result in card.false_alarms
    ]
    lines += [
        f"MISSED {score.fault.name}: {score.fault.summary} {score.fault.url}"
        for score in card.scores
        if not score.failure
    ]
    total, judged = len(card.scores), [score.is_located for score in card.scores if score.is_located is not None]
    lines.append(
        f"Shrunk cases have a median of {card.median_steps:g} steps. "
        f"Bisect located {sum(judged)} of the {len(judged)} faults that corrupt state."
    )
    if any(score.by_tokens is not None for score in card.scores):
        by_tokens, by_kl = (sum(bool(getattr(score, name)) for score in card.scores) for name in ("by_tokens", "by_kl"))
        lines.append(
            f"Fixed cases with the real model find {by_tokens} by token IDs, "
            f"and {by_kl} with a KL gate of {KL_GATE} too."
        )
    lines.append("Plant one in any command with --target fault:NAME.")
    seconds, clean = time.monotonic() - card.started, sum(control.num_schedules for control in card.controls)
    headline = (
        f"{card.verdict.upper()}: {len(card.found)} of {total} planted faults found, "
        f"in a median of {card.median_seconds:.1f} s; "
        f"{len(card.false_alarms)} false alarms in {clean} schedules with no fault; "
        f"seed {card.seed}; bundled engine on CPU; {seconds:.0f} s"
    )
    document = {
        "format": FORMAT,
        "verdict": card.verdict,
        "seed": card.seed,
        "runs": [],
        "findings": [
            {"kind": finding.kind, "message": finding.message, "case_file": str(result.file)}
            for result in card.false_alarms
            for finding in result.findings
        ],
        "faults": [*map(_entry, card.scores)],
        "stats": {
            "schedules": clean + sum(score.num_schedules for score in card.scores),
            "requests": sum(score.num_requests for score in card.scores)
            + sum(control.num_requests for control in card.controls),
            "seconds": round(seconds, 3),
        },
    }
    missed: Literal["failed", "skipped"] = "failed" if card.verdict == "fail" else "skipped"
    checks = [Check(s.fault.kind, s.fault.name, "passed" if s.failure else missed, "not found") for s in card.scores]
    checks.append(Check("control", "no fault", "failed" if card.false_alarms else "passed", "a false alarm"))
    return Output(card.verdict, headline, printable([*lines, headline]), encode(document), checks)


def _row(score: Score) -> str:
    found = (f"{score.seconds:.1f} s", len(score.failure.case.steps)) if score.failure else ("MISSED", "-")
    marks = (MARKS[mark] for mark in (score.is_located, score.by_tokens, score.by_kl))
    return ROW.format(score.fault.name, score.fault.kind, *found, *marks)


def _entry(score: Score) -> dict[str, Any]:
    fault, failure = score.fault, score.failure
    return {
        "name": fault.name,
        "kind": fault.kind,
        "found": failure is not None,
        "seconds": round(score.seconds, 3),
        "family": fault.family,
        "summary": fault.summary,
        "source": fault.url,
        "schedules": score.num_schedules,
        "signatures": [finding.signature for finding in failure.findings] if failure else [],
        "case_file": str(failure.file) if failure else "",
        "steps": len(failure.case.steps) if failure else None,
        "origin": score.origin,
        "located": score.is_located,
        "found_by_tokens": score.by_tokens,
        "found_by_kl": score.by_kl,
    }
