"""All the renderings of a report of runs."""

from collections.abc import Iterator

from hybridcheck.reports.document import document_of
from hybridcheck.reports.output import Check, Output, Replay, printable
from hybridcheck.reports.terminal import failure_lines, headline, loose_lines, render_text
from hybridcheck.subjects.results import Report


def runs_output(report: Report, replay: Replay) -> Output:
    text, checks = render_text(report, replay), [*_checks(report, replay)]
    return Output(printable([headline(report)]), text, document_of(report), checks, report.results)


def _checks(report: Report, replay: Replay) -> Iterator[Check]:
    for result in report.results:
        group, name = f"{result.case.family}.{result.name}", f"{result.model}, {result.mode}"
        if result.findings:
            yield Check(
                group, name, "failed", result.findings[0].message, printable([*failure_lines(result, [], replay)])
            )
        elif result.is_cut_short:
            yield Check(group, name, "skipped", "an excused crash or hang cut it short")
        elif not (result.doubts or result.withheld):
            yield Check(group, name, "passed")
    if report.seed is not None and report.verdict == "pass":
        yield Check("search", f"seed {report.seed}", "passed")
    for loose in report.loose_findings:
        details = printable([*loose_lines(loose, replay)])
        yield Check(loose.group, str(loose.path), "failed", loose.finding.message, details)
    yield from (Check("inconclusive", doubt, "inconclusive", doubt) for doubt in report.all_doubts)
    yield from (Check("skipped", f"{name} ({reason})", "skipped", reason) for name, reason in report.skipped)
