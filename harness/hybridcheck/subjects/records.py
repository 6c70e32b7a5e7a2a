"""What is known of each defect in outside code. There is a file of records beside each folder of cases in findings/."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal

from hybridcheck.core.documents import load_file
from hybridcheck.schedule.case import Case, Mode, Strict, under_policy
from hybridcheck.schedule.connectors import known_connector
from hybridcheck.schedule.files import known_defects
from hybridcheck.schedule.variants import CONDITIONS, PD
from hybridcheck.subjects.experiments import INVALID
from hybridcheck.subjects.known import Known, Need, Text
from hybridcheck_reference.config import policies_of

FORMAT = 1
Effect = Literal["wrong tokens", "crash", "hang", "failed request", "lost hit", "wrong report", "slower", "wrong bytes"]


class Signature(Strict, frozen=True, kw_only=True):
    """One way in which the defect shows. The keys are those of a known file's entry."""

    signature: Text
    families: tuple[str, ...] = ()
    when: tuple[str | Need, ...] = ()

    def is_possible_in(self, case: Case, mode: Mode) -> bool:
        return case.family in (self.families or [case.family]) and all(_has(case, mode, need) for need in self.when)


class Record(Strict, frozen=True, kw_only=True):
    name: Text  # also that of its case
    summary: Text
    effect: Effect
    needs: Text
    cause: Text
    fix: str = ""  # one that was tried, and made the case pass
    releases: tuple[str, ...]  # or commits, on which its case fails
    fixed_in: str = ""  # the first on which it no longer does
    public: str = ""  # the address of a report or a fix that describes the same cause
    signatures: tuple[Signature, ...]  # the first is its case's
    options: tuple[str, ...] = ()  # for `--set`, that its case needs

    def entries(self) -> list[Known]:
        reason = f"{self.name}: {self.summary}"
        return [
            Known(signature=each.signature, reason=reason, families=each.families, when=each.when)
            for each in self.signatures
        ]


class RecordFile(Strict, frozen=True, kw_only=True):
    format: int
    title: Text
    policy: str | None = None  # whose config keys the conditions name
    introduction: Text
    findings: tuple[Record, ...]


@cache
def record_file(name: str) -> RecordFile:
    return load_file(known_defects() / f"{name}.yaml", RecordFile, FORMAT)


def record_files(name: str, config: Mapping[str, Any]) -> list[RecordFile]:
    """That of the connector that the config names, if any, and then that of the engine."""
    connector = known_connector(config)
    return [record_file(each) for each in (connector and connector.findings, name) if each]


def records_for(name: str, signature: str, case: Case, mode: Mode) -> Iterator[Record]:
    """Those that could be this failure, since the run has what they need. Only replays could tell for sure."""
    for file in record_files(name, case.config):
        own = under_policy(case, file.policy) if file.policy in policies_of(case.family) else case
        for record in file.findings:
            if any(each.signature == signature and each.is_possible_in(own, mode) for each in record.signatures):
                yield record


def _has(case: Case, mode: Mode, need: str | Need) -> bool:
    if need == PD:
        return mode == "pd"
    if isinstance(need, str):
        try:
            return CONDITIONS[need].remove(case) != case
        except INVALID:  # the case cannot do without it
            return True
    if need.key:
        return need.is_set_in(case)
    return any(_has(case, mode, each) for each in need.any)
