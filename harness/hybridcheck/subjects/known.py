"""Findings that the user has accepted, so that CI gates on new ones only."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from hybridcheck.core.documents import load_file
from hybridcheck.core.findings import Finding
from hybridcheck.schedule.case import Strict

FORMAT = 1

Text = Annotated[str, Meta(min_length=1)]


class Known(Strict, frozen=True, kw_only=True):
    signature: Text  # exact: a pattern would also take in findings that nobody has seen yet
    reason: Text
    case: Text | None = None  # a case's name, after as many of its folders as tell it from others

    def covers(self, finding: Finding, case_name: str, file: Path | None) -> bool:
        if finding.signature != self.signature or self.case in (None, case_name):
            return finding.signature == self.signature
        paths = (file.absolute().with_name(case_name), file.absolute()) if file else ()
        wanted = Path(str(self.case)).parts
        return any(path.parts[-len(wanted) :] == wanted for path in paths)


class KnownFile(Strict, frozen=True, kw_only=True):
    format: int
    known: list[Known]


def load_known(path: Path) -> list[Known]:
    return load_file(path, KnownFile, FORMAT).known
