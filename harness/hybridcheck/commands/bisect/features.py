"""The feature axis: the same case with one thing turned off at a time."""

from collections.abc import Collection, Iterator

from hybridcheck.schedule.variants import PD
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.diagnosis import Experiment
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.experiments import CannotReplay, Experiments, Variant
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget


def experiments(
    subject: Subject, failure: Result, signature: str, known: list[Known], set_keys: Collection[str]
) -> Iterator[Experiment]:
    def attempt(feature: str, subject: Subject, variant: Variant | None) -> Experiment:
        if not variant:
            return Experiment(feature, "not needed, as it is not in use", False)
        try:
            result = Experiments(subject, failure, set_keys).run(variant)
        except CannotReplay as reason:
            return Experiment(feature, f"cannot be turned off ({reason})", None)
        excuse_known(subject, result, known, set_keys)
        if any(finding.signature == signature for finding in result.findings):
            return Experiment(feature, "still fails without", False)
        if result.findings:
            return Experiment(feature, f"fails in another way ({result.findings[0].signature}) without", None)
        if result.is_cut_short or result.missing_evidence - failure.missing_evidence:
            return Experiment(feature, "is inconclusive without", None)
        return Experiment(feature, "passes without", True)

    own = Experiments(subject, failure, set_keys)
    for name, condition in subject.conditions.items():
        if (variant := own.without(name)) or condition.is_always_listed:
            yield attempt(condition.label, subject, variant)
    yield attempt("PD", subject, own.without(PD))
    for target in subject.targets:
        for feature, plainer in target.plainer(failure.case.family, failure.model):
            yield attempt(feature, SingleTarget(plainer, subject.uses_policy), Variant(failure.case, failure.mode))
