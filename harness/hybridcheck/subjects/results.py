"""The result of one run, and the report that results add up to."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hybridcheck.checks.paths import PATHS
from hybridcheck.checks.run import Run
from hybridcheck.core.errors import TargetGone
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.subjects.diagnosis import Experiment, History, Origin
from hybridcheck.subjects.known import Known
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Hits

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Answer:
    id: str
    tokens: list[int]
    hits: Hits
    prompt_tokens: int = 0
    knows_tiers: bool = True  # if not, `hits.device` is the total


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
    excused: list[tuple[Finding, str]] = field(default_factory=list)
    run: Run | None = None  # kept if it failed, for the reports that draw it
    # From a server: what became of its requests, and how many of them and of their tokens equal the other side's.
    outcomes: Counter[str] = field(default_factory=Counter)
    matches: Counter[str] = field(default_factory=Counter)
    met_old_prompts: bool = False
    # What `bisect` adds: as data, and in words.
    origin: Origin | None = None
    experiments: list[Experiment] = field(default_factory=list)
    diagnosis: list[str] = field(default_factory=list)

    def excuse(self, known: list[Known]) -> None:
        for entry in known:
            self.excused += [(finding, entry.reason) for finding in self.findings if entry.covers(finding, self.name)]
            self.findings = [finding for finding in self.findings if not entry.covers(finding, self.name)]


@dataclass
class Excused:
    """A finding that does not fail the run: the first of its signature, and how often it came."""

    finding: Finding
    reason: str
    count: int = 0


@dataclass
class Report:
    target: Capabilities
    known: list[Known] = field(default_factory=list)
    fired: set[Known] = field(default_factory=set)
    excused: dict[str, Excused] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)  # a search keeps only those with findings
    loose_findings: list[tuple[Path, Finding]] = field(default_factory=list)  # about files, not runs
    skipped: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    paths: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    matches: Counter[str] = field(default_factory=Counter)
    hit_tokens: dict[Mode, dict[str, int]] = field(default_factory=dict)  # of a trace's prompts, by their source
    notes: list[str] = field(default_factory=list)
    possible_paths: set[str] = field(default_factory=set)
    required_paths: Sequence[str] = ()  # by a search
    seed: int | None = None
    num_schedules: int = 0
    first_finding: tuple[int, float] | None = None  # after how many schedules and seconds a search made it
    history: History | None = None
    is_interrupted: bool = False
    num_passed: int = 0
    num_failed: int = 0
    num_requests: int = 0
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    started: float = field(default_factory=time.monotonic)

    def count(self, result: Result) -> None:
        """Takes the known findings out of the result, and adds the rest of it to the totals."""
        result.excuse(self.known)
        for finding, reason in result.excused:
            self.excused.setdefault(finding.signature, Excused(finding, reason)).count += 1
            self.fired.update(entry for entry in self.known if entry.covers(finding, result.name))
        self.paths += result.paths
        self.outcomes += result.outcomes
        self.matches += result.matches
        self.num_failed += bool(result.findings)
        self.num_passed += not result.findings and not result.doubts
        self.num_requests += len(result.answers)
        self.num_prompt_tokens += sum(answer.prompt_tokens for answer in result.answers)
        self.num_tokens += sum(len(answer.tokens) for answer in result.answers)

    def absorb(self, other: "Report") -> None:
        """Adds another job's share. What its search found is left out if this one's found it too."""
        seen = {finding.signature for result in self.results for finding in result.findings}
        self.results += [
            result
            for result in other.results
            if not (result.shrunk_from_steps and {f.signature for f in result.findings} <= seen)
        ]
        for signature, item in other.excused.items():
            self.excused.setdefault(signature, Excused(item.finding, item.reason)).count += item.count
        self.is_interrupted |= other.is_interrupted
        for name in ("loose_findings", "skipped", "doubts", "notes"):
            setattr(self, name, [*dict.fromkeys(getattr(self, name) + getattr(other, name))])
        for name in (
            "paths",
            "outcomes",
            "matches",
            "num_schedules",
            "num_passed",
            "num_failed",
            "num_requests",
            "num_tokens",
            "num_prompt_tokens",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.hit_tokens |= other.hit_tokens
        self.fired |= other.fired
        self.possible_paths |= other.possible_paths

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ctrl-C, or a target that is gone for good, ends the work and keeps the report."""
        try:
            yield
        except KeyboardInterrupt:
            self.is_interrupted = True
            self.doubts.append("the run was interrupted")
        except TargetGone as gone:
            self.is_interrupted = True
            self.doubts.append(f"the rest did not run: {gone}")

    @property
    def all_doubts(self) -> list[str]:
        """With those that can be told only when all jobs have ended."""
        if missed := [path for path in self.required_paths if self.path_counts.get(path) == 0]:
            return [*self.doubts, f"the search never reached {', '.join(missed)}; give it more schedules"]
        return self.doubts or ["none of the cases can run on this target"] * (
            bool(self.skipped) and not self.num_schedules
        )

    @property
    def path_counts(self) -> dict[str, int]:
        return {path: self.paths[path] for path in PATHS if path in self.possible_paths}

    @property
    def silent_entries(self) -> list[Known]:
        return [entry for entry in self.known if entry not in self.fired]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def verdict(self) -> Verdict:
        if self.history or self.loose_findings or any(result.findings for result in self.results):
            return "fail"
        return "inconclusive" if self.all_doubts else "pass"
