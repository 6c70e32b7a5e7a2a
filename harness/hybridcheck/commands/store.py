"""`store`: generated cases against a store, each distinct violation shrunk and saved."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Literal

from hypothesis import strategies as st

from hybridcheck.checks.checked import EXAMINED
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding, Kind
from hybridcheck.core.merging import add_fields
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.files import bundled_cases, files_in, load_cases, save_case
from hybridcheck.search.loop import Loop
from hybridcheck.search.shrink import Shrinker
from hybridcheck.search.space import Failure, Space, Trial
from hybridcheck.stores.case import StoreCase, load_store_case
from hybridcheck.stores.invariants import CLAIMS, Invariant, Outcome
from hybridcheck.stores.remote import RemoteStores
from hybridcheck.stores.strategies import HOLDS, generate, refusals, simpler
from hybridcheck.subjects.results import LooseFinding, Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import HostLayout

Status = Literal["holds", "broken", "not promised", "not reached"]
StoreTrial = Trial[StoreCase, Outcome]
# The bundled engine's cases that judge an invariant, with the store as its storage tier.
ENGINE_CASES: dict[Invariant, str] = {"hybrid": "deepseek_v4/broken_promise.yaml", "tokens": "mla/hicache.yaml"}
MAX_SHRINKS = 3  # of a signature that keeps turning out to be another
WATCHED = ("serialisation.stalled", "tasks.silent")  # each try at shrinking these would wait for a watchdog
KINDS: dict[str, Kind] = {"tasks": "crash", "serialisation": "hang", "tokens": "token"}
KINDS |= dict.fromkeys(("lookup", "honest-hit", "visible", "hybrid"), "hit")


class Suite(Space[StoreCase, StoreCase, Outcome]):
    shrinks_recipes = False

    def __init__(self, stores: RemoteStores, failures: Path, on_progress: Callable[[str], None]) -> None:
        self.stores, self.failures, self.on_progress = stores, failures, on_progress
        # A store's own cases move blocks, and only the engine's have tokens.
        self.report = Report(
            Capabilities(stores.description, (), (), ("normal", "pd"), frozenset()), needs_tokens=False
        )
        self.checks: Counter[Invariant] = Counter()
        self.not_promised: set[Invariant] = set()
        self.layouts: Counter[str] = Counter()  # the cases that ran with each
        self.refusals: Counter[str] = Counter()
        self._num_played = 0
        self._num_shrunk: Counter[str] = Counter()
        if not stores.promises.detects_corruption:
            self.report.notes.append("Not promised by this store: refusing a file in which a byte has changed.")

    def replay(self, paths: Sequence[Path]) -> None:
        """Files, and the files in folders."""
        files = [file for path in paths for file in (files_in(path) if path.is_dir() else [path])]
        if not files:
            raise UsageError(f"{paths[0]}: there is no case here; name a saved case or a folder with some")
        cases = {file: load_store_case(file, self.stores.promises) for file in files}
        self.report.gaps |= dict.fromkeys(EXAMINED, "a replay runs none of the engine's cases")
        with self.report.until_stopped():
            for file, case in cases.items():
                for trial in self.run(case):
                    for signature in trial.signatures:
                        self._add(signature, trial.outcome.violations[signature], file, case, trial.outcome.step)
        # A search can do without a geometry that is refused, and a replay cannot.
        self.report.doubts += [f"the store refused a case: {reason}" for reason in self.refusals]
        if not self.layouts:
            self.report.doubts.append("no case ran")

    def search(self, seed: int, num_cases: int, layouts: Sequence[HostLayout]) -> None:
        self.report.seed, promises = seed, self.stores.promises
        self.recipes = st.binary(min_size=8, max_size=8).map(lambda key: generate(Random(key), promises, layouts))
        loop = Loop(self, Random(seed), self.on_progress)
        with self.report.until_stopped():
            loop.explore(lambda: self._num_played >= num_cases)
            if self.refusals and not self.layouts:
                raise UsageError(f"{self.stores.name} refuses every case: {self.refusals.most_common(1)[0][0]}")
            for case in refusals(promises):
                loop.run(case)
            for case in HOLDS:
                if self.status("serialisation") != "broken":
                    loop.run(case)
            try:
                self._run_engine()
            except UsageError as error:
                self.report.notes.append(f"The engine's cases did not run: {error}.")
        self.report.doubts += [f"{name} was not reached" for name in CLAIMS if self.status(name) == "not reached"]

    def violations(self, invariant: Invariant) -> list[LooseFinding]:
        return [loose for loose in self.report.loose_findings if loose.finding.signature.startswith(f"{invariant}.")]

    def status(self, invariant: Invariant) -> Status:
        if self.violations(invariant):
            return "broken"
        if self.checks[invariant]:
            return "holds"
        return "not promised" if invariant in self.not_promised else "not reached"

    def build(self, recipe: StoreCase) -> StoreCase:
        return recipe

    def run(self, recipe: StoreCase, is_fresh: bool = False) -> Iterator[StoreTrial]:
        self.on_progress(f"{self.layouts.total()} cases, {len(self.report.loose_findings)} violations")
        trial = self._play(recipe)
        add_fields(self, trial.outcome, ("checks", "not_promised"))
        self._num_played += 1
        if trial.outcome.refusal:
            self.refusals[trial.outcome.refusal] += 1
        if trial.outcome.step:
            self.layouts[recipe.geometry.layout or "page_first"] += 1
            self.report.num_schedules += 1
        yield trial

    def again(self, case: StoreCase, like: StoreTrial) -> StoreTrial | None:
        return None if like.has_hung else self._play(case)

    def simpler(self, case: StoreCase) -> Iterator[StoreCase]:
        return simpler(case)

    def is_new(self, signature: str) -> bool:
        return signature not in self.report.signatures and self._num_shrunk[signature] < MAX_SHRINKS

    def keep(self, failure: Failure[StoreCase, Outcome]) -> None:
        """A step may break several invariants at once, and the loop shrinks for only one."""
        others = [signature for signature in failure.first.signatures if signature != failure.signature]
        self._keep(failure)
        for signature in filter(self.is_new, others):
            self._keep(self._shrunk(failure.first, signature))

    def _keep(self, failure: Failure[StoreCase, Outcome]) -> None:
        """A signature guesses at a cause. If simpler steps fail only in another way, theirs is the better guess."""
        self._num_shrunk[failure.signature] += 1
        try:
            while not failure.replays and (other := self._fails_otherwise(failure.best)):
                failure = self._shrunk(other, other.signatures[0])
        finally:  # whatever stops the shrinking, the finding is kept
            signature, best = failure.signature, failure.best
            often = " (it showed in {} of {} replays)".format(*failure.replays) if failure.replays else ""
            if signature not in self.report.signatures:
                self._add(signature, best.outcome.violations[signature] + often, None, best.case, best.outcome.step)
                path = save_case(best.case, signature + often, self.failures)
                self.report.loose_findings[-1] = replace(self.report.loose_findings[-1], path=path)

    def _fails_otherwise(self, best: StoreTrial) -> StoreTrial | None:
        trials = (self.again(case, best) for case in simpler(best.case) if case.steps != best.case.steps)
        return next((trial for trial in trials if trial and trial.signatures), None)

    def _shrunk(self, trial: StoreTrial, signature: str) -> Failure[StoreCase, Outcome]:
        shrinker = Shrinker(self, trial, signature)
        shrinker.shrink()
        return shrinker.failure

    def _play(self, case: StoreCase) -> StoreTrial:
        outcome = self.stores.play(case)
        has_hung = any(signature in WATCHED for signature in outcome.violations)
        return Trial(case, len(case.steps), outcome, [*outcome.violations], has_hung=has_hung)

    def _add(self, signature: str, message: str, path: Path | None, case: StoreCase | None, step: int) -> None:
        if signature not in self.report.signatures:
            finding = Finding(KINDS.get(signature.partition(".")[0], "state"), signature, message, step)
            self.report.loose_findings.append(LooseFinding("store", path, finding, case=case))

    def _run_engine(self) -> None:
        from hybridcheck.targets.bundled import Bundled  # here, since a replay needs no torch

        engine = SingleTarget(Bundled(stores=self.stores))
        for invariant, name in ENGINE_CASES.items():
            self.on_progress(f"the engine runs {name}")
            [file] = load_cases([bundled_cases() / name])
            for result in engine.check(file.case, "witness", file.case.modes):
                self.checks[invariant] += len(result.answers)
                self.report.examined += result.examined
                for finding in result.findings[:1]:
                    self._add(f"{invariant}.{finding.signature}", finding.message, file.path, None, 0)
        self.report.num_requests = self.checks["tokens"]
