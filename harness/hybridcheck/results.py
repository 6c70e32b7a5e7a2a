"""Running one case on one target, and the report that such results add up to."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hybridcheck.case import Case, Mode
from hybridcheck.checks import check_run
from hybridcheck.findings import Finding
from hybridcheck.oracle import Oracle
from hybridcheck.paths import count_paths
from hybridcheck.run import Run
from hybridcheck.target import Target
from hybridcheck.trace import Plan
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Hits

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Answer:
    id: str
    tokens: list[int]
    hits: Hits


@dataclass
class Result:
    """One case with one model in one mode."""

    case: Case
    model: ModelName
    mode: Mode
    answers: list[Answer]
    findings: list[Finding]
    doubts: list[str]
    paths: Counter[str]
    name: str = ""
    file: Path | None = None
    shrunk_from_steps: int | None = None


def check_case(case: Case, target: Target, model: ModelName, modes: tuple[Mode, ...]) -> Iterator[Result]:
    """One result per mode. Each is held to the reference, token by token, so the modes are held to each other."""
    oracle = Oracle(case, model)
    for mode in modes:
        plan = Plan(oracle.config, model, mode, case.steps, oracle.requests)
        run = Run(case, plan, oracle, target.run(plan))
        paths = count_paths(run)
        findings = check_run(run, paths)
        answers = [
            Answer(id_, outcome.tokens, run.reused(id_, plan.prefill_role)) for id_, outcome in run.outcomes.items()
        ]
        yield Result(case, model, mode, answers, findings, run.doubts, +paths)


@dataclass
class Report:
    target: str
    results: list[Result] = field(default_factory=list)  # a search keeps only those with findings
    loose_findings: list[tuple[Path, Finding]] = field(default_factory=list)  # about files, not runs
    skipped: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    paths: Counter[str] = field(default_factory=Counter)
    possible_paths: list[str] = field(default_factory=list)
    seed: int | None = None
    num_schedules: int = 0
    num_passed: int = 0
    num_failed: int = 0
    num_requests: int = 0
    num_tokens: int = 0
    started: float = field(default_factory=time.monotonic)

    def count(self, result: Result) -> None:
        self.paths += result.paths
        self.num_failed += bool(result.findings)
        self.num_passed += not result.findings and not result.doubts
        self.num_requests += len(result.answers)
        self.num_tokens += sum(len(answer.tokens) for answer in result.answers)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def verdict(self) -> Verdict:
        if self.loose_findings or any(result.findings for result in self.results):
            return "fail"
        return "inconclusive" if self.doubts else "pass"
