"""`fuzz`: generate schedules, shrink each distinct failure once, save it, and go on."""

from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from random import Random

from hybridcheck.commands.failures import CaseReplayer, replay_saved, result_of, save, trial_of
from hybridcheck.commands.guide import Guide
from hybridcheck.core.documents import Invalid
from hybridcheck.core.errors import TargetGone, UsageError, suggest
from hybridcheck.core.jobs import Flag
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.features import WITNESS_FEATURES, features_of, models_of
from hybridcheck.schedule.files import files_in, load_cases
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.generate.recipe import Recipe, mutate, small_recipe
from hybridcheck.schedule.paths import PATHS
from hybridcheck.schedule.validation import is_valid, validate
from hybridcheck.search.loop import Loop
from hybridcheck.search.space import Failure, Space, Trial
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.results import Report, Result
from hybridcheck_reference.events import InUse
from hybridcheck_reference.families import FAMILIES

MAX_DOUBTS = 5  # one is enough for the verdict
MAX_HANGS = 3
SHRINKING_SECONDS = 60  # by which it may outlast a `--budget`
MAX_REDRAWS = 30  # in a row, of schedules that are refused in every mode, beside `engine_options` or a connector
NUM_SAMPLES = 200  # that are built, and not run, to see what `--set` leaves of them


@dataclass(frozen=True)
class Search:
    seed: int
    families: tuple[str, ...] = ()  # empty means all that the target supports
    num_schedules: int | None = None  # for each family
    budget_seconds: float | None = None  # for all of them together
    failures: Path = Path(".hybridcheck/failures")
    replays: bool = True  # those that are there, before anything else
    found_one: Flag | None = None  # given to stop at the first finding, and shared by all jobs
    is_guided: bool = False  # by the branches of a target that has sources
    corpus: Path | None = None  # where the schedules that were the first to take a branch are kept
    resumes: bool = False  # whether it begins with those


def families_of(subject: Subject, search: Search, selection: Selection) -> tuple[str, ...]:
    supported = subject.capabilities.families
    for family in search.families:
        if family not in supported:
            raise UsageError(f"this target does not support --family {family}; {suggest(family, supported)}")
        if selection.model == "real" and not FAMILIES[family].has_real_model:
            raise UsageError(f"only the witness has --family {family}; drop --model")
    has_model = (family for family in supported if selection.model != "real" or FAMILIES[family].has_real_model)
    return search.families or tuple(has_model)


def fuzz(subject: Subject, search: Search, selection: Selection, report: Report) -> None:
    if search.num_schedules and not selection.job:
        selection.progress.plan(search.num_schedules * len(families_of(subject, search, selection)))
    explore(subject, search, selection, report)


def explore(subject: Subject, search: Search, selection: Selection, report: Report) -> None:
    families, random = families_of(subject, search, selection), Random(search.seed + (selection.job << 32))
    report.required_paths = subject.required_paths
    report.seed = search.seed
    with report.until_stopped():
        spaces = [Schedules(subject, family, search, selection, report) for family in families]
        subject.prepare()
        started = report.seconds
        if search.replays and not selection.job:
            replay_failures(subject, families, search, selection, report)
        for index, space in enumerate(spaces, 1):
            paths = subject.possible_paths(space.family, space.modes)
            report.possible_paths.update(path for path in paths if not PATHS[path] & space.switched_off)
            space.deadline_seconds = search.budget_seconds and started + search.budget_seconds * index / len(spaces)
            Loop(space, random, selection.on_progress).explore(space.is_over)


def replay_failures(
    subject: Subject, families: tuple[str, ...], search: Search, selection: Selection, report: Report
) -> None:
    for file in load_cases(files_in(search.failures)):
        if file.case.family in families:
            for result in replay_saved(subject, file, selection, report):
                _report_if_new(result, report)


def _restores_through_connector(result: Result) -> bool:
    path = "disk restore" if result.case.settings().has_storage else "host restore"
    return bool(result.paths[path] or result.paths[f"decode-side {path}"])


def _report_if_new(result: Result, report: Report) -> None:
    seen = report.signatures
    result.findings = [finding for finding in result.findings if finding.signature not in seen]
    if result.findings:
        report.results.append(result)


class Schedules(CaseReplayer, Space[Recipe, Case, Result]):
    """One family's."""

    deadline_seconds: float | None = None

    def __init__(self, subject: Subject, family: str, search: Search, selection: Selection, report: Report) -> None:
        super().__init__(subject, report.known, selection.overrides)
        self.family, self.search, self.selection, self.report = family, search, selection, report
        self.model, self.modes = selection.models(subject)[0], selection.modes(subject)
        self._generator = subject.generator(family, selection.overrides).for_model(self.model)
        self.recipes, self.openers = self._generator.recipes, self._generator.openers()
        self._guide = Guide(report.reach, search.corpus / family if search.corpus and search.is_guided else None)
        self.openers = [*self.openers, *(self._guide.stored() if search.resumes and subject.targets else ())]
        self.mutants_per_round *= 2 if report.reach and search.is_guided else 1
        self._num_run = self._num_hangs = self._num_refused = 0
        self._last_config = b""
        self.switched_off: set[str] = {*WITNESS_FEATURES} if self.model == "real" else set()  # or by --set
        if selection.overrides:
            self.switched_off |= {"host", "storage", "mtp", "overlap"}.difference(*map(features_of, self._samples()))

    def is_over(self) -> bool:
        search, job = self.search, self.selection
        is_late = self.deadline_seconds is not None and self.report.seconds >= self.deadline_seconds
        share = range(job.job, search.num_schedules, job.num_jobs) if search.num_schedules else None
        is_done = share is not None and self._num_run >= len(share)
        return is_late or is_done or bool(search.found_one and search.found_one.update(self.report.has_findings))

    def has_time_to_shrink(self) -> bool:
        return self.deadline_seconds is None or self.report.seconds < self.deadline_seconds + SHRINKING_SECONDS

    def build(self, recipe: Recipe) -> Case:
        return self._generator.build(recipe)

    def mutate(self, random: Random, recipe: Recipe, other: Recipe) -> Recipe:
        return mutate(random, recipe, other)

    def admit(self, recipe: Recipe, new_marks: Set[Hashable]) -> float:
        return self._guide.admit(recipe, new_marks)

    def run(self, recipe: Recipe, is_fresh: bool) -> Iterator[Trial[Case, Result]]:
        if self._num_hangs >= MAX_HANGS:
            raise TargetGone("the target keeps hanging, and each hang is a long wait")
        case = self.build(recipe)
        if not self.selection.overrides:
            validate(case)
        elif not is_valid(case):  # others do suit `--set`, or the samples would have been refused
            return
        if self.subject.lacks(case) or (is_fresh and self._is_variation(recipe)):
            return
        results = self._check(case, self._guide.traces_next())
        may_be_refused = "engine_options" in self.selection.overrides or connector_of(self.selection.overrides)
        if may_be_refused and self._num_refused < MAX_REDRAWS:
            ahead, results = tee(results)
            if all(result.is_refused for result in ahead):
                self._num_refused += 1
                return
            self._num_refused = 0
        uses = list[InUse]()
        for trial in self._count(recipe, results):
            uses += trial.outcome.uses
            yield trial
        for rerun in self._generator.reruns(recipe, case, uses):
            if self.is_over():
                return
            ahead, results = tee(self._check(rerun, False))
            if not any(map(self._is_pool_refused, ahead)):
                yield from self._count(recipe, results)

    def _is_pool_refused(self, result: Result) -> bool:
        """Two engines may differ in the least pool that they take. A change that raises it must not go unseen."""
        if self.report.reach and self.report.reach.change:
            return result.is_refused
        return "options" in result.missing_evidence

    def _count(self, recipe: Recipe, results: Iterable[Result]) -> Iterator[Trial[Case, Result]]:
        """Those of one schedule."""
        report = self.report
        self._num_run += 1
        report.num_schedules += 1
        self.selection.progress.advance()
        self.selection.on_progress(f"schedules: {report.num_schedules}, findings: {len(report.signatures)}")
        overrides = self.selection.overrides
        names_connector = bool(connector_of(overrides) or overrides.get("secondary_tier"))
        if names_connector:
            report.num_with_connector[self.family] += 1
        has_restored = False
        for judged in results:
            if names_connector and not has_restored and _restores_through_connector(judged):
                has_restored = True
                report.num_restoring[self.family] += 1
            judged.recipe = recipe
            excuse_known(self.subject, judged, report.known, overrides)
            report.count(result := self.subject.screen(judged))
            report.doubts += result.doubts[: max(0, MAX_DOUBTS - len(report.doubts))]
            if result.findings:
                report.first_finding = report.first_finding or (report.num_schedules, report.seconds)
                self.selection.progress.fail(f"{result.findings[0].signature}, in a generated schedule")
            self._num_hangs += (trial := trial_of(result, self.search.is_guided)).has_hung
            yield trial

    def is_new(self, signature: str) -> bool:
        return signature not in self.report.signatures

    def keep(self, failure: Failure[Case, Result]) -> None:
        """It is reported first, so that it is not lost if it cannot be saved."""
        result = result_of(failure)
        result.name = "unsaved"
        _report_if_new(result, self.report)
        result.file = save(result, failure.signature, self.search.failures)
        result.name = result.file.stem

    def _check(self, case: Case, is_traced: bool) -> Iterator[Result]:
        """Shrinking, which comes between one result and the next, needs no lines."""
        results = self.subject.check(case, self.model, self.modes)
        while True:
            for target in self.subject.targets[-1:]:
                target.trace_lines(is_traced and self.search.is_guided)
            result = next(results, None)
            for target in self.subject.targets[-1:]:
                target.trace_lines(False)
            if not result:
                return
            yield result

    def _is_variation(self, recipe: Recipe) -> bool:
        """Hypothesis follows each fresh example with several variations on it, which would mostly cost time."""
        is_same, self._last_config = recipe.config == self._last_config, recipe.config
        return is_same

    def _samples(self) -> list[Case]:
        random, problem, lacking, suited = Random(0), "", list[str](), []
        for _ in range(NUM_SAMPLES):
            try:
                validate(case := self.build(small_recipe(random)))
            except Invalid as invalid:
                problem = problem or str(invalid)
                continue
            if self.model not in models_of(case):
                problem = "only the witness has that; drop --model"
            elif not (needs := self.subject.lacks(case)):
                suited.append(case)
            else:
                lacking = min(lacking or needs, needs, key=len)
        if suited:
            return suited
        raise self._unsuited(f"they would need {', '.join(lacking)}, which this target lacks" if lacking else problem)

    def _unsuited(self, problem: str) -> UsageError:
        others = len(self.search.families or self.subject.capabilities.families) > 1
        hint = " (--family narrows the search)" if others else ""
        return UsageError(f"--set does not suit generated {self.family} schedules{hint}: {problem}")
