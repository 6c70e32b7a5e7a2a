"""A change's lines for each reader: a table, a marked diff, GitHub's annotations and LCOV."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from pathlib import Path

from hybridcheck.changes.change import Change, ChangedLines, FileLines
from hybridcheck.changes.diff import parse_all, read_source
from hybridcheck.reports.output import counted, printable
from hybridcheck.subjects.reach import Reach
from hybridcheck.subjects.results import Report

FILES_SHOWN, RANGES_SHOWN, NAMES_SHOWN, CONTEXT_LINES, MAX_DIFF_ROWS = 6, 5, 3, 2, 4000
Row = tuple[str, int | None, str]  # a mark, the line's number in the new file, and its text


def change_lines(report: Report, files_shown: int | None = FILES_SHOWN) -> Iterator[str]:
    yield from (f"FIXED {signature}: the base had it ({message})" for signature, message in report.mended.items())
    for aspect, (message, *_) in report.differences.items():
        yield f"DIFFERS in {counted(len(report.differences[aspect]), 'run')}: {message}"
    if +report.hit_changes:
        yield "Hits: {:,} tokens won and {:,} lost.".format(*(report.hit_changes[way] for way in ("won", "lost")))
    if report.reach and (change := report.reach.change) and (tally := report.reach.tally()):
        yield from _table(change, tally, files_shown)
        if names := report.target.renamed:
            yield "Renames were followed. So that later runs follow them too, hybridcheck.yaml needs these lines:"
            yield from ("    format: 1", "    names:", *(f"      {ours}: {theirs}" for ours, theirs in names.items()))
    if report.mutants is not None:
        yield from _mutants(report)


def _table(change: Change, tally: ChangedLines, files_shown: int | None) -> Iterator[str]:
    moved = f"{counted(tally.moved, 'line')} only moved or had a name changed"
    if tally.total:
        share = f"{tally.ran} of {tally.total} ran ({100 * tally.ran // tally.total}%)"
        yield f"Changed lines since {change.base}: {share}{f'; {moved}' * bool(tally.moved)}."
    elif len(tally.outside) < len(change.paths):
        yield f"No cache code changed in substance since {change.base}{f': {moved}' * bool(tally.moved)}."
    else:
        yield f"No cache code changed since {change.base}."
    files = sorted((file for file in tally.files if file.total), key=lambda file: len(file.ran) - file.total)
    for file in files[:files_shown]:
        gaps = (("never ran", file.never_ran), ("replaced by a stand-in", file.stand_in))
        notes = "".join(f"; {what}: {_brief(lines)}" for what, lines in gaps if lines)
        yield f"  {len(file.ran):4} of {file.total:<4} {file.path}{notes}"
    if files_shown and (rest := files[files_shown:]):
        yield f"  and {counted(len(rest), 'more file')}, which --html and --json have"
    if tally.outside:
        more = f" and {len(tally.outside) - NAMES_SHOWN} more" * (len(tally.outside) > NAMES_SHOWN)
        yield f"Changed outside the scope, and not accounted for: {', '.join(tally.outside[:NAMES_SHOWN])}{more}."


def _mutants(report: Report) -> Iterator[str]:
    mutants = report.mutants or []
    assert report.reach
    yield from (f"UNNOTICED {each.path}:{each.line}: {each.change}" for each in mutants if not each.noticed)
    where = "changed lines that ran"
    if not report.reach.change:
        hits = [was_run for _, lines in _executable(report.reach) for was_run in lines.values()]
        where = f"the {sum(hits):,} lines that ran, of the scope's {len(hits):,}"
    yield f"Slips: {sum(each.noticed for each in mutants)} of {len(mutants)} noticed, planted in {where}."


def marked_diffs(reach: Reach) -> Iterator[tuple[FileLines, list[Row]]]:
    tally, rows_left = reach.tally(), MAX_DIFF_ROWS
    diffs = {file.path: file for file in reach.change.files} if reach.change else {}
    for lines in tally.files if tally else ():
        file, rows = diffs[lines.path], list[Row]()
        kinds = {"moved": lines.moved, "ran": lines.ran, "never": lines.never_ran, "stand-in": lines.stand_in}
        ends = {each.line: each.last_line for each in (*file.changed, *file.moved)}
        marks = {
            line: kind for kind, firsts in kinds.items() for first in firsts for line in range(first, ends[first] + 1)
        }
        old, new = file.old_text.split("\n"), file.new_text.split("\n")
        for tag, first, end, start, stop in SequenceMatcher(None, old, new).get_opcodes():
            rows += [("removed", None, text) for text in old[first:end] if tag != "equal"]
            plain = "same" if tag == "equal" else "added"
            rows += [(marks.get(index + 1, plain), index + 1, new[index]) for index in range(start, stop)]
        shown = _hunks(rows)
        yield lines, shown[:rows_left] + [("gap", None, "(The rest is not drawn.)")] * (len(shown) > rows_left)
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
    for file in tally.files if tally else ():
        for level, lines, what in (
            ("warning", file.never_ran, "never ran"),
            ("notice", file.stand_in, "was replaced by a stand-in"),
        ):
            yield from (_annotation(level, file.path, *span, f"This changed code {what}.") for span in _spans(lines))
    for each in (each for each in report.mutants or () if not each.noticed):
        yield _annotation("warning", each.path, each.line, each.line, f"Nothing noticed this slip: {each.change}")


def render_lcov(reach: Reach) -> str:
    """Of the whole scope. A line is marked as run once, however often it was."""
    rows = []
    for path, lines in _executable(reach):
        rows += [f"SF:{printable([path])}", *(f"DA:{line},{was_run:d}" for line, was_run in sorted(lines.items()))]
        rows += [f"LF:{len(lines)}", f"LH:{sum(lines.values())}", "end_of_record"]
    return "".join(f"{row}\n" for row in rows)


def _executable(reach: Reach) -> Iterator[tuple[str, dict[int, bool]]]:
    scope = reach.scope
    paths = (str(path.relative_to(scope.root)) for path in _sources(reach))
    texts = {path: read_source(scope.root / path) for path in sorted(paths) if scope.holds(path, reach.lines)}
    for path, module in parse_all(texts).items():
        ran = {statement.line for statement in module.ran(reach.lines.get(scope.place(path), set()))}
        yield path, {statement.line: statement.line in ran for statement in module.statements()}


def _sources(reach: Reach) -> set[Path]:
    root, tops = reach.scope.root, {entry.partition("/")[0] for entry in reach.scope.entries}
    beside = {Path(place).parent for place in reach.lines if Path(place).is_relative_to(root)}
    found = {path for top in tops for each in root.glob(top) for path in (each, *each.rglob("*.py")) if path.is_file()}
    return found | {path for folder in beside for path in folder.glob("*.py")}


def _annotation(level: str, path: str, first: int, last: int, message: str) -> str:
    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in printable([text]))

    return (
        f"::{level} file={escaped(path, '%:,')},line={first},endLine={last},title=hybridcheck::{escaped(message, '%')}"
    )


def _spans(lines: list[int]) -> list[tuple[int, int]]:
    runs = ([line for _, line in group] for _, group in groupby(enumerate(lines), lambda each: each[1] - each[0]))
    return [(run[0], run[-1]) for run in runs]


def _brief(lines: list[int]) -> str:
    spans = [f"{first}-{last}" if last > first else str(first) for first, last in _spans(lines)]
    return ", ".join(spans[:RANGES_SHOWN]) + ", ..." * (len(spans) > RANGES_SHOWN)
