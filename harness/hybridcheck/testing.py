"""hybridcheck inside another project's tests."""

from collections.abc import Callable
from pathlib import Path

from hypothesis.strategies import SearchStrategy

from hybridcheck.case import Case
from hybridcheck.case_files import CaseFile, format_case
from hybridcheck.checker import Checker
from hybridcheck.fuzz import Search, fuzz
from hybridcheck.known import load_known
from hybridcheck.reports.json_report import render_json
from hybridcheck.reports.terminal import render_text
from hybridcheck.results import Report
from hybridcheck.strategies import cases
from hybridcheck.targets import EngineOptions, open_target
from hybridcheck.verify import Selection, verify_case

__all__ = ["Bench", "cases"]


class Bench:
    """An open target. The `hybridcheck_target` fixture is one of these."""

    def __init__(
        self, target: str = "bundled", python: str | None = None, known: str | Path | None = None, device: str = "cpu"
    ) -> None:
        self._known = load_known(Path(known)) if known else []
        self._checker = Checker(open_target(target, python, EngineOptions(device)))
        self._replay = ["verify", "--target", target, *(["--python", python] if python else [])]

    def cases(self, family: str | None = None) -> SearchStrategy[Case]:
        """Generated schedules that this target can run, for its first family unless one is named."""
        capabilities = self._checker.capabilities
        family = family or capabilities.families[0]
        return cases(family, capabilities.features_in(family))

    def check(self, case: Case) -> None:
        """Asserts that a case passes with the witness. A failure gives the report, and the case as a file's text."""
        try:
            reason = self._verify(CaseFile(Path("case.yaml"), case, has_golden=False), Selection("witness"))
        except AssertionError as error:
            raise AssertionError(f"{error}\n\n# case.yaml\n{format_case(case)}") from None
        if reason:
            raise AssertionError(f"the case cannot run: {reason}")

    def verify(self, file: CaseFile) -> str | None:
        """Asserts that a case passes with every model, its golden included. Returns the reason if it cannot run."""
        return self._verify(file, Selection())

    def search(self, seed: int, num_schedules: int, on_report: Callable[[str], None] = lambda report: None) -> None:
        """Asserts that `fuzz` passes. A failure gives the shrunk cases as text, since it may be on another machine."""
        report = Report(self._checker.capabilities, self._known)
        fuzz(self._checker, Search(seed, num_schedules=num_schedules, replays=False), Selection(), report)
        on_report(render_json(report))
        if report.verdict != "pass":
            files = (f"# {result.file}\n{format_case(result.case)}" for result in report.results)
            raise AssertionError("\n\n".join([render_text(report, self._replay), *files]))

    def close(self) -> None:
        self._checker.targets[0].close()

    def _verify(self, file: CaseFile, selection: Selection) -> str | None:
        report = Report(self._checker.capabilities, self._known)
        verify_case(self._checker, file, selection, report)
        if report.verdict != "pass" and (report.num_schedules or report.doubts):
            raise AssertionError(render_text(report, self._replay))
        return "".join(report.skipped) or None
