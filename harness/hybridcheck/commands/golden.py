"""`golden record` and `golden diff`: the only way that a golden changes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from deepdiff import DeepDiff

from hybridcheck.core.documents import write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target
from hybridcheck.schedule.features import models_of
from hybridcheck.schedule.files import load_cases
from hybridcheck.schedule.validation import refuse_if_too_long
from hybridcheck.subjects.golden import (
    FORMAT,
    Golden,
    Unfinished,
    format_golden,
    golden_path,
    orphans,
    read_golden,
    record,
    recording_name,
)
from hybridcheck.subjects.single import SingleTarget


@dataclass(frozen=True)
class Change:
    path: Path
    golden: Golden | None  # None removes the file
    lines: list[str]

    def apply(self) -> None:
        if self.golden:
            write_atomically(self.path, format_golden(self.golden))
        else:
            self.path.unlink()


def propose(paths: list[Path], drafter: Target, show: Callable[[str], None]) -> list[Change]:
    """How the goldens differ from the reference's tokens. `drafter` supplies guesses, which cannot change them."""
    goldens: dict[Path, Golden] = {}
    owners: dict[Path, Path] = {}
    for file in load_cases(paths):
        if not (path := golden_path(file.path)):
            raise UsageError(f"{file.path}: only cases in a folder called `cases` have goldens; move it into one")
        if not owners.setdefault(path, file.path).samefile(file.path):
            raise UsageError(f"{owners[path]} and {file.path} would share {path}; rename one")
        refuse_if_too_long(file.case, models_of(file.case), file.path)
        show(file.name)
        for model in models_of(file.case):
            [draft] = SingleTarget(drafter).check(file.case, model, ("normal",))
            recording = record(file, model, {answer.id: answer.tokens for answer in draft.answers})
            goldens.setdefault(path, Golden(FORMAT, {})).recordings[recording_name(file, model)] = recording
    changes = [Change(path, new, _differences(path, new)) for path, new in goldens.items()]
    for path in orphans(paths):
        with suppress(Unfinished):
            read_golden(path)  # refuses a file that is not ours to remove
        changes.append(Change(path, None, ["its case is gone"]))
    return [change for change in changes if change.lines]


def _differences(path: Path, new: Golden) -> list[str]:
    try:
        old = read_golden(path)
    except Unfinished:
        return ["it is empty or has a merge conflict"]
    before, after = (msgspec.to_builtins(golden.recordings) for golden in (old, new))
    difference = DeepDiff(before, after, view="tree", zip_ordered_iterables=True, threshold_to_diff_deeper=0)
    lines: dict[str, str] = {}  # a request's first difference stands for the rest
    for kind, levels in difference.items():
        for level in levels:
            place = [str(part) for part in level.path(output_format="list")]
            what = kind.rpartition("_")[2] if kind.endswith(("added", "removed")) else f"{level.t1} -> {level.t2}"
            lines.setdefault(" ".join(place[:3]), f"{' '.join(place)}: {what}")
    return list(lines.values())
