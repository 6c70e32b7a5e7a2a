"""What the commands ask of whatever is under test: a target, two targets, a server or two servers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from hybridcheck.core.errors import UsageError
from hybridcheck.core.jobs import Turns
from hybridcheck.core.progress import Progress
from hybridcheck.execution.target import Capabilities, Target
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile
from hybridcheck.schedule.generate import Generator
from hybridcheck.schedule.variants import CONDITIONS, Condition
from hybridcheck.subjects.results import Report, Result
from hybridcheck_reference.config import ModelName

T = TypeVar("T")


class Subject(ABC):
    capabilities: Capabilities
    targets: tuple[Target, ...] = ()  # those that give a trace
    uses_policy = True  # if not, a target is held only to the rules for any cache
    uses_goldens = False  # those of the reference
    required_paths: Sequence[str]  # of a search
    conditions: Mapping[str, Condition] = CONDITIONS  # those that can be taken out of its cases

    @abstractmethod
    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        """One result for each mode. With the case's `file`, each is held to its golden too."""

    @abstractmethod
    def lacks(self, case: Case) -> list[str]:
        """What the case needs and cannot be given."""

    @abstractmethod
    def own_cases(self) -> Path:
        """The folder that runs when no other is named."""

    @abstractmethod
    def generator(self, family: str, overrides: Mapping[str, Any]) -> Generator: ...

    @abstractmethod
    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]: ...

    @abstractmethod
    def simpler(self, case: Case) -> Iterator[Case]:
        """For shrinking."""

    def is_held_to(self, case: Case) -> bool:
        """Whether the case's `expect` and `requires` describe it."""
        return case.policy in (None, self.capabilities.policy_in(case.family))

    def screen(self, result: Result) -> Result:
        """What a search counts of a result, once its known defects have been excused."""
        return result

    def prepare(self) -> None:
        """Does now what the first run would have to, so that it is not taken out of a search's budget."""
        return

    def conclude(self, report: Report) -> None:
        """Adds what can be said only of all the runs together."""
        return


@dataclass(frozen=True)
class Selection:
    """The options that every command shares. None means all that the subject supports."""

    model: ModelName | None = None
    mode: Mode | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    on_progress: Callable[[str], None] = lambda message: None
    progress: Progress = field(default_factory=Progress)
    job: int = 0  # which share of the work is this process's
    num_jobs: int = 1
    turns: Turns = field(default_factory=Turns)  # at the cases, shared by all jobs

    def models(self, subject: Subject) -> tuple[ModelName, ...]:
        return _narrow("--model", self.model, subject.capabilities.models)

    def modes(self, subject: Subject) -> tuple[Mode, ...]:
        return _narrow("--mode", self.mode, subject.capabilities.modes)


def attribute(a: Result, b: Result) -> None:
    """Makes B's result the comparison's. What both sides get wrong is excused, and the rest is put on its side."""
    on_a, on_b = ({finding.signature for finding in side.findings} for side in (a, b))
    b.excused = [(finding, "pre-existing: A and B both have it") for finding in b.findings if finding.signature in on_a]
    b.findings = [
        replace(finding, message=f"only on {side}: {finding.message}")
        for side, own, other in (("B", b, on_a), ("A", a, on_b))
        for finding in own.findings
        if finding.signature not in other
    ]
    b.doubts += a.doubts
    b.not_checked = a.not_checked | b.not_checked
    b.missing_evidence |= a.missing_evidence


def _narrow(option: str, wanted: T | None, supported: tuple[T, ...]) -> tuple[T, ...]:
    if wanted is not None and wanted not in supported:
        raise UsageError(f"this target does not support {option} {wanted}; use {' or '.join(map(str, supported))}")
    return supported if wanted is None else (wanted,)
