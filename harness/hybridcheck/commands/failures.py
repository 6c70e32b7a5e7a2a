"""A failing schedule as the shrinker sees it, and as it is saved. `fuzz` and `bisect` share this."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.core.documents import Invalid
from hybridcheck.core.findings import SILENT, by_nearness
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import save_case
from hybridcheck.schedule.validation import validate
from hybridcheck.search.space import Failure, Replayer, Trial
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Result


class CaseReplayer(Replayer[Case, Result]):
    def __init__(self, subject: Subject, known: list[Known]) -> None:
        self.subject, self._known = subject, known

    def again(self, case: Case, like: Trial[Case, Result]) -> Trial[Case, Result] | None:
        try:
            validate(case)
        except Invalid:
            return None
        if self.subject.lacks(case):
            return None
        [result] = self.subject.check(case, like.outcome.model, (like.outcome.mode,))
        result.excuse(self._known)
        return trial_of(result)

    def simpler(self, case: Case) -> Iterator[Case]:
        return self.subject.simpler(case)


def trial_of(result: Result) -> Trial[Case, Result]:
    """Its marks are the pairs of paths that it took together, and each branch of the target's, if it was traced."""
    signatures = [finding.signature for finding in by_nearness(result.findings)]
    pairs = ((result.mode, pair) for pair in combinations_with_replacement(sorted(+result.paths), 2))
    marks = frozenset([*pairs, *((path, *step) for path, steps in (result.branches or {}).items() for step in steps)])
    return Trial(result.case, len(result.case.steps), result, signatures, marks, SILENT in signatures)


def result_of(failure: Failure[Case, Result]) -> Result:
    result = failure.best.outcome
    result.is_from_search, result.shrunk_from_steps, result.replays = True, failure.first.num_steps, failure.replays
    result.case = replace(result.case, models=(result.model,))
    return result


def save(result: Result, signature: str, folder: Path) -> Path:
    often = "; it showed in {} of {} replays".format(*result.replays) if result.replays else ""
    return save_case(result.case, f"{signature}, in {result.mode} mode{often}", folder)
