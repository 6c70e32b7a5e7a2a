"""`verify`: written cases against the reference and their goldens."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Mode
from hybridcheck.schedule.files import CaseFile, load_cases
from hybridcheck.schedule.validation import refuse_if_too_long
from hybridcheck.subjects.golden import orphans
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import ModelName

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """The options that every command shares. None means all that the target supports."""

    model: ModelName | None = None
    mode: Mode | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    on_progress: Callable[[str], None] = lambda message: None
    job: int = 0  # which share of the work is this process's
    num_jobs: int = 1

    def models(self, checker: SingleTarget) -> tuple[ModelName, ...]:
        return _narrow("--model", self.model, checker.capabilities.models)

    def modes(self, checker: SingleTarget) -> tuple[Mode, ...]:
        return _narrow("--mode", self.mode, checker.capabilities.modes)


def verify(checker: SingleTarget, paths: list[Path], selection: Selection, report: Report) -> None:
    """With no paths, the bundled cases, less those that the target cannot run."""
    folders = paths or [checker.own_cases()]
    files = load_cases(folders, selection.overrides)
    if not paths and not checker.capabilities.follows_policy:
        files = [file for file in files if not file.case.settings().recurrent]
        if not selection.job:
            report.skipped.append("the linear_full cases (their hits are those of LightLLM's policy)")
    with report.until_stopped():
        for file in files[selection.job :: selection.num_jobs]:
            verify_case(checker, file, selection, report, is_named=file.path in paths)
    for path in orphans(folders) if checker.uses_goldens else ():
        fix = ("Restore the case, or run `hybridcheck golden record` on its folder.",)
        finding = Finding("token", "token.golden.orphan", f"{path} has no case", details=fix)
        report.loose_findings.append((path, finding))


def verify_case(
    checker: SingleTarget, file: CaseFile, selection: Selection, report: Report, is_named: bool = False
) -> None:
    """A case that cannot run is skipped, which is inconclusive if the user asked for it by name."""
    selection.on_progress(file.name)
    if reason := _run_case(file, checker, selection, report):
        report.skipped.append(f"{file.name} ({reason})")
        report.doubts += [f"{file.name} did not run: {reason}"] * is_named


def _run_case(file: CaseFile, checker: SingleTarget, selection: Selection, report: Report) -> str | None:
    """Returns the reason if the case cannot run."""
    case = file.case
    if lacking := checker.lacks(case):
        return f"needs {', '.join(lacking)}"
    models = [model for model in selection.models(checker) if model in case.models]
    modes = tuple(mode for mode in selection.modes(checker) if mode in case.modes)
    if not models or not modes:
        return f"only for {', '.join(case.modes if models else case.models)}"

    refuse_if_too_long(case, models, file.path)
    report.num_schedules += 1
    report.possible_paths.update(checker.possible_paths(case.family, modes))
    taken: Counter[str] = Counter()
    for model in models:
        for result in checker.check(case, model, modes):
            result.name, result.file = file.name, file.path
            if not selection.overrides:  # a golden belongs to the config in the file
                result.findings += checker.golden_findings(file, result)
            report.results.append(result)
            report.count(result)
            report.doubts += [f"{file.name}: {doubt}" for doubt in result.doubts]
            taken += result.paths
    if missed := [path for path in case.requires if not taken[path]]:
        report.doubts.append(f"{file.name} requires {', '.join(missed)}, which never ran")
    return None


def _narrow(option: str, wanted: T | None, supported: tuple[T, ...]) -> tuple[T, ...]:
    if wanted is not None and wanted not in supported:
        raise UsageError(f"this target does not support {option} {wanted}; use {' or '.join(map(str, supported))}")
    return supported if wanted is None else (wanted,)
