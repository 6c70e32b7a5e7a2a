"""One JSON report from those of several searches."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hybridcheck.reports.json_report import FORMAT


def merge_reports(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each distinct finding once. `seconds` is summed, so it is the time that one worker would have taken."""
    findings = {finding["signature"]: finding for report in reversed(reports) for finding in report["findings"]}
    totals: dict[str, Counter[str]] = {"paths": Counter(), "stats": Counter()}
    for report in reports:
        for name, total in totals.items():
            total.update(report[name])
    verdicts = {report["verdict"] for report in reports}
    return {
        "format": FORMAT,
        "verdict": next(verdict for verdict in ("fail", "inconclusive", "pass") if verdict in verdicts),
        "targets": sorted({report["target"] for report in reports}),
        "seeds": sorted(report["seed"] for report in reports),
        "runs": [run for report in reports for run in report["runs"]],
        "findings": [*findings.values()],
        **totals,
    }
