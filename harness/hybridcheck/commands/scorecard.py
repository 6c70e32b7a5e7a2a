"""`faults`: plants each known fault, and scores the search beside today's practice."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hybridcheck.commands.baselines import by_fixed_cases
from hybridcheck.commands.bisect.cell import find_origin
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.core.jobs import Flag
from hybridcheck.core.merging import add_fields
from hybridcheck.execution.target import Capabilities
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.diagnosis import Origin
from hybridcheck.subjects.results import Report, Result, Verdict
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets.bundled import Bundled
from hybridcheck.targets.faults import Fault, Faulty

SHARE_TO_FIND = 0.95
CAPABILITIES = Capabilities("bundled engine on CPU", (), (), ("normal", "pd"), frozenset())


@dataclass
class Hunt:
    """One search for one fault."""

    seconds: float  # until the first finding, or until the search gave up
    num_schedules: int
    failure: Result | None  # shrunk. It counts only if the fault fired in it


@dataclass
class Score:
    fault: Fault
    exact: Hunt  # with the policy known
    bounded: Hunt  # with only what the engine says that it retains, as for a cache that is not ours
    origin: Origin | None = None
    is_located: bool | None = None  # whether bisect named the component and the step. None if no state is corrupted
    by_tokens: bool | None = None  # None if the baselines were not run
    by_kl: bool | None = None


@dataclass
class Scorecard:
    seed: int
    scores: list[Score] = field(default_factory=list)
    total: Report = field(default_factory=lambda: Report(CAPABILITIES))  # its results are the false alarms
    num_clean_schedules: int = 0  # in the same searches with no fault

    def absorb(self, other: "Scorecard") -> None:
        add_fields(self, other, ("scores", "num_clean_schedules"))
        self.total.absorb(other.total)

    @property
    def failures(self) -> list[Result]:
        return [score.exact.failure for score in self.scores if score.exact.failure]

    @property
    def median_seconds(self) -> float:
        return statistics.median([score.exact.seconds for score in self.scores] or [0])

    @property
    def median_steps(self) -> float:
        return statistics.median([len(failure.case.steps) for failure in self.failures] or [0])

    @property
    def verdict(self) -> Verdict:
        if self.total.results or len(self.failures) < SHARE_TO_FIND * len(self.scores):
            return "fail"
        return "inconclusive" if self.total.is_interrupted else "pass"


def score_faults(
    faults: Sequence[Fault], search: Search, with_baselines: bool, show: Callable[[str], None]
) -> Scorecard:
    card = Scorecard(search.seed)
    with card.total.until_stopped():
        for number, fault in enumerate(faults, 1):
            show(f"{fault.name}, {number} of {len(faults)}")
            card.scores.append(_score(fault, search, with_baselines, card.total))
        for family in dict.fromkeys(fault.family for fault in faults):
            show(f"{family} with no fault")
            own = [score for score in card.scores if score.fault.family == family]
            for uses_policy, hunts in ((True, [s.exact for s in own]), (False, [s.bounded for s in own])):
                control = replace(search, num_schedules=max(hunt.num_schedules for hunt in hunts), budget_seconds=None)
                report = _search(SingleTarget(Bundled(), uses_policy), family, control, family, card.total)
                card.total.results += report.results
                card.num_clean_schedules += report.num_schedules
    return card


def _score(fault: Fault, search: Search, with_baselines: bool, total: Report) -> Score:
    target = Faulty(fault)
    result = Score(fault, _hunt(target, True, search, total), _hunt(target, False, search, total))
    if result.exact.failure and fault.corrupts:
        result.origin = origin = find_origin(target, result.exact.failure)
        result.is_located = bool(origin and origin.component in fault.corrupts and origin.step in target.fired_steps)
    if with_baselines:
        result.by_tokens, result.by_kl = by_fixed_cases(target)
    return result


def _hunt(target: Faulty, uses_policy: bool, search: Search, total: Report) -> Hunt:
    """The search is told the fault's family, as its author would know what they had changed, and nothing else."""
    subject = SingleTarget(target, uses_policy)
    report = _search(subject, target.fault.family, search, target.fault.name, total)
    num_schedules, seconds = report.first_finding or (report.num_schedules, report.seconds)
    for failure in report.results[:1]:
        [_] = subject.check(failure.case, failure.model, (failure.mode,))
        if target.fired_steps:
            return Hunt(seconds, num_schedules, failure)
    return Hunt(seconds, num_schedules, None)


def _search(subject: SingleTarget, family: str, search: Search, name: str, total: Report) -> Report:
    report = Report(subject.capabilities)
    search = replace(search, families=(family,), failures=search.failures / name, replays=False)
    fuzz(subject, replace(search, found_one=Flag()), Selection(), report)
    add_fields(total, report, ("examined", "num_schedules", "num_requests", "num_tokens", "num_prompt_tokens"))
    if report.is_interrupted:
        raise report.error or KeyboardInterrupt
    return report
