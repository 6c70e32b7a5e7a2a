"""The real model under `verify`, `compare` and `check`. Each run has a server of its own."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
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
from hybridcheck.servers.real.judge import FLOAT16_BOUND, RealJudge, RealPlayer
from hybridcheck.servers.real.server import Checkout, RealServer, crash_finding
from hybridcheck.servers.replies import ServerError
from hybridcheck.servers.subjects import NOT_SHOWN
from hybridcheck.subjects.base import Subject, attribute
from hybridcheck.subjects.golden import check_golden
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.review import PRE_EXISTING
from hybridcheck_reference.config import LinearFullConfig, ModelName

OWN_CASES = {"cpu": "linear_full/scaled_refactor.yaml", "cuda": "linear_full/checkpoint_refactor.yaml"}
FEATURES = frozenset({"host", "tp", "mtp"})
PATHS = ["cold", "device hit", "host restore", "concurrency"]
UNTESTED = {
    "cpu": "CUDA graphs and streams, attention backends other than Triton's, and sgl_kernel's convolution",
    "cuda": "",
}
NO_SEARCH = "a server takes too long to start for each schedule; search with the witness, or a server that is running"


class RealModel(Subject):
    required_paths = ()
    uses_goldens = True

    def __init__(self, checkout: Checkout, title: str, show: Callable[[str], None]) -> None:
        self.checkout, self._show, self._worst_error, self._num_near_ties = checkout, show, 0.0, 0
        where = "CPU, with Triton's kernels in NumPy" if checkout.device == "cpu" else "a GPU"
        self.capabilities = Capabilities(
            f"the server, layers and kernels of {title} on {where}",
            ("linear_full",),
            ("real",),
            ("normal", "pd") if checkout.has_pd() else ("normal",),
            FEATURES,  # type: ignore[arg-type]
            untested=UNTESTED[checkout.device],
            not_shown=NOT_SHOWN,
        )

    def lacks(self, case: Case) -> list[str]:
        if case.family not in self.capabilities.families:
            return [f"family {case.family}"]
        own = under_policy(case, None)
        needs: set[str] = {*features_of(own) - FEATURES}
        if any(action.evict or action.until for action in own.actions()):
            needs.add("a way into its scheduler")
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
        if self._worst_error:
            worst = f"{self._worst_error:.2g}"
            report.notes.append(f"Logprobs were within {worst} of the reference's, and the bound is {FLOAT16_BOUND}.")
        if self._num_near_ties:
            report.notes.append(f"Near-ties that float16 decided the other way: {self._num_near_ties}.")

    def _run(self, oracle: Oracle, mode: Mode) -> Result:
        config = cast(LinearFullConfig, oracle.config)
        result = Result(case=oracle.case, model="real", mode=mode, answers=[])
        self.checkout.forget_errors()
        try:
            server = RealServer(self.checkout, config, mode, self._show)
        except UsageError as error:
            return self._with_cause(result, f"its server did not start ({error})")
        with closing(server):
            self.checkout.forget_errors()
            judge = RealJudge(player := RealPlayer(server, oracle))
            if death := server.run(_play(player)):
                return self._with_cause(result, str(death))
            result = server.run(judge.judge())
            self._worst_error = max(self._worst_error, judge.worst_error)
            self._num_near_ties += judge.num_near_ties
            result.outcomes.clear()  # which are those against cold runs
            troubles = [each for each in result.findings if each.kind in ("crash", "hang")]
            if troubles and (self.checkout.errors() or any(each.kind == "hang" for each in troubles)):
                result.findings = [each for each in result.findings if each not in troubles]
                return self._with_cause(result, troubles[0].message, troubles[0].step)
            return result

    def _with_cause(self, result: Result, trouble: str, step: int = 0) -> Result:
        """It is the engine's only if the engine's own code raised, and nothing of ours did."""
        errors = self.checkout.errors()
        fatal = [error for error in errors if error.is_fatal]
        if ours := next((error for error in errors if error.is_ours and (error.frames or error.is_fatal)), None):
            place = "".join(f" at {path}:{line}" for path, line, _ in ours.frames[-1:])
            trouble = f"it needs more than the simulator gives ({ours.name}{place}: {ours.message})"
        elif theirs := [error for error in (*fatal, *errors) if error.frames]:
            result.findings.append(crash_finding(theirs[0], step))
            return result
        result.withhold("real_model" if result.mode == "normal" else "real_model_in_pd", trouble)
        return result


class RealPair(RealModel):
    """Each side is held to the reference. For `check`, the base runs only if there is something to learn from it."""

    def __init__(self, old: RealModel, new: RealModel, is_review: bool, runs_base: bool) -> None:
        vars(self).update(vars(new))
        self._old, self._is_review, self._runs_base = old, is_review, runs_base or not is_review
        self.uses_goldens = False

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for result in super().check(case, model, modes):
            if (result.findings or self._runs_base) and result.mode in self._old.capabilities.modes:
                [before] = self._old.check(case, model, (result.mode,))
                result.base_reached = before.reached
                if self._is_review:
                    _excuse(result, before)
                else:
                    attribute(before, result)
            if result.findings and self._is_review:
                [again] = super().check(case, model, (result.mode,))
                if not again.findings:  # threads run freely here, so the base may have only been lucky
                    result.withhold("real_model", f"it failed once in two runs ({result.findings[0].message})")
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
                result.withhold("real_model", f"the base fails in the same way ({finding.message})")


async def _play(player: RealPlayer) -> ServerError | None:
    """Returns how the server died, if it did."""
    playing, dying = asyncio.create_task(player.play()), asyncio.create_task(player.server.until_dead())
    await asyncio.wait([playing, dying], return_when=asyncio.FIRST_COMPLETED)
    for task in (playing, dying):
        task.cancel()
    outcome, death = await asyncio.gather(playing, dying, return_exceptions=True)
    if isinstance(outcome, Exception) and not isinstance(outcome, ServerError):
        raise outcome
    return next((each for each in (death, outcome) if isinstance(each, ServerError)), None)
