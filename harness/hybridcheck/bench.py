"""hybridcheck inside another project's tests."""

from pathlib import Path
from typing import Self

from hypothesis.strategies import SearchStrategy

from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.verify import Selection, verify, verify_case
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.reports.terminal import render_text
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import CaseFile, format_case, load_cases
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import EngineOptions, open_target


def load_case(path: str | Path) -> Case:
    files = load_cases([Path(path)])
    if len(files) > 1:
        raise UsageError(f"{path} has {len(files)} cases; name a file with one")
    return files[0].case


class Bench:
    """An open target. Each check raises AssertionError, with the report, unless its verdict is a pass."""

    def __init__(
        self,
        target: str = "bundled",
        *,
        python: str | None = None,
        known: str | Path | None = None,
        device: str = "cpu",
    ) -> None:
        self._known = load_known(Path(known)) if known else []
        self._checker = SingleTarget(open_target(target, python, EngineOptions(device)))
        self._replay = ["verify", "--target", target, *(["--python", python] if python else [])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cases(self, family: str | None = None) -> SearchStrategy[Case]:
        """Generated schedules that this target can run, for its first family unless one is named."""
        families = self._checker.capabilities.families
        if family and family not in families:
            raise UsageError(f"this target does not support the family {family}; {suggest(family, families)}")
        return self._checker.cases(family or families[0], {})

    def check(self, case: Case) -> None:
        """Runs a case with the witness. A failure also gives the case as a file's text."""
        report, file = self._report(), CaseFile(Path("case.yaml"), case, has_golden=False)
        verify_case(self._checker, file, Selection("witness"), report, is_named=True)
        self._require(report, f"# case.yaml\n{format_case(case)}")

    def verify(self, *paths: str | Path) -> None:
        """As `hybridcheck verify`."""
        verify(self._checker, [*map(Path, paths)], Selection(), report := self._report())
        self._require(report)

    def fuzz(self, *, seed: int = 0, schedules: int = 300) -> None:
        """As `hybridcheck fuzz`. A failure also gives the shrunk cases, since they may be on another machine."""
        self._require_search(self._search(seed, schedules))

    def close(self) -> None:
        self._checker.targets[0].close()

    def _verify_file(self, file: CaseFile) -> str | None:
        """Returns the reason if the case cannot run."""
        verify_case(self._checker, file, Selection(), report := self._report())
        if report.skipped:
            return report.skipped[0]
        self._require(report)
        return None

    def _search(self, seed: int, num_schedules: int) -> Report:
        search = Search(seed, num_schedules=num_schedules, replays=False)
        fuzz(self._checker, search, Selection(), report := self._report())
        return report

    def _require_search(self, report: Report) -> None:
        self._require(report, *(f"# {result.file}\n{format_case(result.case)}" for result in report.results))

    def _report(self) -> Report:
        return Report(self._checker.capabilities, self._known)

    def _require(self, report: Report, *appendices: str) -> None:
        if report.is_interrupted:
            raise KeyboardInterrupt(render_text(report, self._replay))
        if report.verdict != "pass":
            raise AssertionError("\n\n".join([render_text(report, self._replay), *appendices]))
