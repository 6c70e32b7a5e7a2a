"""One target, held to the reference."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hybridcheck.checks import check_run
from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.paths import possible_paths
from hybridcheck.checks.run import Run
from hybridcheck.execution.target import Target
from hybridcheck.schedule.case import Case, Mode, under_policy, without_expectations
from hybridcheck.schedule.files import CaseFile, bundled_cases
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.generate import FamilyGenerator, Generator
from hybridcheck.schedule.paths import REQUIRED
from hybridcheck.schedule.shrink import simpler
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.golden import check_golden
from hybridcheck.subjects.results import PROBE_GAP, Answer, Result
from hybridcheck_reference.config import ModelName, config_class
from hybridcheck_reference.events import InUse


class TracedSubject(Subject):
    """What one target and two have in common: the schedules that suit them follow from their capabilities."""

    required_paths = REQUIRED

    def lacks(self, case: Case) -> list[str]:
        needs = {need for target in self.targets for need in target.capabilities.lacks(case)}
        policies = {target.capabilities.policies.get(case.family) for target in self.targets}
        # Another policy would run a tier of its own in the connector's place.
        if connector_of(case.config) and policies - {own := case.settings().policy}:
            needs.add(f"a connector of {own}")
        return sorted(needs)

    def own_cases(self) -> Path:
        return bundled_cases()

    def generator(self, family: str, overrides: Mapping[str, Any]) -> Generator:
        """In the keys of the target's policy, unless `--set` speaks the family's default."""
        capabilities = self.capabilities
        policy = capabilities.policies.get(family)
        kind = config_class(family, policy)
        policy = policy if kind.spelled(overrides).keys() <= {*kind.__struct_encode_fields__} else None
        features = capabilities.features_in(family)
        return FamilyGenerator(family, features, overrides, policy, leaves_room=not capabilities.follows_policy)

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        return possible_paths(self.capabilities, family, modes)

    def simpler(self, case: Case) -> Iterator[Case]:
        return simpler(case)


class SingleTarget(TracedSubject):
    uses_goldens = True

    def __init__(self, target: Target, uses_policy: bool = True) -> None:
        self.target, self.targets, self.uses_policy = target, (target,), uses_policy
        self.capabilities = target.capabilities if uses_policy else target.capabilities.without_policy()

    def is_held_to(self, case: Case) -> bool:
        return super().is_held_to(case) and (self.uses_policy or not case.policy)

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        """Each result is held to the reference, token by token, so the modes are held to each other."""
        oracle = self.oracle(case, model)
        for mode in modes:
            plan = oracle.plan(mode)
            result = self.judge(case, Run(oracle.case, plan, oracle, self.target.run(plan)))
            result.findings += check_golden(file, result) if file and result.answers else ()
            yield result

    def oracle(self, case: Case, model: ModelName) -> Oracle:
        """For the case as this target is given it."""
        own = case if self.is_held_to(case) else without_expectations(case)
        return Oracle(under_policy(own, self.capabilities.policies.get(case.family)), model)

    def judge(self, case: Case, run: Run) -> Result:
        result = self._judge_run(case, run)
        for probe, reason in run.trace.misfits.items():
            result.lack_evidence(f"{PROBE_GAP} `{probe}` shows", reason)
        return result

    def _judge_run(self, case: Case, run: Run) -> Result:
        if run.trace.undriven:
            result = Result(case=case, model=run.plan.model, mode=run.plan.mode, answers=[])
            result.lack_evidence(*run.trace.undriven)
            result.is_refused = run.trace.undriven[0] == "options"
            return result
        checked, plan = check_run(run, self.capabilities), run.plan
        if not self.is_held_to(case) and case != without_expectations(case):
            checked.not_checked["policy_expectations"] = "some cases' `expect` and `requires` are another policy's"
        answers = [
            Answer(request, outcome.tokens, run.reused(request, plan.prefill_role), len(plan.requests[request].prompt))
            for request, outcome in run.outcomes.items()
        ]
        kept = run if checked.findings else None
        result = Result(case=case, model=plan.model, mode=plan.mode, answers=answers, run=kept, **vars(checked))
        result.reached = run.trace.reached
        result.uses = [event for _, event in run.decisions if isinstance(event, InUse)]
        return result
