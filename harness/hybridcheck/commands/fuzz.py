"""`fuzz`: generate schedules, shrink each distinct failure once, save it, and go on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import hypothesis
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy
from msgspec.structs import replace

from hybridcheck.commands.verify import Selection
from hybridcheck.core.documents import Invalid
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.core.findings import lead
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import files_in, load_cases, save_case
from hybridcheck.schedule.validation import validate
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.single import SingleTarget

# Hypothesis brings the sizes down quickly and then polishes for minutes, so it gets only this for each finding.
SHRINK_RUNS = 150
SHRINK_SECONDS = 8
# A run is made of many short searches. Hypothesis spends a tenth of each on tiny examples, all at its start.
SCHEDULES_PER_SEARCH = 100
VARIATIONS = 1
MAX_DOUBTS = 5  # one is enough for the verdict
CAPACITIES = ("device_tokens", "window_tokens", "max_req_total_len")  # they follow from the requests


@dataclass(frozen=True)
class Search:
    seed: int
    families: tuple[str, ...] = ()  # empty means all that the target supports
    num_schedules: int | None = None  # for each family
    budget_seconds: float | None = None  # for all of them together
    failures: Path = Path(".hybridcheck/failures")
    replays: bool = True  # those that are there, before anything else
    stops_at_first: bool = False


class _Leave(BaseException):
    """Gets out of Hypothesis, which would take an ordinary exception for a failing example."""


def fuzz(checker: SingleTarget, search: Search, selection: Selection, report: Report) -> None:
    supported = checker.capabilities.families
    for family in search.families:
        if family not in supported:
            raise UsageError(f"this target does not support --family {family}; {suggest(family, supported)}")
    families = search.families or supported
    fuzzer = Fuzzer(checker, search, selection, report)
    report.required_paths = checker.required_paths
    report.seed, started = search.seed, report.seconds
    with report.until_stopped():
        fuzzer.replay_saved(families if search.replays else ())
        for index, family in enumerate(families, 1):
            report.possible_paths.update(checker.possible_paths(family, fuzzer.modes))
            fuzzer.explore(family, search.budget_seconds and started + search.budget_seconds * index / len(families))


class Fuzzer:
    def __init__(self, checker: SingleTarget, search: Search, selection: Selection, report: Report) -> None:
        self.checker, self.search, self.selection, self.report = checker, search, selection, report
        self.model = selection.models(checker)[0]
        self.modes = selection.modes(checker)
        self._seen = {finding.signature for result in report.results for finding in result.findings}
        self._geometries: list[object] = []
        self._random = Random(search.seed + (selection.job << 32))

    def replay_saved(self, families: tuple[str, ...]) -> None:
        for file in load_cases(files_in(self.search.failures)) if not self.selection.job else ():
            if file.case.family in families and not self.checker.lacks(file.case):
                for result in self.checker.check(file.case, self.model, self.modes):
                    self.report.count(result)
                    self._keep(result, file.path)

    def explore(self, family: str, deadline_seconds: float | None) -> None:
        strategy = self.checker.cases(family, self.selection.overrides)
        wanted = self.search.num_schedules and len(
            range(self.selection.job, self.search.num_schedules, self.selection.num_jobs)
        )
        first = self.report.num_schedules

        def is_over() -> bool:
            is_late = deadline_seconds is not None and self.report.seconds >= deadline_seconds
            is_content = self.search.stops_at_first and bool(self.report.results)
            return is_late or is_content or (wanted is not None and self.report.num_schedules - first >= wanted)

        try:
            while not is_over():
                self._search_once(strategy, is_over)
        except Invalid as invalid:
            raise UsageError(f"--set does not suit generated {family} schedules: {invalid}") from None

    def _search_once(self, strategy: SearchStrategy[Case], is_over: Callable[[], bool]) -> None:
        """Runs until the first new finding, which Hypothesis then shrinks."""
        failures: list[Result] = []  # all with one signature; the first is as it was found
        signature = ""
        runs_left, found_at = SHRINK_RUNS, 0.0

        def fails(case: Case) -> bool:
            nonlocal signature, runs_left, found_at
            is_shrunk = not runs_left or self.report.seconds > found_at + SHRINK_SECONDS
            if is_shrunk if failures else is_over():
                raise _Leave
            try:
                if failures:
                    runs_left -= 1
                    result = self._reproduce(case, failures[0].mode, signature)
                elif result := self._try(case):
                    signature = lead([new for new in result.findings if new.signature not in self._seen]).signature
                    found_at = self.report.seconds
                    self.report.first_finding = self.report.first_finding or (self.report.num_schedules, found_at)
            except Exception as error:
                raise _Leave from error
            if result:
                failures.append(result)
            return result is not None

        stop: BaseException | None = None
        settings = hypothesis.settings(
            max_examples=SCHEDULES_PER_SEARCH,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        try:
            with suppress(NoSuchExample):
                hypothesis.find(strategy, fails, settings=settings, random=Random(self._random.getrandbits(64)))
        except _Leave as leave:
            stop = leave.__cause__
        except KeyboardInterrupt as interrupt:
            stop = interrupt
        if failures:
            self._save(failures, signature, can_go_on=not stop)
        if stop:
            raise stop from None

    def _try(self, case: Case) -> Result | None:
        """Runs a new schedule. Returns the first result with a finding that has not been reported."""
        validate(case)
        # Hypothesis follows each fresh example with several variations on it, which would mostly cost time.
        geometry = {key: value for key, value in case.config.items() if key not in CAPACITIES} or case.steps[0]
        self._geometries = [*self._geometries[-VARIATIONS:], geometry]
        if self._geometries.count(geometry) > VARIATIONS and not self.selection.overrides:
            return None
        self.report.num_schedules += 1
        self.selection.on_progress(f"{self.report.num_schedules} schedules, {len(self.report.results)} failures")
        for result in self.checker.check(case, self.model, self.modes):
            self.report.count(result)
            self.report.doubts += result.doubts[: max(0, MAX_DOUBTS - len(self.report.doubts))]
            if any(finding.signature not in self._seen for finding in result.findings):
                return result
        return None

    def _reproduce(self, case: Case, mode: Mode, signature: str) -> Result | None:
        [result] = self.checker.check(case, self.model, (mode,))
        result.excuse(self.report.known)
        return result if any(finding.signature == signature for finding in result.findings) else None

    def _save(self, failures: list[Result], signature: str, can_go_on: bool) -> None:
        self.selection.on_progress(f"shrinking {signature}")
        best = min(reversed(failures), key=lambda result: len(result.case.steps))

        def still_fails(case: Case) -> bool:
            nonlocal best
            result = self._reproduce(case, best.mode, signature)
            best = result or best
            return result is not None

        try:
            if can_go_on:
                self.checker.shrink(best.case, still_fails)
        finally:  # whatever stops the shrinking, the finding is kept
            best.shrunk_from_steps = len(failures[0].case.steps)
            case = replace(best.case, models=(best.model,))
            self._keep(best, save_case(case, f"{signature}, in {best.mode} mode", self.search.failures))

    def _keep(self, result: Result, path: Path) -> None:
        result.findings = [finding for finding in result.findings if finding.signature not in self._seen]
        if result.findings:
            result.name, result.file = path.stem, path
            self.report.results.append(result)
            self._seen.update(finding.signature for finding in result.findings)
