"""`faults`: plants each known fault, and scores the search beside today's practice."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from hybridcheck.bisect.cell import find_origin
from hybridcheck.case import Case
from hybridcheck.case_files import bundled_cases, load_cases
from hybridcheck.checker import Checker
from hybridcheck.diagnosis import Origin
from hybridcheck.fuzz import Search, fuzz
from hybridcheck.oracle import Oracle
from hybridcheck.results import Report, Result, Verdict
from hybridcheck.run import Run
from hybridcheck.target import Target
from hybridcheck.targets.bundled import Bundled
from hybridcheck.targets.faults import Fault, Faulty
from hybridcheck.trace import Plan
from hybridcheck.verify import Selection
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Cells

SHARE_TO_FIND = 0.95
KL_GATE = 0.005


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
        result.by_tokens, result.by_kl = _by_fixed_cases(target)
    return result


def _search(target: Target, family: str, search: Search, name: str) -> Report:
    report = Report(target.capabilities)
    search = replace(search, families=(family,), failures=search.failures / name, stops_at_first=True, replays=False)
    fuzz(Checker(target), search, Selection(), report)
    if report.is_interrupted:
        raise KeyboardInterrupt
    return report


def _by_fixed_cases(target: Faulty) -> tuple[bool, bool]:
    """The family's bundled cases with the real model: by token IDs alone, and with a gate on each case's mean KL.

    A crash or a hang counts for both, since nobody would miss one.
    """
    by_kl = False
    for path in sorted((bundled_cases() / target.fault.family).iterdir()):
        case, _ = _fixed_case(path, "witness")
        for mode in case.modes if "real" in case.models else ():
            for model in ("witness", "real"):  # the witness only to save time where the fault never fires
                oracle = _fixed_case(path, model)[1]
                plan = Plan(oracle.config, model, mode, case.steps, oracle.requests)
                run = Run(case, plan, oracle, target.run(plan))
                if not target.fired_steps:
                    break
            else:
                if run.trace.failure or any(_differs(run, request) for request in run.outcomes):
                    return True, True
                by_kl = by_kl or not _mean_kl(run) <= KL_GATE
    return False, by_kl


@cache
def _fixed_case(path: Path, model: ModelName) -> tuple[Case, Oracle]:
    [file] = load_cases([path])
    return file.case, Oracle(file.case, model)


def _differs(run: Run, request: str) -> bool:
    model, first = run.oracle.model, len(run.plan.requests[request].prompt)
    return model.pick(model.logits(run.reference(request).final[first - 1 : -1])) != run.outcomes[request].tokens


def _mean_kl(run: Run) -> float:
    """From the reference's distribution to the target's, over all output tokens."""
    model, divergences = run.oracle.model, []
    for _, event in run.events:
        if (
            isinstance(event, Cells)
            and "logits" in event.components
            and event.end >= len(run.plan.requests[event.request].prompt)
        ):
            theirs = model.decode("logits", event.components["logits"]).astype(np.float64)
            ours = model.logits(run.reference(event.request).final[event.end - len(theirs) : event.end])
            if len(ours) == len(theirs):
                p, q = (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True) for logits in (ours, theirs))
                divergences += (np.exp(p) * (p - q)).sum(-1).ravel().tolist()
    return float(np.mean(divergences or [0]))
