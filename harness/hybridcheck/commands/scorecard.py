"""`faults`: plants each known fault, and scores the search beside today's practice."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hybridcheck.commands.baselines import by_fixed_cases
from hybridcheck.commands.bisect.cell import find_origin
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.verify import Selection
from hybridcheck.execution.target import Target
from hybridcheck.subjects.diagnosis import Origin
from hybridcheck.subjects.results import Report, Result, Verdict
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets.bundled import Bundled
from hybridcheck.targets.faults import Fault, Faulty

SHARE_TO_FIND = 0.95


@dataclass
class Score:
    fault: Fault
    seconds: float  # until the first finding, or until the search gave up
    num_schedules: int
    num_requests: int
    failure: Result | None = None  # shrunk
    origin: Origin | None = None
    is_located: bool | None = None  # whether bisect named the component and the step. None if no state is corrupted
    by_tokens: bool | None = None  # None if the baselines were not run
    by_kl: bool | None = None


@dataclass
class Scorecard:
    seed: int
    scores: list[Score] = field(default_factory=list)
    controls: list[Report] = field(default_factory=list)  # the same searches with no fault
    is_interrupted: bool = False
    started: float = field(default_factory=time.monotonic)

    def absorb(self, other: "Scorecard") -> None:
        self.scores += other.scores
        self.controls += other.controls
        self.is_interrupted |= other.is_interrupted

    @property
    def found(self) -> list[Score]:
        return [score for score in self.scores if score.failure]

    @property
    def false_alarms(self) -> list[Result]:
        return [result for control in self.controls for result in control.results]

    @property
    def median_seconds(self) -> float:
        return statistics.median([score.seconds for score in self.scores] or [0])

    @property
    def median_steps(self) -> float:
        return statistics.median([len(score.failure.case.steps) for score in self.scores if score.failure] or [0])

    @property
    def verdict(self) -> Verdict:
        if self.false_alarms or len(self.found) < SHARE_TO_FIND * len(self.scores):
            return "fail"
        return "inconclusive" if self.is_interrupted else "pass"


def score_faults(
    faults: Sequence[Fault], search: Search, with_baselines: bool, show: Callable[[str], None]
) -> Scorecard:
    card = Scorecard(search.seed)
    try:
        for number, fault in enumerate(faults, 1):
            show(f"{fault.name}, {number} of {len(faults)}")
            card.scores.append(score(fault, search, with_baselines))
        for family in dict.fromkeys(fault.family for fault in faults):
            show(f"{family} with no fault")
            most = max(score.num_schedules for score in card.scores if score.fault.family == family)
            card.controls.append(
                _search(Bundled(), family, replace(search, num_schedules=most, budget_seconds=None), family)
            )
    except KeyboardInterrupt:
        card.is_interrupted = True
    return card


def score(fault: Fault, search: Search, with_baselines: bool) -> Score:
    """The search is told the fault's family, as its author would know what they had changed, and nothing else."""
    target = Faulty(fault)
    report = _search(target, fault.family, search, fault.name)
    num_schedules, seconds = report.first_finding or (report.num_schedules, report.seconds)
    result = Score(fault, seconds, num_schedules, report.num_requests, next(iter(report.results), None))
    if result.failure and fault.corrupts:
        result.origin = origin = find_origin(target, result.failure)
        result.is_located = bool(origin and origin.component in fault.corrupts and origin.step in target.fired_steps)
    if with_baselines:
        result.by_tokens, result.by_kl = by_fixed_cases(target)
    return result


def _search(target: Target, family: str, search: Search, name: str) -> Report:
    report = Report(target.capabilities)
    search = replace(search, families=(family,), failures=search.failures / name, stops_at_first=True, replays=False)
    fuzz(SingleTarget(target), search, Selection(), report)
    if report.is_interrupted:
        raise KeyboardInterrupt
    return report
