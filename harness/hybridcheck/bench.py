"""hybridcheck inside another project's tests."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from hypothesis import currently_in_test_context, reject
from hypothesis.strategies import SearchStrategy

from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.opening import Setup, open_subject
from hybridcheck.commands.verify import verify, verify_case
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.reports.output import Replay, error_text
from hybridcheck.reports.terminal import render_text
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import CaseFile, format_case, load_cases
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.results import Report
from hybridcheck.targets import EngineOptions
from hybridcheck.targets.project import known_file
from hybridcheck.targets.spec import parse_target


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
        specs = [parse_target(target)]
        self._known = load_known(Path(path)) if (path := known or known_file(specs)) else []
        self._stack, setup = ExitStack(), Setup(python, EngineOptions(device))
        self._subject = self._stack.enter_context(open_subject(specs, setup))
        options = []
        if python:
            options += ["--python", str(python)]
        if known:
            options += ["--known", str(known)]
        if device != "cpu":
            options += ["--device", device]
        self._replay = Replay(["verify", "--target", target, *options])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cases(self, family: str | None = None) -> SearchStrategy[Case]:
        """Generated schedules that this target can run, for its first family unless one is named."""
        families = self._subject.capabilities.families
        if family and family not in families:
            raise UsageError(f"this target does not support the family {family}; {suggest(family, families)}")
        generator = self._subject.generator(family or families[0], {})
        return generator.cases().filter(lambda case: not self._subject.lacks(case))

    def check(self, case: Case) -> None:
        """Runs a case with the witness. A failure also gives the case as a file's text."""
        report, file = self._report(needs_tokens=False), CaseFile(Path("case.yaml"), case, has_golden=False)
        verify_case(self._subject, file, Selection("witness" if self._subject.targets else None), report, is_named=True)
        if _was_excused_from_all(report) and currently_in_test_context():
            reject()  # Hypothesis fails a test that has no other examples
        self._require(report, f"# case.yaml\n{format_case(case)}")

    def verify(self, *paths: str | Path) -> None:
        """As `hybridcheck verify`."""
        verify(self._subject, [*map(Path, paths)], Selection(), report := self._report())
        self._subject.conclude(report)
        self._require(report)

    def fuzz(self, *, seed: int = 0, schedules: int = 300) -> None:
        """As `hybridcheck fuzz`. A failure also gives the shrunk cases, since they may be on another machine."""
        self._require_search(self._search(seed, schedules))

    def close(self) -> None:
        self._stack.close()

    def _verify_file(self, file: CaseFile) -> str | None:
        """Returns the reason if the case cannot run."""
        verify_case(self._subject, file, Selection(), report := self._report(needs_tokens=False))
        if report.skipped:
            return "{} ({})".format(*report.skipped[0])
        if _was_excused_from_all(report):
            return f"{file.name} (a known crash or hang came before its first token)"
        self._require(report)
        return None

    def _search(self, seed: int, num_schedules: int) -> Report:
        search = Search(seed, num_schedules=num_schedules, replays=False)
        fuzz(self._subject, search, Selection(), report := self._report())
        self._subject.conclude(report)
        return report

    def _require_search(self, report: Report) -> None:
        self._require(report, *(f"# {result.file}\n{format_case(result.case)}" for result in report.results))

    def _report(self, needs_tokens: bool = True) -> Report:
        return Report(self._subject.capabilities, self._known, needs_tokens=needs_tokens)

    def _require(self, report: Report, *appendices: str) -> None:
        report.raise_unless_failed()
        if report.error:
            appendices += (error_text(report.error),)
        elif report.is_interrupted:
            raise KeyboardInterrupt(render_text(report, self._replay))
        if report.verdict != "pass":
            raise AssertionError("\n\n".join([render_text(report, self._replay), *appendices]))


def _was_excused_from_all(report: Report) -> bool:
    return bool(report.barren_modes) and not report.has_findings
