"""The real model under `verify`, `compare` and `check`. Each run has a server of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from hybridcheck.checks.oracle import Oracle
from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Case, Mode, under_policy, without_expectations
from hybridcheck.schedule.features import features_of
from hybridcheck.schedule.files import CaseFile, bundled_cases
from hybridcheck.schedule.generate import Generator
from hybridcheck.servers.real.checkout import Checkout
from hybridcheck.servers.real.judge import FLOAT16_BOUND, RealJudge, RealPlayer
from hybridcheck.servers.real.server import RealServer
from hybridcheck.servers.replies import ServerError
from hybridcheck.servers.subjects import NOT_SHOWN
from hybridcheck.subjects.base import Subject, attribute
from hybridcheck.subjects.golden import check_golden
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.review import PRE_EXISTING
from hybridcheck_reference.config import LinearFullConfig, ModelName

OWN_CASES = {"cpu": "linear_full/scaled_refactor.yaml", "cuda": "linear_full/checkpoint_refactor.yaml"}
PATHS = ["cold", "device hit", "host restore", "concurrency"]
UNTESTED = {
    "cpu": "CUDA graphs and streams, attention backends other than Triton's, and sgl_kernel's convolution",
    "cuda": "",
}
NO_SEARCH = "a server takes too long to start for each schedule; search with the witness, or a server that is running"


class RealModel(Subject):
    required_paths = ()
    uses_goldens = True

    def __init__(self, checkout: Checkout, show: Callable[[str], None]) -> None:
        self.checkout, self._show, self._worst_error, self._num_near_ties = checkout, show, 0.0, 0
        self.is_beside_base = False
        self.capabilities = Capabilities(
            title_of(checkout),
            (family := LinearFullConfig.family.name,),
            ("real",),
            ("normal", "pd") if "pd" in checkout.features else ("normal",),
            frozenset(checkout.features - {"pd"}),  # type: ignore[arg-type]
            untested=UNTESTED[checkout.device],
            policies={family: checkout.engine.name},
            not_shown=NOT_SHOWN,
        )

    def lacks(self, case: Case) -> list[str]:
        if case.family not in self.capabilities.families:
            return [f"family {case.family}"]
        own = under_policy(case, None)
        needs: set[str] = {*features_of(own) - self.capabilities.features}
        if any(action.evict or action.until for action in own.actions()):
            needs.add("a way into its scheduler")
        if own.settings().dp > 1 and "normal" in case.modes:
            needs.add("DP in normal mode")
        if own.settings().ssm_dtype != "float32":
            needs.add("a bfloat16 state")
        return sorted(needs)

    def own_cases(self) -> Path:
        return bundled_cases() / OWN_CASES[self.checkout.device]

    def generator(self, family: str, overrides: Mapping[str, Any]) -> Generator:
        raise UsageError(f"--model real plays only written cases here, since {NO_SEARCH}")

    def possible_paths(self, family: str, modes: tuple[Mode, ...]) -> list[str]:
        return PATHS

    def simpler(self, case: Case) -> Iterator[Case]:
        yield from ()

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        oracle = Oracle(under_policy(case if self.is_held_to(case) else without_expectations(case), None), "real")
        for mode in modes:
            result = self._run(oracle, mode)
            result.case, result.reached = case, self.checkout.take_reached()
            if file and result.answers:
                result.findings += check_golden(file, result)
            yield result

    def conclude(self, report: Report) -> None:
        if report.num_passed and not report.paths["cache hit"] and self.checkout.engine.name != "lightllm":
            report.doubts.append("no request had a hit with the real model, so the cache was not exercised")
        if self._worst_error:
            worst = f"{self._worst_error:.2g}"
            report.notes.append(f"Logprobs were within {worst} of the reference's, and the bound is {FLOAT16_BOUND}.")
        if self._num_near_ties:
            report.notes.append(f"Near-ties that float16 decided the other way: {self._num_near_ties}.")

    def _run(self, oracle: Oracle, mode: Mode) -> Result:
        config = cast(LinearFullConfig, oracle.config)
        result = Result(case=oracle.case, model="real", mode=mode, answers=[])
        try:
            server = RealServer(self.checkout, config, mode, self._show)
        except UsageError as error:
            # On a GPU its kernels may refuse our tiny model, and only a base that takes it can show that they do not.
            is_sure = self.is_beside_base or (self.checkout.device == "cpu" and not self._refuses_a_flag())
            _explain(self.checkout, result, f"its server did not start ({error})", may_blame=is_sure)
            return result
        with closing(server):
            judge = RealJudge(player := RealPlayer(server, oracle))
            try:
                server.run(player.play())
            except ServerError as error:
                _explain(self.checkout, result, str(error))
                return result
            result = server.run(judge.judge())
            self._worst_error = max(self._worst_error, judge.worst_error)
            self._num_near_ties += judge.num_near_ties
            result.outcomes.clear()  # which are those against cold runs
            explain_troubles(self.checkout, result)
            return result

    def _refuses_a_flag(self) -> bool:
        return any("--" in error.message for error in self.checkout.errors() if error.is_fatal)


class RealPair(RealModel):
    """Each side is held to the reference. For `check`, the base runs only if there is something to learn from it."""

    def __init__(
        self, old: RealModel, new: RealModel, is_review: bool, runs_base: bool, shipped: Collection[str]
    ) -> None:
        """`shipped` has the signatures of the defects that the engine is known to have, or to have had."""
        vars(self).update(vars(new))
        self._shipped = shipped
        self._old, self._is_review, self._runs_base = old, is_review, runs_base or not is_review
        self.uses_goldens, self.is_beside_base = False, True
        old.is_beside_base = True

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for result in super().check(case, model, modes):
            has_base = result.mode in self._old.capabilities.modes and not self._old.lacks(case)
            if has_base and (result.findings or self._runs_base):
                [before] = self._old.check(case, model, (result.mode,))
                result.base_reached, has_base = before.reached, not before.missing_evidence
                if self._is_review:
                    _excuse(result, before)
                else:
                    attribute(before, result)
            if self._is_review and not has_base:
                _set_aside(result, self._shipped)
            if result.findings and self._is_review:
                [again] = super().check(case, model, (result.mode,))
                if not again.findings:  # threads run freely here, so the base may have only been lucky
                    result.lack_evidence("real_model", f"it failed once in two runs ({result.findings[0].message})")
                    result.findings = []
            yield result
            if result.findings and self._is_review:
                return


def _excuse(result: Result, before: Result) -> None:
    for finding in [*result.findings]:
        if any(each.signature == finding.signature and finding.is_no_worse_than(each) for each in before.findings):
            result.findings.remove(finding)
            result.excused.append((finding, PRE_EXISTING))
            if finding.kind != "hit":
                result.lack_evidence("real_model", f"the base fails in the same way ({finding.message})")


def _set_aside(result: Result, shipped: Collection[str]) -> None:
    for finding in [each for each in result.findings if each.signature in shipped]:
        result.findings.remove(finding)
        result.lack_evidence(
            "age_of_defects", f"{finding.signature} is a known defect, and the base cannot run its case"
        )


def title_of(checkout: Checkout) -> str:
    where = "CPU, with Triton's kernels in NumPy" if checkout.device == "cpu" else "a GPU"
    return f"the server, layers and kernels of {checkout.title} on {where}"


def explain_troubles(checkout: Checkout, result: Result) -> None:
    """A request that failed or hung is put down to what was raised in the server."""
    troubles = [each for each in result.findings if each.kind in ("crash", "hang")]
    if troubles and (checkout.errors() or any(each.kind == "hang" for each in troubles)):
        result.findings = [each for each in result.findings if each not in troubles]
        _explain(checkout, result, troubles[0].message, troubles[0].step)


def _explain(checkout: Checkout, result: Result, trouble: str, step: int = 0, may_blame: bool = True) -> None:
    """It is the engine's only if the engine's own code raised, and nothing of ours did."""
    gap, crash = checkout.gap(), checkout.crash(step)
    if crash and may_blame and not gap:
        result.findings.append(crash)
        return
    reason = gap or (f"{trouble}: {crash.details[0]}" if crash else trouble)
    result.lack_evidence("real_model" if result.mode == "normal" else "real_model_in_pd", reason)
