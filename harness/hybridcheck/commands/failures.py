"""A failing schedule as the shrinker sees it, and as it is saved. `fuzz` and `bisect` share this."""

from collections.abc import Collection, Iterator
from itertools import combinations_with_replacement
from pathlib import Path

from msgspec.structs import replace

from hybridcheck.core.documents import Invalid
from hybridcheck.core.findings import SILENT, by_nearness
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.connectors import possible_connectors
from hybridcheck.schedule.features import models_of
from hybridcheck.schedule.files import CaseFile, save_case, with_config
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.validation import validate
from hybridcheck.search.space import Failure, Replayer, Trial
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.experiments import CannotReplay, Experiments, Variant
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Report, Result
from hybridcheck_reference.config import config_class


class CaseReplayer(Replayer[Case, Result]):
    """`set_keys` are those that `--set` gives."""

    def __init__(self, subject: Subject, known: list[Known], set_keys: Collection[str]) -> None:
        self.subject, self._known, self._set_keys = subject, known, set_keys

    def again(self, case: Case, like: Trial[Case, Result]) -> Trial[Case, Result] | None:
        try:
            result = Experiments(self.subject, like.outcome, self._set_keys).run(Variant(case, like.outcome.mode))
        except CannotReplay:
            return None
        # An excuse may take replays, which are wasted on a case that has lost the failure.
        if any(finding.signature in like.signatures for finding in result.findings):
            excuse_known(self.subject, result, self._known, self._set_keys)
        return trial_of(result)

    def simpler(self, case: Case) -> Iterator[Case]:
        return self.subject.simpler(case)


def replay_saved(subject: Subject, file: CaseFile, selection: Selection, report: Report) -> Iterator[Result]:
    """With `--set` on top and with its own model, as its Replay line will run it. The results are counted."""
    overrides = config_class(file.case.family, file.case.policy).spelled(selection.overrides)
    case = with_config(file.case, overrides)
    # Nobody has named this file, and its connector may have lost its options or name a folder with other uses.
    if connector_of(case.config) not in possible_connectors(overrides):
        report.notes.append(f"{file.path} was not replayed, since --set does not give its connector and its options.")
        return
    if case.config.get("engine_options") != overrides.get("engine_options"):  # which may name a folder too
        report.notes.append(f"{file.path} was not replayed, since --set does not give its `engine_options`.")
        return
    try:
        validate(case)
    except Invalid as invalid:
        report.notes.append(f"{file.path} was not replayed, since --set does not suit it: {invalid}.")
        return
    modes = tuple(mode for mode in selection.modes(subject) if mode in case.modes)
    models = [model for model in (*selection.models(subject), *subject.capabilities.models) if model in models_of(case)]
    if not models or subject.lacks(case):
        return
    for result in subject.check(case, models[0], modes):
        result.name, result.file, result.is_from_search = file.name, file.path, case == file.case
        excuse_known(subject, result, report.known, overrides)
        report.count(result)
        yield result


def trial_of(result: Result, is_guided: bool = True) -> Trial[Case, Result]:
    """Its marks are the pairs of paths that it took together, and each branch of the target's, if it was traced."""
    signatures = [finding.signature for finding in by_nearness(result.findings)]
    pairs = ((result.mode, pair) for pair in combinations_with_replacement(sorted(+result.paths), 2))
    branches = result.reached.branches if result.reached and is_guided else {}
    marks = frozenset([*pairs, *((path, *step) for path, steps in branches.items() for step in steps)])
    if result.is_cut_short and not result.findings:  # by a known defect, which its mutations would mostly meet again
        marks = frozenset()
    return Trial(result.case, len(result.case.steps), result, signatures, marks, SILENT in signatures)


def result_of(failure: Failure[Case, Result]) -> Result:
    result = failure.best.outcome
    result.is_from_search, result.shrunk_from_steps, result.replays = True, failure.first.num_steps, failure.replays
    result.case = replace(result.case, models=(result.model,))
    return result


def save(result: Result, signature: str, folder: Path) -> Path:
    often = "; it showed in {} of {} replays".format(*result.replays) if result.replays else ""
    return save_case(result.case, f"{signature}, in {result.mode} mode{often}", folder)
