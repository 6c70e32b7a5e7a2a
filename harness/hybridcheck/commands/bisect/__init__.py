"""`bisect`: from a failing case to the cell, the steps, the features and the commit."""

from dataclasses import replace
from pathlib import Path

from hybridcheck.commands.bisect.cell import find_origin
from hybridcheck.commands.bisect.features import experiments
from hybridcheck.commands.failures import CaseReplayer, result_of, save, trial_of
from hybridcheck.commands.verify import verify_case
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import by_nearness, rests_on_the_case
from hybridcheck.schedule.case import without_expectations
from hybridcheck.schedule.files import load_cases
from hybridcheck.search.shrink import Shrinker
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Report, Result


def bisect_report(subject: Subject, path: Path, selection: Selection, report: Report, folder: Path) -> Result | None:
    """Runs the case, and puts its first failure, bisected, in the report."""
    files = load_cases([path], selection.overrides)
    if len(files) > 1:
        raise UsageError(f"{path} has {len(files)} cases; give bisect a file with one")
    verify_case(subject, files[0], selection, report, is_named=True)
    if not (failure := next((result for result in report.results if result.findings), None)):
        return None
    report.results = [failure]  # which is what an interruption leaves
    report.results = [bisect(subject, failure, report.known, folder, selection)]
    return report.results[0]


def bisect(subject: Subject, failure: Result, known: list[Known], folder: Path, selection: Selection) -> Result:
    """The failure shrunk and saved in `folder`, with what the other axes found as its diagnosis."""
    finding, show = by_nearness(failure.findings)[0], selection.on_progress
    if rests_on_the_case(finding):
        failure.diagnosis = [
            "Not shrunk: only the case's own `expect` or golden is unmet, and each step bears on that."
        ]
        return failure

    show("shrinking")
    trial = replace(trial_of(failure), case=without_expectations(failure.case))
    shrinker = Shrinker(CaseReplayer(subject, known, selection.overrides), trial, finding.signature)
    if not shrinker.repeats():
        failure.replays, failure.diagnosis = shrinker.failure.replays, ["Not shrunk, since it comes and goes."]
        return failure
    shrinker.shrink()
    best = result_of(shrinker.failure)
    best.name, best.file = failure.name, save(best, finding.signature, folder)
    show("scanning the state")
    if subject.targets and (origin := find_origin(subject.targets[0], best)):
        best.origin, best.diagnosis = origin, origin.describe()
    show("turning features off")
    best.experiments = list(experiments(subject, best, finding.signature, known, selection.overrides))
    for outcome in dict.fromkeys(experiment.outcome for experiment in best.experiments):
        features = ", ".join(experiment.feature for experiment in best.experiments if experiment.outcome == outcome)
        best.diagnosis.append(f"{outcome[0].upper()}{outcome[1:]}: {features}.")
    return best
