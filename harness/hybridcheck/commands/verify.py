"""`verify`: written cases against the reference and their goldens."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hybridcheck.checks.hits import NO_DECODE_CACHE, NO_PINS
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.features import models_of
from hybridcheck.schedule.files import CaseFile, load_cases
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.paths import PATHS
from hybridcheck.schedule.validation import refuse_if_too_long
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.golden import orphans
from hybridcheck.subjects.results import LooseFinding, Report, Result


def verify(subject: Subject, paths: list[Path], selection: Selection, report: Report) -> None:
    """With no paths, the bundled cases, less those that the target cannot run."""
    folders = paths or [subject.own_cases()]
    files = load_cases(folders, selection.overrides)
    if not selection.job:
        selection.progress.plan(len(files))
    with report.until_stopped():
        for file in _share(files, selection):
            verify_case(subject, file, selection, report, is_named=file.path in paths)
    if subject.uses_goldens:
        for path in orphans(folders):
            fix = ("Restore the case, or run `hybridcheck golden record` on its folder.",)
            finding = Finding("token", "token.golden.orphan", f"{path} has no case", details=fix)
            report.loose_findings.append(LooseFinding("golden", path, finding))


def _share(files: list[CaseFile], selection: Selection) -> Iterator[CaseFile]:
    """Each job takes the next when it is free. The largest go first, so that the jobs end together."""
    if selection.num_jobs == 1:
        yield from files
        return
    ranked = sorted(files, key=lambda file: -sum(file.case.request_lengths()))
    for turn in selection.turns.numbers_below(len(ranked)):
        yield ranked[turn]


def verify_case(subject: Subject, file: CaseFile, selection: Selection, report: Report, is_named: bool = False) -> None:
    """A case that cannot run is skipped, which is inconclusive if the user asked for it by name."""
    selection.on_progress(f"case {file.name}")
    if reason := _run_case(file, subject, selection, report):
        report.skipped.append((file.name, reason))
        if is_named:
            report.doubts.append(f"{file.name} did not run: {reason}")
    selection.progress.advance()


def _run_case(file: CaseFile, subject: Subject, selection: Selection, report: Report) -> str | None:
    """Returns the reason if the case cannot run."""
    case = file.case
    if lacking := subject.lacks(case):
        return f"needs {', '.join(lacking)}"
    models = [model for model in selection.models(subject) if model in models_of(case)]
    modes = tuple(mode for mode in selection.modes(subject) if mode in case.modes)
    if not models or not modes:
        return f"only for {', '.join(case.modes if models else models_of(case))}"

    refuse_if_too_long(case, models, file.path)
    report.num_schedules += 1
    report.num_cases += 1
    report.possible_paths.update(subject.possible_paths(case.family, modes))
    taken: Counter[str] = Counter()
    first, started = len(report.results), report.seconds
    for model in models:
        # A golden belongs to the config in the file.
        for result in subject.check(case, model, modes, None if selection.overrides else file):
            if result.is_refused and file.is_bundled and connector_of(case.config):
                return "its sizes are refused"
            result.name, result.file = file.name, file.path
            result.seconds, started = report.seconds - started, report.seconds
            report.results.append(result)
            excuse_known(subject, result, report.known, selection.overrides)
            report.count(result)
            report.doubts += [f"{file.name}: {doubt}" for doubt in result.doubts]
            taken += result.paths
            if result.findings:
                selection.progress.fail(f"{result.findings[0].signature}, in the case {file.name}")
            else:
                result.reached = result.base_reached = None
    unused = set.intersection(*(result.unused_keys for result in report.results[first:]))
    if unused and not file.is_bundled:  # ours serve many targets
        report.notes.append(f"UNUSED in {file.name}, in every run: {', '.join(sorted(unused))}.")
    missed = [path for path in case.requires if not taken[path]]
    if unowed := [path for path in missed if _is_beyond(subject, file, path, report.results[first:])]:
        missed = [path for path in missed if path not in unowed]
        report.gaps["required_paths"] = "some need a decode cache, a pin or a known policy that the target lacks"
    # A failure explains what did not run. So does a crash that a base has too, where changed lines are the measure.
    has_stopped = any(
        each.findings or each.missing_evidence or (report.reach and each.is_cut_short)
        for each in report.results[first:]
    )
    if missed and subject.is_held_to(case) and not has_stopped:
        report.doubts.append(doubt := f"{file.name} requires {', '.join(missed)}, which never ran")
        for result in report.results[first:]:
            result.doubts.append(doubt)
    return None


def _is_beyond(subject: Subject, file: CaseFile, path: str, results: list[Result]) -> bool:
    """Whether the target has said that it lacks what the path needs. Only our own cases ask more than it can show."""
    lacking = {key for result in results for key in result.not_checked}
    is_unseen = bool(PATHS[path] & {"policy", "rules"}) and not subject.capabilities.follows_policy
    return (
        (NO_DECODE_CACHE in lacking and "pd" in PATHS[path] and "delay" not in PATHS[path])
        or (NO_PINS in lacking and "sessions" in PATHS[path])
        or (is_unseen and file.is_bundled)
    )
