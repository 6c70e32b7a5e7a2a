"""A change's lines for each reader: a table, a marked diff, GitHub's annotations and LCOV."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby

from hybridcheck.changes.change import Change
from hybridcheck.changes.tally import ChangedLines, FileLines, Gap
from hybridcheck.reports.output import counted, printable
from hybridcheck.subjects.reach import Reach, Suspect
from hybridcheck.subjects.results import Report

FILES_SHOWN, RANGES_SHOWN, NAMES_SHOWN, CONTEXT_LINES, MAX_DIFF_ROWS = 6, 5, 3, 2, 4000
CODE_CHARACTERS = 100
Row = tuple[str, int | None, str]  # a mark, the line's number in the new file, and its text


def place_of(line: Gap | Suspect) -> str:
    return f"{line.path}:{line.line}{' (deleted)' if line.deleted else ''}"


def clipped(code: str) -> str:
    return code if len(code) <= CODE_CHARACTERS else f"{code[: CODE_CHARACTERS - 3]}..."


def allowed_lines(report: Report) -> Iterator[str]:
    for aspect, (message, *_) in report.differences.items():
        yield f"DIFFERS in {counted(len(report.differences[aspect]), 'run')}: {message}"


def change_lines(report: Report, files_shown: int | None = FILES_SHOWN) -> Iterator[str]:
    yield from (f"FIXED {signature}: the base had it ({message})" for signature, message in report.fixed.items())
    if report.reach and (change := report.reach.change) and (tally := report.reach.tally()):
        yield from _table(change, tally, files_shown)
        if names := report.renames:
            yield "Renames were followed. So that later runs follow them too, hybridcheck.yaml needs these lines:"
            yield from (
                "    format: 1",
                "    names:",
                *(f"      {ours}: {upstream}" for ours, upstream in names.items()),
            )


def _table(change: Change, tally: ChangedLines, files_shown: int | None) -> Iterator[str]:
    moved = f"{counted(tally.moved, 'line')} only moved, or had a name or a type hint changed"
    if tally.total:
        share = f"{tally.ran} of {tally.total} ran ({100 * tally.ran // tally.total}%)"
        if tally.moved:
            share += f"; {moved}"
        yield f"Changed lines since {change.base}: {share}."
    elif len(tally.outside) < len(change.paths):
        detail = f": {moved}" if tally.moved else ""
        yield f"No cache logic changed since {change.base}{detail}."
    else:
        yield f"No cache code changed since {change.base}."
    files = sorted((file for file in tally.files if file.total), key=lambda file: file.num_ran - file.total)
    for file in files[:files_shown]:
        gaps = {
            "never ran": file.never_ran,
            "replaced by a stand-in": file.stand_in,
            "deleted, and never ran in the base": file.deleted_never_ran,
        }
        notes = "".join(f"; {what}: {_brief(lines)}" for what, lines in gaps.items() if lines)
        yield f"  {file.num_ran:4} of {file.total:<4} {file.path}{notes}"
    if files_shown and (rest := files[files_shown:]):
        yield f"  and {counted(len(rest), 'more file')}, which --html and --json have"
    if tally.outside:
        more = f" and {len(tally.outside) - NAMES_SHOWN} more" if len(tally.outside) > NAMES_SHOWN else ""
        yield f"Changed outside the scope, and not checked: {', '.join(tally.outside[:NAMES_SHOWN])}{more}."


def mutant_lines(report: Report) -> Iterator[str]:
    mutants = report.mutants or []
    assert report.reach
    judged = [each for each in mutants if not each.inconclusive]
    yield from (f"NOT CAUGHT {each.path}:{each.line}: {each.change}" for each in judged if not each.noticed)
    for each in mutants:
        if each.inconclusive:
            yield f"INCONCLUSIVE {each.path}:{each.line}: {each.change}; {each.inconclusive}"
    where = "changed lines that ran"
    if not report.reach.change:
        hits = [was_run for _, lines in _executable(report.reach) for was_run in lines.values()]
        where = f"the {sum(hits):,} lines that ran, of the scope's {len(hits):,}"
    apart = f", and {len(mutants) - len(judged)} inconclusive" if judged != mutants else ""
    yield f"Mutants: {sum(each.noticed for each in mutants)} of {len(mutants)} caught{apart}, in {where}."


def marked_diffs(change: Change, tally: ChangedLines) -> Iterator[tuple[FileLines, list[Row]]]:
    """Of the files that have changed in substance, those with the most that did not run first."""
    rows_left = MAX_DIFF_ROWS
    for lines in sorted((file for file in tally.files if file.total), key=lambda file: file.num_ran - file.total):
        kinds = {"moved": lines.moved, "ran": lines.ran, "never": lines.never_ran, "stand-in": lines.stand_in}
        marks, rows = {line: kind for kind, own in kinds.items() for line in own}, list[Row]()
        old, new = (text.split("\n") for text in change.texts[lines.path])
        for tag, first, end, start, stop in SequenceMatcher(None, old, new).get_opcodes():
            for index in range(first, end):
                if index + 1 in lines.deleted_never_ran:
                    rows.append(("never", None, old[index]))
                elif tag != "equal":
                    rows.append(("removed", None, old[index]))
            plain = "same" if tag == "equal" else "added"
            rows += [(marks.get(index + 1, plain), index + 1, new[index]) for index in range(start, stop)]
        shown = _hunks(rows)
        drawn = shown[:rows_left]
        if len(shown) > rows_left:
            drawn.append(("gap", None, "(The rest is not drawn.)"))
        yield lines, drawn
        rows_left = max(0, rows_left - len(shown))


def _hunks(rows: list[Row]) -> list[Row]:
    changed = (index for index, (mark, *_) in enumerate(rows) if mark != "same")
    near = {index + offset for index in changed for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
    shown = list[Row]()
    for is_near, group in groupby(range(len(rows)), near.__contains__):
        shown += [rows[index] for index in group] if is_near else [("gap", None, "...")]
    return shown


def annotations(report: Report) -> Iterator[str]:
    tally = report.reach.tally() if report.reach else None
    if tally:
        for gap in tally.not_run:
            if gap.deleted:
                message = (
                    f"Line {gap.line} of the base is deleted, and that was not verified: {gap.reason} in the base."
                )
                yield _annotation("warning", gap.path, 1, message)
            else:
                yield _annotation("warning", gap.path, gap.line, f"This change was not verified: {gap.reason}.")
    if report.reach:
        for function in report.reach.unchecked:
            message = "This change was not verified: no check caught any mutant (a deliberate bug) in this function."
            yield _annotation("warning", function.path, function.line, message)
    for each in (each for each in report.mutants or () if not (each.noticed or each.inconclusive)):
        yield _annotation("warning", each.path, each.line, f"No check caught this mutant: {each.change}")


def render_lcov(reach: Reach) -> str:
    """Of the whole scope. A line is marked as run once, however often it was."""
    rows = []
    for path, lines in _executable(reach):
        rows += [f"SF:{printable([path])}", *(f"DA:{line},{was_run:d}" for line, was_run in sorted(lines.items()))]
        rows += [f"LF:{len(lines)}", f"LH:{sum(lines.values())}", "end_of_record"]
    return "".join(f"{row}\n" for row in rows)


def _executable(reach: Reach) -> Iterator[tuple[str, dict[int, bool]]]:
    for path, module in reach.modules().items():
        ran = {statement.line for statement in module.ran(reach.lines.get(reach.scope.place(path), set()))}
        yield path, {statement.line: statement.line in ran for statement in module.statements()}


def _annotation(level: str, path: str, line: int, message: str) -> str:
    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in printable([text]))

    return (
        f"::{level} file={escaped(path, '%:,')},line={line},endLine={line},title=hybridcheck::{escaped(message, '%')}"
    )


def _spans(lines: list[int]) -> list[tuple[int, int]]:
    runs = ([line for _, line in group] for _, group in groupby(enumerate(lines), lambda each: each[1] - each[0]))
    return [(run[0], run[-1]) for run in runs]


def _brief(lines: list[int]) -> str:
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in _spans(lines)]
    if len(spans) > RANGES_SHOWN:
        spans[RANGES_SHOWN:] = ["..."]
    return ", ".join(spans)
