"""All the renderings of a report of runs."""

from collections.abc import Iterator, Sequence

from hybridcheck.reports.json_report import render_json
from hybridcheck.reports.output import Check, Output, printable
from hybridcheck.reports.terminal import failure_lines, render_text, summary_lines
from hybridcheck.subjects.results import Report


def runs_output(report: Report, replay: Sequence[str]) -> Output:
    headline = printable(summary_lines(report)[:1])
    return Output(
        report.verdict,
        headline,
        render_text(report, replay),
        render_json(report),
        [*_checks(report, replay)],
        report.results,
    )


def _checks(report: Report, replay: Sequence[str]) -> Iterator[Check]:
    for result in report.results:
        group, name = f"{result.case.family}.{result.name}", f"{result.model}, {result.mode}"
        if result.findings:
            yield Check(
                group, name, "failed", result.findings[0].message, printable([*failure_lines(result, [], replay)])
            )
        elif not result.doubts:
            yield Check(group, name, "passed")
    if report.seed is not None and not any(result.shrunk_from_steps for result in report.results):
        yield Check("search", f"seed {report.seed}", "passed")
    yield from (Check("golden", str(path), "failed", finding.message) for path, finding in report.loose_findings)
    yield from (Check("inconclusive", doubt, "inconclusive", doubt) for doubt in report.all_doubts)
    yield from (Check("skipped", reason, "skipped", reason) for reason in report.skipped)
