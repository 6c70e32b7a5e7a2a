"""`verify`: written cases against the reference and their goldens."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hybridcheck.case import Mode
from hybridcheck.case_files import CaseFile, bundled_cases, load_cases
from hybridcheck.errors import UsageError
from hybridcheck.findings import Finding
from hybridcheck.golden import check_golden, orphans
from hybridcheck.paths import possible_paths
from hybridcheck.results import Report, check_case
from hybridcheck.target import Target
from hybridcheck_reference.config import ModelName

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    """The options that every command shares. None means all that the target supports."""

    model: ModelName | None = None
    mode: Mode | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    on_progress: Callable[[str], None] = lambda message: None

    def models(self, target: Target) -> tuple[ModelName, ...]:
        return _narrow("--model", self.model, target.capabilities.models)

    def modes(self, target: Target) -> tuple[Mode, ...]:
        return _narrow("--mode", self.mode, target.capabilities.modes)


def verify(target: Target, paths: list[Path], selection: Selection) -> Report:
    """With no paths, the bundled cases, less those that the target cannot run."""
    report = Report(target.capabilities.description)
    folders = paths or [bundled_cases()]
    files = load_cases(folders, selection.overrides)
    for file in files:
        selection.on_progress(file.name)
        if reason := _verify_case(file, target, selection, report):
            report.skipped.append(f"{file.name} ({reason})")
            if file.path in paths:
                report.doubts.append(f"{file.name} did not run: {reason}")
    if not report.results and not report.doubts:
        report.doubts.append("none of the cases can run on this target")

    for path in orphans(folders):
        fix = ("Restore the case, or run `hybridcheck golden record` on its folder.",)
        report.loose_findings.append(
            (path, Finding("token", "token.golden.orphan", f"{path} has no case", details=fix))
        )
    families = [result.case.family for result in report.results]
    report.possible_paths = possible_paths(target.capabilities, families, "pd" in selection.modes(target))
    return report


def _verify_case(file: CaseFile, target: Target, selection: Selection, report: Report) -> str | None:
    """Returns the reason if the case cannot run."""
    case = file.case
    if lacking := target.capabilities.lacks(case):
        return f"needs {', '.join(lacking)}"
    models = [model for model in selection.models(target) if model in case.models]
    modes = tuple(mode for mode in selection.modes(target) if mode in case.modes)
    if not models or not modes:
        return f"only for {', '.join(case.modes if models else case.models)}"

    report.num_schedules += 1
    taken: Counter[str] = Counter()
    for model in models:
        for result in check_case(case, target, model, modes):
            result.name, result.file = file.name, file.path
            if not selection.overrides:  # a golden belongs to the config in the file
                result.findings += check_golden(file, result)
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
