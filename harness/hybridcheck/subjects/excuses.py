"""Whether a finding is the known defect with its signature: it must go away with each thing that the defect needs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from hybridcheck.core.findings import Finding, rests_on_the_case
from hybridcheck.subjects.base import Subject
from hybridcheck.subjects.experiments import CannotReplay, EndedEarly, Experiments, Play, Variant
from hybridcheck.subjects.known import Known
from hybridcheck.subjects.results import Result

Replays = list[tuple[Variant, Result]]


@dataclass(frozen=True)
class Ruling:
    entry: Known
    outcome: Literal["known", "unconfirmed", "new"]
    why: str = ""
    met_another_defect: bool = False


def excuse_known(
    subject: Subject, result: Result, known: Iterable[Known], set_keys: Collection[str], play: Play | None = None
) -> None:
    """Moves the known defects from the result's findings to `excused`. A second call replays nothing.

    `set_keys` are those that `--set` gives, which no replay changes. An entry's `case:` is matched with the result's
    `name` and `file`. Where a replay gives no evidence the finding is set aside, and the result is inconclusive.
    """
    experiments, findings = Experiments(subject, result, set_keys, play), list[Finding]()
    replays: Replays = []  # entries often share a condition
    ruled: dict[Known, Ruling] = {}  # one defect often gives several findings
    applicable = [entry for entry in known if entry.applies_to(subject.capabilities.release)]
    for finding in result.findings:
        rulings = []
        for entry in applicable:
            if result.meets(entry, finding) and (entry, finding.step) not in result.refuted:
                if entry not in ruled:
                    ruled[entry] = _rule(experiments, entry, finding, replays)
                    if ruled[entry].met_another_defect:
                        ruled[entry] = _rule(experiments.narrowed_to(finding), entry, finding, replays)
                rulings.append(ruled[entry])
                if rulings[-1].outcome == "known":
                    break
        entries = [ruling.entry for ruling in rulings]
        if excuses := [ruling for ruling in rulings if ruling.outcome != "new"]:
            _set_aside(result, finding, excuses[-1])
        elif len(entries) > 1 and (joint := _rule_together(experiments, entries, finding, replays)):
            _set_aside(result, finding, joint)
        else:
            result.refuted.update((entry, finding.step) for entry in entries)
            reasons = [f"This is not the known defect with that signature, {ruling.why}." for ruling in rulings]
            findings.append(replace(finding, details=(*finding.details, *dict.fromkeys(reasons))))
    result.findings = findings


def _set_aside(result: Result, finding: Finding, ruling: Ruling) -> None:
    result.excused.append((finding, ruling.entry.reason))
    if ruling.outcome == "unconfirmed":
        result.lack_evidence("known_defects", f"{finding.signature} may be the known defect or a new one, {ruling.why}")


def _rule_together(
    experiments: Experiments, entries: Sequence[Known], finding: Finding, replays: Replays
) -> Ruling | None:
    """A run can have several known causes of one symptom, and a replay without one of them then shows the next."""
    for entry in entries:
        ruling = _rule(experiments, entry, finding, replays, [other for other in entries if other != entry])
        if ruling.outcome == "known":
            return ruling
    return None


def _rule(
    experiments: Experiments, entry: Known, finding: Finding, replays: Replays, others: Sequence[Known] = ()
) -> Ruling:
    """What persists in a replay counts against the entry, unless the `others` explain it."""
    if entry.families and experiments.failure.case.family not in entry.families:
        return Ruling(entry, "new", f"which is only in {' and '.join(entry.families)}")
    variants, doubts, met_another_defect = {}, [], False
    for need in entry.when:
        try:
            if not (variant := experiments.without(need)):
                return Ruling(entry, "new", f"which needs `{need}`: this run does not have that")
            variants[need] = variant
        except CannotReplay as reason:
            doubts.append(f"since it could not be replayed without `{need}`: {reason}")
    for need, variant in variants.items():
        try:
            replay = _replay_showing(experiments, finding, variant, replays)
            if replay and not _rule_together(experiments.of(replay), others, finding, replays):
                return Ruling(entry, "new", f"which needs `{need}`: this one persists without that")
        except CannotReplay as reason:
            doubts.append(f"since it could not be replayed without `{need}`: {reason}")
            met_another_defect |= isinstance(reason, EndedEarly)
    return Ruling(entry, "unconfirmed", doubts[0], met_another_defect) if doubts else Ruling(entry, "known")


def _replay_showing(experiments: Experiments, finding: Finding, variant: Variant, replays: Replays) -> Result | None:
    """None if the finding has gone. Raises CannotReplay if the replay had no chance to show it."""
    if rests_on_the_case(finding):
        raise CannotReplay("the case's `expect` and its golden hold only for the unchanged case")
    if not (replay := next((result for each, result in replays if each == variant), None)):
        replays.append((variant, replay := experiments.run(variant)))
    if any(each.signature == finding.signature for each in replay.shown):
        return replay
    if replay.is_cut_short:
        raise EndedEarly(f"that run ended early, in {replay.ending}")
    if missing := replay.missing_evidence - experiments.failure.missing_evidence:
        raise CannotReplay(f"that run was inconclusive: {replay.not_checked[min(missing)]}")
    if replay.doubts and not experiments.failure.doubts:
        raise CannotReplay(f"that run was inconclusive: {replay.doubts[0]}")
    return None
