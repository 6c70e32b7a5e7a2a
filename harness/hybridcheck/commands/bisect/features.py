"""The feature axis: the same case with one thing turned off at a time."""

from collections.abc import Iterator
from typing import Any

from hybridcheck.schedule.case import Case
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.diagnosis import Experiment
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget


def experiments(subject: Subject, failure: Result, signature: str, known: list[Known]) -> Iterator[Experiment]:
    def attempt(feature: str, subject: Subject, case: Case, mode: Any = failure.mode) -> Experiment:
        if subject.lacks(case) or mode not in subject.capabilities.modes:
            return Experiment(feature, "cannot be turned off on this target", None)
        [result] = subject.check(case, failure.model, (mode,))
        result.excuse(known)
        if not result.findings:
            return Experiment(feature, "passes without", True)
        if any(finding.signature == signature for finding in result.findings):
            return Experiment(feature, "still fails without", False)
        return Experiment(feature, f"fails in another way ({result.findings[0].signature}) without", None)

    for feature, case in subject.variants(failure.case):
        yield attempt(feature, subject, case) if case else Experiment(feature, "not needed, as it is not in use", False)
    if failure.mode == "pd":
        yield attempt("PD", subject, failure.case, "normal")
    else:
        yield Experiment("PD", "not needed, as it is not in use", False)
    for feature, plainer in (
        pair for target in subject.targets for pair in target.plainer(failure.case.family, failure.model)
    ):
        yield attempt(feature, SingleTarget(plainer, subject.uses_policy), failure.case)
