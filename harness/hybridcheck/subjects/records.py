"""What is known of each defect in outside code. There is a file of records beside each folder of cases in findings/."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal

from hybridcheck.core.documents import load_file
from hybridcheck.schedule.case import Case, Strict
from hybridcheck.schedule.connectors import known_connector
from hybridcheck.schedule.files import known_defects
from hybridcheck.subjects.known import Known, Need, Text

FORMAT = 1
Effect = Literal["wrong tokens", "crash", "hang", "failed request", "lost hit", "wrong report", "slower", "wrong bytes"]


class Signature(Strict, frozen=True, kw_only=True):
    """One way in which the defect shows. The keys are those of a known file's entry."""

    signature: Text
    families: tuple[str, ...] = ()
    when: tuple[str | Need, ...] = ()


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
    introduction: Text
    findings: tuple[Record, ...]


@cache
def record_file(name: str) -> RecordFile:
    return load_file(known_defects() / f"{name}.yaml", RecordFile, FORMAT)


def records_for(name: str, config: Mapping[str, Any]) -> list[Record]:
    """Those of the connector that the config names, if any, and then those of the engine."""
    connector = known_connector(config)
    names = filter(None, [connector and connector.findings, name])
    return [record for each in names for record in record_file(each).findings]


def record_for(signature: str, case: Case, records: Iterable[Record]) -> Record | None:
    """The first that could be this failure, by its signature and family. Only replays could tell for sure."""
    for record in records:
        if any(
            each.signature == signature and case.family in (each.families or [case.family])
            for each in record.signatures
        ):
            return record
    return None
