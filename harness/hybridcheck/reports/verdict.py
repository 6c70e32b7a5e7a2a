"""The report of `check`: its answer, the lines at fault, and what was not verified."""

from collections.abc import Iterator

from hybridcheck.changes.tally import ChangedLines, Gap
from hybridcheck.reports.causes import Group, groups_of
from hybridcheck.reports.changes import allowed_lines, change_lines, clipped, mutant_lines, place_of
from hybridcheck.reports.failures import cause_lines, story_lines, suspect_lines
from hybridcheck.reports.output import Replay, counted, printable
from hybridcheck.reports.terminal import detail_lines
from hybridcheck.subjects.costs import PEAK_MEMORY
from hybridcheck.subjects.results import Report

GAPS_SHOWN, OTHERS_SHOWN, NAMES_SHOWN = 10, 3, 3


def render_check(report: Report, replay: Replay, allows_change: bool, is_verbose: bool) -> str:
    assert report.reach
    lines = report.reach.tally()
    assert lines
    if report.verdict == "fail":
        text = [*_failure(report, replay, allows_change, is_verbose), *_not_verified(report, lines, is_verbose)]
        text += report.notes
    elif report.verdict == "inconclusive":
        text = [*_doubts(report, is_verbose), *_unchecked(report, is_verbose)]
        text += [*_not_verified(report, lines, is_verbose), *report.notes]
    else:
        text = [_pass(report, lines)]
    text += _work(report)
    if allows_change:
        text.append(_allowed(report))
    if report.verdict == "pass":
        text += _accepted(report, lines)
    if is_verbose:
        text += _everything(report, lines)
    else:
        text += _the_rest(report, lines)
    if report.mutants is not None:
        text += mutant_lines(report)
    return printable(text)


def _since(report: Report) -> str:
    assert report.reach and report.reach.change
    base = report.reach.change.base
    return f"since {base} (the base is HEAD itself)" if report.reach.base_is_head else f"since {base}"


def _pass(report: Report, lines: ChangedLines) -> str:
    if not report.target.families:
        return f"PASS: no cache code changed {_since(report)}, so nothing was run."
    if lines.total:
        ran = f"{lines.ran} of {counted(lines.total, 'changed line')} ran"
    else:
        ran = "no changed line had to run" if lines.not_required else "no cache logic changed"
    verdict = f"PASS: nothing is newly wrong {_since(report)}, and {ran}."
    if not lines.not_required:
        return verdict
    more = f" and {len(lines.not_required) - 1} more" if len(lines.not_required) > 1 else ""
    return f"{verdict} Logging or raising that did not run: {place_of(lines.not_required[0])}{more}."


def _failure(report: Report, replay: Replay, allows_change: bool, is_verbose: bool) -> Iterator[str]:
    groups = groups_of(report)
    if groups:
        yield from cause_lines(groups[0], "FAIL")
        yield f"  {_where(groups[0])}"
    for loose in report.loose_findings:
        yield f"FAIL: {loose.finding.message}"
        yield from (f"    {line}" for line in loose.finding.details)
    yield ""
    yield from suspect_lines(report)
    if not groups:
        return
    yield from story_lines(groups[0][0], replay)
    shown = {finding.signature for finding in groups[0][0].findings}
    others = [group for group in groups[1:] if group.lead.signature not in shown]
    for group in others[: None if is_verbose else OTHERS_SHOWN]:
        more = f" and {counted(len(group) - 1, 'other run')}" if len(group) > 1 else ""
        yield f"Another failure, in the case {group[0].name} ({group[0].mode} mode){more}: {group.lead.message}"
    if not allows_change and all(signature.startswith("differs.") for signature in report.signatures):
        yield "Your tree behaves differently from the base, but breaks no rule. If you mean to change what"
        yield "is cached or when, run `check` with --allow-change."
    yield ""


def _where(group: Group) -> str:
    first, names = group[0], {result.name for result in group}
    source = "a generated schedule" if first.is_from_search else f"the case {first.name}"
    others = f", and in {counted(len(names) - 1, 'other case')}" if len(names) > 1 else ""
    return f"It shows in {source}, in {first.mode} mode{others}."


def _doubts(report: Report, is_verbose: bool) -> Iterator[str]:
    first, *others = report.all_doubts
    yield f"INCONCLUSIVE: {first}."
    yield from (f"  Also, {doubt}." for doubt in others[: None if is_verbose else GAPS_SHOWN])
    yield ""


def _not_verified(report: Report, lines: ChangedLines, is_verbose: bool) -> Iterator[str]:
    assert report.reach
    if not (lines.not_run and report.target.families) or report.reach.least_percent is None:  # as with --case
        return
    num_shown = OTHERS_SHOWN if report.has_findings else GAPS_SHOWN
    yield f"Not verified, {_since(report)}:"
    yield from _gaps(lines.not_run[: None if is_verbose else num_shown])
    if len(lines.not_run) > num_shown and not is_verbose:
        yield f"  and {counted(len(lines.not_run) - num_shown, 'more line')}, which --verbose lists"
    yield ""
    if report.has_findings:
        yield from ("The search ends at a failure, so these may run once that is fixed.", "")
        return
    yield "To run them, write a case that reaches them and name it under `cases:` in hybridcheck.yaml, or try more"
    yield "--schedules. If they cannot run here, accept them with --min-changed 0, or `exclude:` their file for good."
    yield ""


def _unchecked(report: Report, is_verbose: bool) -> Iterator[str]:
    assert report.reach
    if not (functions := report.reach.unchecked):
        return
    for each in functions[: None if is_verbose else OTHERS_SHOWN]:
        yield f"{each.path}:{each.line}: `{each.name}` ran, but no check caught any of these mutants of it:"
        yield from (f"      {clipped(mutant)}" for mutant in each.mutants[: None if is_verbose else OTHERS_SHOWN])
    if len(functions) > OTHERS_SHOWN and not is_verbose:
        yield f"  and {counted(len(functions) - OTHERS_SHOWN, 'more function')}, which --verbose lists"
    yield ""
    yield "So a mistake there might pass too. Write a case in which it would matter, and name it under `cases:` in"
    yield "hybridcheck.yaml. If it cannot matter here, accept that with --min-changed 0."
    yield ""


def _gaps(gaps: list[Gap]) -> Iterator[str]:
    for gap in gaps:
        guard = f"; it runs only if {gap.guard}" if gap.guard else ""
        yield f"  {place_of(gap)}: {gap.reason}{' in the base' if gap.deleted else ''}{guard}"
        if gap.text:
            yield f"      {clipped(gap.text)}"


def _work(report: Report) -> Iterator[str]:
    if report.target.families:
        work = counted(report.num_cases, "written case")
        if report.seed is not None:
            work += (
                f" and {counted(report.num_schedules - report.num_cases, 'generated schedule')} (seed {report.seed})"
            )
        yield f"Ran {work} in {report.seconds:.0f} s, on {report.target.description}."


def _allowed(report: Report) -> str:
    if not report.differences:
        return "--allow-change was given, and the two sides did not differ."
    aspects = ", ".join(aspect.replace("-", " ") for aspect in report.differences)
    hits = "{:,} tokens won and {:,} lost".format(*(report.hit_changes[way] for way in ("won", "lost")))
    line = f"Allowed by --allow-change: your tree DIFFERS in {aspects}. Hits: {hits}."
    for cost, ways in sorted(report.cost_changes.items()):
        if cost == PEAK_MEMORY:
            line += f" Peak memory: higher in {counted(ways['rise'], 'pool')} and lower in {ways['fall']:,}."
        else:
            line += f" {cost.capitalize()}: {ways['rise']:,} more and {ways['fall']:,} fewer."
    return line


def _accepted(report: Report, lines: ChangedLines) -> Iterator[str]:
    assert report.reach
    if lines.not_run:
        least = report.reach.least_percent
        how = "Not required with --case" if least is None else f"Accepted by --min-changed {least:g}"
        places = _first_few([*map(place_of, lines.not_run)])
        yield f"{how}: {counted(len(lines.not_run), 'changed line')} did not run ({places})."
    if functions := report.reach.unchecked:
        names = _first_few([f"`{each.name}`" for each in functions])
        yield f"Accepted by --min-changed {report.reach.least_percent:g}: no mutant of {names} was caught."
    if report.reach.unjudged:
        names = _first_few([f"`{name}`" for name in report.reach.unjudged])
        yield f"No mutant of {names} could be judged, so it is not known whether a mistake there would show."


def _the_rest(report: Report, lines: ChangedLines) -> Iterator[str]:
    """In one line."""
    facts = []
    if report.fixed:
        facts.append(f"FIXED {_first_few([*report.fixed])}")
    if report.renames:
        facts.append("renames that hybridcheck.yaml needs for later runs")
    if report.notes and report.verdict == "pass":
        facts.append(counted(len(report.notes), "note"))
    if report.excused:
        facts.append(f"{counted(len(report.excused), 'known defect')}, which this change did not introduce")
    if report.handled:
        facts.append(f"{counted(len(report.handled), 'exception')} that the engine handled")
    if lines.not_required and report.verdict == "inconclusive":
        facts.append(f"{counted(len(lines.not_required), 'line')} of logging or raising that did not run")
    if lines.outside:
        example = f", such as {lines.outside[0]}" if len(lines.outside) > 1 else f", {lines.outside[0]}"
        facts.append(f"{counted(len(lines.outside), 'changed file')} outside the scope{example}")
    if report.target.families:
        facts.append("what was not checked")
    if facts:
        yield f"--verbose also lists: {'; '.join(facts)}."


def _everything(report: Report, lines: ChangedLines) -> Iterator[str]:
    yield ""
    if report.verdict == "pass":
        yield from report.notes
    if report.verdict == "pass" and lines.not_run:
        yield "Changed lines that did not run:"
        yield from _gaps(lines.not_run)
    if lines.not_required:
        yield "Changed lines that only log or raise, and did not run:"
        yield from _gaps(lines.not_required)
    yield from allowed_lines(report)
    yield from change_lines(report, None)
    yield from detail_lines(report)


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
