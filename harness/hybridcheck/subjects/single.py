"""From a case to its results on one target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hypothesis.strategies import SearchStrategy

from hybridcheck.checks import check_run
from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.paths import REQUIRED, count_paths, possible_paths
from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile, bundled_cases
from hybridcheck.schedule.generate import cases
from hybridcheck.schedule.shrink import shrink
from hybridcheck.schedule.variants import variants
from hybridcheck.subjects.golden import check_golden
from hybridcheck.subjects.results import Answer, Report, Result
from hybridcheck_reference.config import ModelName


class SingleTarget:
    """What the commands ask of whatever is under test. As it stands, that is one target held to the reference."""

    uses_goldens = True
    required_paths: Sequence[str] = REQUIRED

    def __init__(self, target: Target) -> None:
        self.targets: tuple[Target, ...] = (target,)
        self.capabilities = target.capabilities

    def check(self, case: Case, model: ModelName, modes: tuple[Mode, ...]) -> Iterator[Result]:
        """One result per mode. Each is held to the reference, token by token, so the modes are held to each other."""
        oracle = Oracle(case, model)
        for mode in modes:
            yield self._check(case, Plan(oracle.config, model, mode, case.steps, oracle.requests), oracle)

    def lacks(self, case: Case) -> list[str]:
        return self.capabilities.lacks(case)

    def own_cases(self) -> Path:
        return bundled_cases()

    def cases(self, family: str, overrides: Mapping[str, Any]) -> SearchStrategy[Case]:
        return cases(family, self.capabilities.features_in(family), dict(overrides))

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        return possible_paths(self.capabilities, family, modes)

    def golden_findings(self, file: CaseFile, result: Result) -> Iterator[Finding]:
        """For the result that `check` has just given."""
        yield from check_golden(file, result) if self.uses_goldens else ()

    def variants(self, case: Case) -> Iterator[tuple[str, Case | None]]:
        return variants(case)

    def shrink(self, case: Case, still_fails: Callable[[Case], bool]) -> None:
        """The last case of which `still_fails` says yes is the result."""
        shrink(case, still_fails)

    def conclude(self, report: Report) -> None:
        """Adds what can be said only of all the runs together."""

    def _check(self, case: Case, plan: Plan, oracle: Oracle) -> Result:
        return judge(Run(case, plan, oracle, self.targets[0].run(plan)), self.targets[0])


def judge(run: Run, target: Target) -> Result:
    paths = count_paths(run)
    findings = check_run(run, paths, target.capabilities)
    role = run.plan.prefill_role
    answers = [
        Answer(request, outcome.tokens, run.reused(request, role), len(run.plan.requests[request].prompt))
        for request, outcome in run.outcomes.items()
    ]
    return Result(
        run.case, run.plan.model, run.plan.mode, answers, findings, run.doubts, +paths, run=run if findings else None
    )
