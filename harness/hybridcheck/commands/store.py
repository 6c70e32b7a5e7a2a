"""`store`: generated cases against a store, each distinct violation shrunk and saved."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Literal, cast

from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.files import bundled_cases, files_in, load_cases, save_case
from hybridcheck.stores.case import StoreCase, load_store_case
from hybridcheck.stores.invariants import CLAIMS, Invariant, Outcome
from hybridcheck.stores.remote import RemoteStores
from hybridcheck.stores.strategies import HOLDS, generate, simpler
from hybridcheck.subjects.results import Verdict
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import HostLayout

Status = Literal["holds", "broken", "not promised", "not reached"]
# The bundled engine's cases that judge an invariant, with the store as its storage tier.
ENGINE_CASES: dict[Invariant, str] = {"hybrid": "deepseek_v4/broken_promise.yaml", "tokens": "mla/hicache.yaml"}
MAX_SHRINKS = 3  # of a signature that keeps turning out to be another
WATCHED = ("serialisation.stalled", "tasks.silent")  # each try at shrinking these would wait for a watchdog


@dataclass(frozen=True)
class Violation:
    signature: str
    message: str
    file: Path
    case: StoreCase | None = None  # None for one of the engine's cases
    step: int = 0

    @property
    def invariant(self) -> Invariant:
        return cast(Invariant, self.signature.partition(".")[0])


@dataclass
class StoreReport:
    description: str
    seed: int | None = None  # None when cases are replayed
    violations: dict[str, Violation] = field(default_factory=dict)
    checks: Counter[Invariant] = field(default_factory=Counter)
    not_promised: set[Invariant] = field(default_factory=set)
    layouts: Counter[str] = field(default_factory=Counter)  # the cases that ran with each
    refusals: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    is_interrupted: bool = False
    started: float = field(default_factory=time.monotonic)

    def status(self, invariant: Invariant) -> Status:
        if any(violation.invariant == invariant for violation in self.violations.values()):
            return "broken"
        if self.checks[invariant]:
            return "holds"
        return "not promised" if invariant in self.not_promised else "not reached"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def verdict(self) -> Verdict:
        if self.violations:
            return "fail"
        # A search can do without a geometry that is refused, and a replay cannot.
        is_partial = bool(self.refusals) if self.seed is None else "not reached" in map(self.status, CLAIMS)
        return "inconclusive" if is_partial or self.is_interrupted or not self.layouts else "pass"


class Suite:
    def __init__(self, stores: RemoteStores, failures: Path, on_progress: Callable[[str], None]) -> None:
        self.stores, self.failures, self.on_progress = stores, failures, on_progress
        self.report = StoreReport(stores.description)
        self._num_shrunk: Counter[str] = Counter()
        if not stores.promises.detects_corruption:
            self.report.notes.append("Not promised by this store: refusing a file in which a byte has changed.")

    def replay(self, paths: Sequence[Path]) -> None:
        """Files, and the files in folders."""
        files = [file for path in paths for file in (files_in(path) if path.is_dir() else [path])]
        if not files:
            raise UsageError(f"{paths[0]}: there is no case here; name a saved case or a folder with some")
        cases = {file: load_store_case(file, self.stores.promises.variants) for file in files}
        with self._until_stopped():
            for file, case in cases.items():
                outcome = self._play(case)
                for signature, message in outcome.violations.items():
                    self.report.violations.setdefault(
                        signature, Violation(signature, message, file, case, outcome.step)
                    )

    def search(self, seed: int, num_cases: int, layouts: Sequence[HostLayout]) -> None:
        self.report.seed, random = seed, Random(seed)
        with self._until_stopped():
            for _ in range(num_cases):
                self._try(generate(random, self.stores.promises, layouts))
            if self.report.refusals and not self.report.layouts:
                raise UsageError(f"{self.stores.name} refuses every case: {self.report.refusals.most_common(1)[0][0]}")
            for case in HOLDS:
                if self.report.status("serialisation") != "broken":
                    self._try(case)
            try:
                self._run_engine()
            except UsageError as error:
                self.report.notes.append(f"The engine's cases did not run: {error}.")

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.report.is_interrupted = True

    def _play(self, case: StoreCase) -> Outcome:
        self.on_progress(f"{self.report.layouts.total()} cases, {len(self.report.violations)} violations")
        outcome = self.stores.play(case)
        self.report.checks += outcome.checks
        self.report.not_promised |= outcome.not_promised
        if outcome.refusal:
            self.report.refusals[outcome.refusal] += 1
        if outcome.step:
            self.report.layouts[case.geometry.layout or "page_first"] += 1
        return outcome

    def _try(self, case: StoreCase) -> None:
        outcome = self._play(case)
        for signature in outcome.violations:
            if signature not in self.report.violations and self._num_shrunk[signature] < MAX_SHRINKS:
                self._num_shrunk[signature] += 1
                self.on_progress(f"shrinking {signature}")
                self._shrink_and_save(signature, case, outcome)

    def _shrink_and_save(self, signature: str, case: StoreCase, outcome: Outcome) -> None:
        """A signature guesses at a cause. If simpler steps fail only in another way, theirs is the better guess."""
        start = 0  # where the last gain was made. The candidates before it have just failed, so they go last
        try:
            while signature not in WATCHED:
                candidates, other = list(enumerate(simpler(case))), None
                for index, candidate in candidates[start:] + candidates[:start]:
                    result = self.stores.play(candidate)
                    if signature in result.violations:
                        start, case, outcome = index, candidate, result
                        break
                    if not other and result.violations and candidate.steps != case.steps:
                        other = next(iter(result.violations)), candidate, result
                else:
                    if not other:
                        return
                    signature, case, outcome = other
        finally:  # whatever stops the shrinking, the finding is kept
            self._save(signature, case, outcome)

    def _save(self, signature: str, case: StoreCase, outcome: Outcome) -> None:
        if signature in self.report.violations:
            return
        path = save_case(case, signature, self.failures)
        self.report.violations[signature] = Violation(
            signature, outcome.violations[signature], path, case, outcome.step
        )

    def _run_engine(self) -> None:
        from hybridcheck.targets.bundled import Bundled  # here, since a replay needs no torch

        engine = Bundled(stores=self.stores)
        for invariant, name in ENGINE_CASES.items():
            self.on_progress(f"the engine runs {name}")
            [file] = load_cases([bundled_cases() / name])
            for result in SingleTarget(engine).check(file.case, "witness", file.case.modes):
                self.report.checks[invariant] += len(result.answers)
                for finding in result.findings[:1]:
                    signature = f"{invariant}.{finding.signature}"
                    self.report.violations.setdefault(signature, Violation(signature, finding.message, file.path))
