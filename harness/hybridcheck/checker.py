"""From a case to its results on one target."""

from collections.abc import Iterator

from hybridcheck.case import Case, Mode
from hybridcheck.checks import check_run
from hybridcheck.oracle import Oracle
from hybridcheck.paths import count_paths
from hybridcheck.results import Answer, Result
from hybridcheck.run import Run
from hybridcheck.target import Target
from hybridcheck.trace import Plan
from hybridcheck_reference.config import ModelName


class Checker:
    uses_goldens = True

    def __init__(self, target: Target) -> None:
        self.target, self.capabilities = target, target.capabilities

    def check(self, case: Case, model: ModelName, modes: tuple[Mode, ...]) -> Iterator[Result]:
        """One result per mode. Each is held to the reference, token by token, so the modes are held to each other."""
        oracle = Oracle(case, model)
        for mode in modes:
            yield self._check(case, Plan(oracle.config, model, mode, case.steps, oracle.requests), oracle)

    def _check(self, case: Case, plan: Plan, oracle: Oracle) -> Result:
        return judge(Run(case, plan, oracle, self.target.run(plan)), self.target)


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
