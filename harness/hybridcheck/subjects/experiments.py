"""A failing run once more, with something taken away."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from hybridcheck.core.documents import Invalid
from hybridcheck.core.errors import MachineFault, UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Case, Mode, under_policy, without_expectations
from hybridcheck.schedule.fixed import CONNECTOR_KEYS, connector_of, fixed_keys_changed
from hybridcheck.schedule.validation import validate
from hybridcheck.schedule.variants import CONDITIONS, PD
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.known import Need
from hybridcheck.subjects.results import Result
from hybridcheck_reference.families import SERVER

Play = Callable[[Case, Mode], Result]
MAX_SIMPLER_CASES = 24
INVALID = (Invalid, ValueError, msgspec.ValidationError)  # the last two from a config, as it is read or translated


class CannotReplay(Exception):
    """The message says why."""


class EndedEarly(CannotReplay):
    """The replay met another crash, or a hang."""


@dataclass(frozen=True)
class Variant:
    case: Case
    mode: Mode


@dataclass(frozen=True)
class Experiments:
    """Nothing that is run here is counted in a report."""

    subject: Subject
    failure: Result
    set_keys: Collection[str]  # those that `--set` gives
    play: Play | None = None  # for a case that is too large for the subject's `check`

    def without(self, need: str | Need) -> Variant | None:
        """None if the failing run does not have that condition. Raises CannotReplay."""
        whole = Variant(without_expectations(self.failure.case), self.failure.mode)
        try:
            variant = self._remove(need, whole)
        except INVALID as invalid:
            raise CannotReplay(f"the case would be invalid: {invalid}") from None
        return None if variant == whole else variant

    def run(self, variant: Variant) -> Result:
        """With the failure's model. Raises CannotReplay."""
        case, subject = variant.case, self.subject
        try:
            if keys := self._fixed_keys_changed(case):
                raise CannotReplay(f"that would change {' and '.join(keys)}, which you have set")
            if not self.play:
                validate(case)
            lacking = subject.lacks(case)
        except INVALID as invalid:
            raise CannotReplay(f"the case would be invalid: {invalid}") from None
        if lacking or variant.mode not in subject.capabilities.modes:
            raise CannotReplay(f"the target lacks {', '.join(lacking) or f'{variant.mode} mode'}")
        try:
            if self.play:
                return self.play(case, variant.mode)
            [result] = subject.check(case, self.failure.model, (variant.mode,))
        except MachineFault:
            raise
        except UsageError as error:
            raise CannotReplay(f"the target refuses it: {error}") from None
        return result

    def of(self, failure: Result) -> "Experiments":
        return Experiments(self.subject, failure, self.set_keys, self.play)

    def narrowed_to(self, finding: Finding) -> "Experiments":
        """For a simpler case that has that very finding, and so less chance to meet another defect."""
        if self.play:  # the case is too large to be run again and again
            return self
        best, candidates = self, self.subject.simpler(without_expectations(self.failure.case))
        for _ in range(MAX_SIMPLER_CASES):
            if not (case := next(candidates, None)):
                break
            with suppress(CannotReplay):
                if _shows(result := self.run(Variant(case, self.failure.mode)), finding):
                    best, candidates = self.of(result), self.subject.simpler(case)
        for condition in (PD, *self.subject.conditions):  # another defect may need one that this finding does not
            with suppress(CannotReplay):
                if (variant := best.without(condition)) and _shows(result := self.run(variant), finding):
                    best = self.of(result)
        return best

    def _fixed_keys_changed(self, case: Case) -> list[str]:
        """A connector may go with all of its tier, since it is then not run at all."""
        before = self.failure.case
        if connector_of(before.config) and len(case.settings().tiers) < len(before.settings().tiers):
            return [key for key in self.set_keys if key not in CONNECTOR_KEYS and key in _differing(before, case)]
        return fixed_keys_changed(before, case, self.set_keys)

    def _remove(self, need: str | Need, variant: Variant) -> Variant:
        if need == PD:
            return Variant(variant.case, "normal")
        if isinstance(need, str):
            if need not in self.subject.conditions:
                raise CannotReplay(f"this target has no way to do without {CONDITIONS[need].label}")
            return Variant(self.subject.conditions[need].remove(variant.case), variant.mode)
        if need.key:
            return Variant(self._with_key_changed(need, variant.case), variant.mode)
        # A key's new value may leave a config that no other condition can read, so the named ones go first.
        for each in sorted(need.any, key=lambda each: isinstance(each, Need)):
            variant = self._remove(each, variant)
        return variant

    def _with_key_changed(self, need: Need, case: Case) -> Case:
        """The key is one of those that the target reads."""
        if SERVER.name in self.subject.capabilities.families:
            raise CannotReplay("a live server's options cannot be changed")
        own = under_policy(case, self.subject.capabilities.policies.get(case.family))
        if not need.is_set_in(own):
            return case
        return replace(own, config=own.config | {str(need.key): need.without})


def _shows(result: Result, finding: Finding) -> bool:
    return any((each.signature, each.message) == (finding.signature, finding.message) for each in result.shown)


def _differing(one: Case, other: Case) -> set[str]:
    return {key for key in one.config | other.config if one.config.get(key) != other.config.get(key)}
