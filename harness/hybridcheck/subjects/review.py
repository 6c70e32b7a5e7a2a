"""`check`: a working tree beside its base. Only what the change has made worse fails."""

from collections.abc import Iterator
from operator import sub
from typing import Literal

from hybridcheck.checks.run import Run
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Case, Mode
from hybridcheck.schedule.files import CaseFile, known_defects
from hybridcheck.subjects.behaviour import Behaviour
from hybridcheck.subjects.comparison import Comparison, differences
from hybridcheck.subjects.results import Result
from hybridcheck.subjects.single import SingleTarget
from hybridcheck_reference.config import ModelName

Purpose = Literal["refactor", "new policy", "survey"]
PRE_EXISTING = "it was there before"
# After one of these a run's behaviour is no standard for the other side's.
GRAVE = ("token", "state", "accounting", "crash", "hang")


class Review(Comparison):
    """What only the working tree can run, such as a new feature, is held to the reference alone."""

    def __init__(self, base: SingleTarget, tree: SingleTarget, allows_change: bool) -> None:
        super().__init__(base, tree)
        self.targets, self.capabilities, self._allows_change = (tree.target,), tree.capabilities, allows_change
        self._base_has: set[str] = set()
        self._undated: set[str] = set()  # shown by a case for a known defect that the base cannot run

    def check(
        self, case: Case, model: ModelName, modes: tuple[Mode, ...], file: CaseFile | None = None
    ) -> Iterator[Result]:
        for mode in modes:
            if not self.a.lacks(case) and mode in self.a.capabilities.modes:
                yield from super().check(case, model, (mode,))
            else:
                [result] = self.b.check(case, model, (mode,))
                if file and file.path.is_relative_to(known_defects()):
                    self._undated.update(finding.signature for finding in result.findings)
                yield self._without_base(result)

    def weigh(self, case: Case, old: Run, new: Run) -> Result:
        before, after = self.a.judge(case, old), self.b.judge(case, new)
        if old.trace.undriven or new.trace.undriven:
            return self._without_base(after)
        self._base_has.update(finding.signature for finding in before.findings)
        gone = [each for each in before.findings if not _is_among(each, after.findings)]
        after.mended = {each.signature: each.message for each in gone if not after.is_cut_short}
        was_broken = any(finding.kind in GRAVE for finding in gone)
        was, now = Behaviour(old), Behaviour(new)
        changes = [] if was_broken else differences(was, now, ("the base", "your tree"))
        if any(finding.signature.startswith("hit.reported") for finding in gone):
            changes = [finding for finding in changes if finding.signature != "differs.reported-hits"]
        # A base that stopped early, or took another way, had no chance to show a defect that it has.
        has_parted = was_broken or (changes and self._allows_change)
        elsewhere = self._base_has if has_parted else set()
        # Where the two behave differently, a crash in another place is another crash.
        own = {finding.signature for finding in before.findings} | elsewhere
        moved = [] if changes and not self._allows_change else before.findings
        _excuse(after, [each for each in after.findings if each.signature in own or _is_among(each, moved)])
        if self._allows_change:
            after.differences = {finding.signature.removeprefix("differs."): [finding.message] for finding in changes}
            for request, positions in now.resumes.items():
                for gain in map(sub, positions, was.resumes[request]):
                    after.hit_changes["won" if gain > 0 else "lost"] += abs(gain)
        else:
            after.findings = changes[:1] + after.findings
        after.run = new if after.findings else None
        return after

    def _without_base(self, result: Result) -> Result:
        result.not_checked["differences"] = "the base cannot run some cases, which were held to the reference alone"
        _excuse(result, [finding for finding in result.findings if finding.signature in self._base_has])
        if undated := [finding for finding in result.findings if finding.signature in self._undated]:
            _excuse(
                result, undated, "a case for one of the engine's known defects shows it, and the base cannot run that"
            )
            result.withhold("age_of_defects", "the base cannot run the cases that show some")
        return result


class Survey(SingleTarget):
    """Code as it is, before slips are planted in it. Its own defects fail nothing."""

    uses_goldens = False

    def judge(self, case: Case, run: Run) -> Result:
        _excuse(result := super().judge(case, run), result.findings)
        result.run = None
        return result


def _is_among(finding: Finding, others: list[Finding]) -> bool:
    """A crash's signature has its file, its function and its line's text in it, all of which a refactor may change."""

    def gist(each: Finding) -> object:
        return (each.signature.split(".")[:2], each.step) if each.kind == "crash" else each.signature

    return any(finding.signature == other.signature or gist(finding) == gist(other) for other in others)


def _excuse(result: Result, findings: list[Finding], reason: str = PRE_EXISTING) -> None:
    result.excused += [(finding, reason) for finding in findings]
    result.findings = [finding for finding in result.findings if finding not in findings]
