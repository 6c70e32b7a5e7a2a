"""All the renderings of a report of runs."""

from collections.abc import Iterator
from dataclasses import replace

from hybridcheck.reports.causes import Group
from hybridcheck.reports.document import document_of
from hybridcheck.reports.failures import failure_lines, loose_lines
from hybridcheck.reports.output import Check, Output, Replay, printable
from hybridcheck.reports.terminal import headline, render_text
from hybridcheck.reports.verdict import render_check
from hybridcheck.subjects.results import Report


def runs_output(report: Report, replay: Replay) -> Output:
    text, checks = render_text(report, replay), [*_checks(report, replay)]
    summary = render_text(report, replay, files_shown=None) if report.reach else ""
    return Output(printable([headline(report)]), text, document_of(report), checks, report.results, report, summary)


def check_output(report: Report, replay: Replay, allows_change: bool, is_verbose: bool) -> Output:
    text, whole = (render_check(report, replay, allows_change, each) for each in (is_verbose, True))
    checks, answer = [*_checks(report, replay)], text.partition("\n")[0]
    return Output(answer, text, document_of(report), checks, report.results, report, whole)


def _checks(report: Report, replay: Replay) -> Iterator[Check]:
    """A test keeps its name whatever its outcome, so that a CI system's history can follow it."""
    placed: set[str] = set()
    for result in report.results:
        check = Check(f"{result.case.family}.{result.name}", f"{result.model}, {result.mode}", "passed")
        check = replace(check, seconds=result.seconds)
        doubts = [*result.doubts, *map(report.unchecked, sorted(result.missing_evidence))]
        if result.findings:
            details = printable([*failure_lines(Group([result]), replay)])
            yield replace(check, status="failed", message=result.findings[0].message, details=details)
        elif doubts:
            placed.update(doubts, (f"{result.name}: {doubt}" for doubt in doubts))
            yield _in_doubt(check, doubts)
        elif result.is_cut_short:
            yield replace(check, status="skipped", message="an excused crash or hang cut it short")
        else:
            yield check
    for loose in report.loose_findings:
        details = printable([*loose_lines(loose, replay)])
        yield Check(loose.group, str(loose.path or "your tree"), "failed", loose.finding.message, details)
    whole = Check("run", "as a whole", "passed")
    if is_search := report.seed is not None:
        seconds = report.seconds - sum(result.seconds or 0 for result in report.results)
        whole = Check("search", f"seed {report.seed}", "passed", seconds=max(0, seconds))
    if rest := [doubt for doubt in report.all_doubts if is_search or doubt not in placed]:
        yield _in_doubt(whole, rest)
    elif report.verdict == "pass" and (is_search or not report.results):
        yield whole
    yield from (Check("skipped", f"{name} ({reason})", "skipped", reason) for name, reason in report.skipped)


def _in_doubt(check: Check, doubts: list[str]) -> Check:
    return replace(check, status="inconclusive", message=doubts[0], details=printable(doubts))
