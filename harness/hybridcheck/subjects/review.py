"""`check`: a working tree beside its base. Only what the change has made worse fails."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import sub
from typing import Literal

from msgspec.structs import replace

from hybridcheck.checks.run import Run
from hybridcheck.core.findings import SILENT, Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile
from hybridcheck.subjects.base_runs import BaseRuns, run_digest
from hybridcheck.subjects.behaviour import Behaviour
from hybridcheck.subjects.comparison import Comparison, differences
from hybridcheck.subjects.confounders import confounder_of
from hybridcheck.subjects.costs import changes_between
from hybridcheck.subjects.excuses import excuse_known
from hybridcheck.subjects.fixes import is_alike, stays_away
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.narrowing import lost_capabilities, lost_evidence
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets.child import Child
from hybridcheck_reference.config import ModelName

Purpose = Literal["refactor", "new policy", "survey"]
PRE_EXISTING = "it was there before"
SIDES = ("the base", "your tree")
# After one of these a run's behaviour is no standard for the other side's.
GRAVE = ("token", "state", "accounting", "crash", "hang")
# Of the base, before anything is laid to the change. More if the tree does not repeat itself, as both may vary.
FEW_REPLAYS, MANY_REPLAYS = 4, 24


@dataclass(frozen=True)
class ShippedDefects:
    """Those that an engine is known to have, and the cases that show them."""

    known: Sequence[Known] = ()
    cases: Sequence[CaseFile] = ()


class Review(Comparison):
    """What only the working tree can run, such as a new feature, is held to the reference alone."""

    def __init__(
        self,
        base: SingleTarget,
        tree: SingleTarget,
        allows_change: bool,
        shipped: ShippedDefects,
        set_keys: Collection[str],
        doubts: Sequence[str] = (),
        base_runs: BaseRuns | None = None,
    ) -> None:
        super().__init__(base, tree)
        self.targets, self.capabilities = (tree.target,), tree.capabilities
        self._allows_change, self._shipped, self._set_keys = allows_change, shipped, set_keys
        self._doubts, self._earlier_runs = doubts, base_runs
        self._confirmed: set[str] = set()  # signatures that replays have laid to the change
        self._are_judged_alike = _rules_of(base.capabilities) == _rules_of(tree.capabilities)
        self._is_unsteady = False  # whether the base has been seen to differ from itself
        self._is_fixed: dict[str, bool] = {}  # by signature

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for mode in modes:
            if self._base_runs(case, mode):
                yield from super().check(case, model, (mode,))
            else:
                yield from map(self._without_base, self.b.check(case, model, (mode,)))

    def weigh(self, case: Case, old: Run, new: Run) -> Result:
        after = self.b.judge(case, new)
        if (
            old.trace.frames is new.trace.frames
            and self._are_judged_alike
            and not (after.findings or after.missing_evidence)
        ):
            return after
        before = self.a.judge(case, old)
        if new.trace.undriven:
            after.is_refused &= before.is_refused
            after.excuse_refusal()
            return after
        if old.trace.undriven or (old.trace.misfits and not new.trace.misfits):
            return self._without_base(after)
        was, now = Behaviour(old), Behaviour(new)
        gone = [each for each in before.findings if not any(is_alike(each, other) for other in after.findings)]
        was_broken = any(finding.kind in GRAVE for finding in gone)
        changes = [] if was_broken else differences(was, now, SIDES)
        if was_broken:
            after.not_checked["differences"] = "runs in which the base itself fails are not compared"
        if any(finding.signature.startswith("hit.reported") for finding in gone):
            changes = [finding for finding in changes if finding.signature != "differs.reported-hits"]
        self._note_fixes(gone, after)
        _excuse_inherited(after, before.findings, may_have_moved=self._allows_change or not changes)
        has_parted = bool(changes) and self._allows_change
        if self._allows_change:
            _list_changes(after, changes, was, now)
        elif changes and (doubt := confounder_of(changes[0], (old, new), self, after, self._set_keys)):
            after.lack_evidence("behaviour", f"{doubt}; if that is meant, add --allow-change")
            changes, has_parted = [], True
        self._replay_base(old, new, after, [] if self._allows_change else changes[:1])
        # A base that stopped early, or took another way, had no chance to show a defect that it has.
        if was_broken or before.is_cut_short or has_parted:
            self._excuse_shipped(after)
        if not after.findings:
            self._narrowed(after, lost_evidence(old, before, new, after, self._allows_change))
        after.run = new if after.findings else None
        return after

    def conclude(self, report: Report) -> None:
        report.doubts += self._doubts
        if lost := lost_capabilities(self.a.capabilities, self.b.capabilities):
            message = f"the base has {', '.join(lost)}, and your tree no longer declares that, so it was not tested"
            if self._allows_change:
                report.differences["capabilities"] = [message]
            else:
                report.doubts.append(f"{message}; if that is meant, add --allow-change")

    def _traces(self, plan_a: Plan, plan_b: Plan) -> tuple[Trace, Trace]:
        """Two runs that are the same in all respects share their frames."""
        if not (earlier := self._earlier_runs):
            return super()._traces(plan_a, plan_b)
        if recalled := earlier.recall(plan_a):
            new = self.b.target.run(plan_b)
            if (digest := run_digest(new, self.b.capabilities.sources)) == recalled[0]:
                return replace(new, reached=recalled[1]), new
            old = self.a.target.run(plan_a)
        else:
            old, new = super()._traces(plan_a, plan_b)
            digest = run_digest(new, self.b.capabilities.sources)
        earlier.keep(plan_a, old, own_digest := run_digest(old, self.a.capabilities.sources))
        return replace(old, frames=new.frames) if own_digest == digest else old, new

    def _must_match(self, old: Trace, new: Trace) -> bool:
        return bool(new.misfits) and super()._must_match(old, new)

    def _base_runs(self, case: Case, mode: Mode) -> bool:
        return not self.a.lacks(case) and mode in self.a.capabilities.modes

    def _narrowed(self, result: Result, lost: str | None) -> None:
        if lost and self._allows_change:
            result.differences["evidence"] = [lost]
        elif lost:
            result.lack_evidence("evidence", f"{lost}; if that is meant, add --allow-change")

    def _replay_base(self, old: Run, new: Run, result: Result, changes: list[Finding]) -> None:
        """A finding or a difference is the change's only if the base does the same each time."""
        signatures = {finding.signature for finding in (*result.findings, *changes)}
        if not signatures <= self._confirmed and SILENT not in signatures:
            is_erratic = bool(changes) and any(
                differences(Behaviour(new), Behaviour(_again(self.b, new))) for _ in "12"
            )
            for count in range(MANY_REPLAYS if is_erratic else FEW_REPLAYS):
                if count == 1 and not result.findings and isinstance(self.a.target, Child):
                    self.a.target.restart()  # what depends on addresses may stay the same within one process
                again = _again(self.a, old)
                _excuse_inherited(result, self.a.judge(result.case, again).findings, may_have_moved=False)
                self._is_unsteady |= bool(differences(Behaviour(old), Behaviour(again)))
                if not result.findings and (self._is_unsteady or not changes):
                    break
            self._confirmed.update(finding.signature for finding in (*result.findings, *changes))
        if changes and self._is_unsteady:
            result.lack_evidence("behaviour", "the base is not deterministic: two runs of one schedule differ")
        else:
            result.findings += changes

    def _without_base(self, result: Result) -> Result:
        result.not_checked["differences"] = "the base cannot run some cases, so only the reference checks those"
        self._excuse_shipped(result)
        return result

    def _excuse_shipped(self, result: Result) -> None:
        """An engine's known defect is excused if the base shows it in that defect's own case."""
        signatures = {finding.signature for finding in result.findings}
        if not (known := [entry for entry in self._shipped.known if entry.signature in signatures]):
            return
        shown, is_whole = self._defects_of_base
        excuse_known(self.b, result, [entry for entry in known if entry.signature in shown], self._set_keys)
        if not is_whole and result.findings:
            num_excused = len(result.excused)
            excuse_known(self.b, result, known, self._set_keys)
            if len(result.excused) > num_excused:
                result.lack_evidence("age_of_defects", "the base cannot run the cases that show some of them")

    @cached_property
    def _defects_of_base(self) -> tuple[set[str], bool]:
        """Their signatures, and whether it could run all the cases that the tree can."""
        shown, is_whole = set[str](), True
        for case, mode in ((file.case, mode) for file in self._shipped.cases for mode in file.case.modes):
            if self._base_runs(case, mode):
                [result] = self.a.check(case, "witness", (mode,))
                shown.update(finding.signature for finding in result.findings)
                is_whole &= not result.missing_evidence
            elif not self.b.lacks(case) and mode in self.capabilities.modes:
                is_whole = False
        # One defect may have several signatures. Their entries' reasons then begin with the same name.
        names = {entry.reason.partition(":")[0] for entry in self._shipped.known if entry.signature in shown}
        return shown | {
            each.signature for each in self._shipped.known if each.reason.partition(":")[0] in names
        }, is_whole

    def _note_fixes(self, gone: list[Finding], result: Result) -> None:
        if result.is_cut_short or result.missing_evidence:
            return
        for finding in gone:
            if finding.signature not in self._is_fixed:
                self._is_fixed[finding.signature] = stays_away(self.b, result, finding, self._set_keys)
            if self._is_fixed[finding.signature]:
                result.mended[finding.signature] = finding.message


class Survey(SingleTarget):
    """Code as it is, before mutants are planted in it. Its own defects fail nothing."""

    uses_goldens = False

    def judge(self, case: Case, run: Run) -> Result:
        result = super().judge(case, run)
        result.excused += [(finding, PRE_EXISTING) for finding in result.findings]
        result.findings, result.run = [], None
        result.excuse_refusal()
        return result


def _rules_of(capabilities: Capabilities) -> Capabilities:
    """Without what only says where the target is."""
    return replace(capabilities, description="", release="", sources=(), replaced=())


def _again(side: SingleTarget, run: Run) -> Run:
    return Run(run.case, run.plan, run.oracle, side.target.run(run.plan))


def _excuse_inherited(result: Result, inherited: list[Finding], may_have_moved: bool) -> None:
    """Those that the base shows on the same schedule, and no smaller.

    Where the two behave differently, a crash in another place is another crash.
    """
    findings = []
    for finding in result.findings:
        alike = [each for each in inherited if is_alike(finding, each)]
        alike = [each for each in alike if may_have_moved or each.signature == finding.signature]
        is_sooner = finding.kind in ("crash", "hang") and all(finding.step < each.step for each in alike)
        if not is_sooner and any(map(finding.is_no_worse_than, alike)):
            result.excused.append((finding, PRE_EXISTING))
        elif alike and (note := _how_it_grew(finding, alike[0])) not in finding.details:
            findings.append(replace(finding, details=(*finding.details, note)))
        else:
            findings.append(finding)
    result.findings = findings


def _how_it_grew(finding: Finding, earlier: Finding) -> str:
    before = dict(earlier.harm)
    for victim, amount in finding.harm:
        if amount > before.get(victim, 0):
            sizes = f"for {victim}, {before.get(victim, 0)} and now {amount}"
            return f"The base has such a defect, but a smaller one: {sizes}."
    return f"The base has such a defect, but only from step {earlier.step} on."


def _list_changes(result: Result, changes: list[Finding], was: Behaviour, now: Behaviour) -> None:
    result.differences = {finding.signature.removeprefix("differs."): [finding.message] for finding in changes}
    for request, positions in now.resumes.items():
        for gain in map(sub, positions, was.resumes[request]):
            result.hit_changes["won" if gain > 0 else "lost"] += abs(gain)
    result.cost_changes = changes_between(was.costs, now.costs)
