"""`bisect`: from a failing case to the cell, the steps, the features and the commit."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.commands.bisect.cell import find_origin
from hybridcheck.commands.bisect.features import experiments
from hybridcheck.commands.verify import Selection, verify_case
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import lead, rests_on_the_case
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases, save_case
from hybridcheck.schedule.shrink import without_expectations
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.single import SingleTarget


def bisect_report(
    checker: SingleTarget, path: Path, selection: Selection, report: Report, folder: Path
) -> Result | None:
    """Runs the case, and puts its first failure, bisected, in the report."""
    files = load_cases([path], selection.overrides)
    if len(files) > 1:
        raise UsageError(f"{path} has {len(files)} cases; give bisect a file with one")
    verify_case(checker, files[0], selection, report, is_named=True)
    if not (failure := next((result for result in report.results if result.findings), None)):
        return None
    report.results = [failure]  # which is what an interruption leaves
    report.results = [bisect(checker, failure, report.known, folder, selection.on_progress)]
    return report.results[0]


def bisect(
    checker: SingleTarget, failure: Result, known: list[Known], folder: Path, show: Callable[[str], None]
) -> Result:
    """The failure shrunk and saved in `folder`, with what the other axes found as its diagnosis."""
    finding, best = lead(failure.findings), failure
    if rests_on_the_case(finding):
        failure.diagnosis = [
            "Not shrunk: only the case's own `expect` or golden is unmet, and each step bears on that."
        ]
        return failure

    def still_fails(case: Case) -> bool:
        nonlocal best
        show(f"shrinking: {len(best.case.steps)} steps")
        [result] = checker.check(case, failure.model, (failure.mode,))
        result.excuse(known)
        if is_same := any(other.signature == finding.signature for other in result.findings):
            best = result
        return is_same

    case = replace(without_expectations(failure.case), models=(failure.model,), requires=())
    if not still_fails(case):
        failure.diagnosis = ["Not shrunk: the same case passed when it was run again, so the failure comes and goes."]
        return failure
    checker.shrink(case, still_fails)
    best.name, best.shrunk_from_steps = failure.name, len(failure.case.steps)
    best.file = save_case(best.case, f"{finding.signature}, in {best.mode} mode", folder)
    show("scanning the state")
    if checker.targets and (origin := find_origin(checker.targets[0], best)):
        best.origin, best.diagnosis = origin, origin.describe()
    show("turning features off")
    best.experiments = list(experiments(checker, best, finding.signature, known))
    for outcome in dict.fromkeys(experiment.outcome for experiment in best.experiments):
        features = ", ".join(experiment.feature for experiment in best.experiments if experiment.outcome == outcome)
        best.diagnosis.append(f"{outcome[0].upper()}{outcome[1:]}: {features}.")
    return best
