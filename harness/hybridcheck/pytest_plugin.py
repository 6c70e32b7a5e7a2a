"""The pytest plugin. pytest loads it in every suite, so it imports the harness only when a suite asks for it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hybridcheck.bench import Bench
    from hybridcheck.schedule.files import CaseFile

SETTINGS = {
    "target": "the cache under test: bundled (the default), lightllm:PATH or module:factory",
    "python": "the interpreter for the target's own code",
    "known": "a file of accepted findings",
    "device": "cpu (the default) or cuda. Under pytest-xdist, workers take the GPUs in turn",
}
CASE_PROPERTY = ("hybridcheck_case", True)
BENCH = pytest.StashKey["Bench"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("hybridcheck_cases", "files and folders whose cases are collected as tests", type="paths")
    group = parser.getgroup("hybridcheck")
    for name, description in SETTINGS.items():
        parser.addini(f"hybridcheck_{name}", description)
        group.addoption(f"--hybridcheck-{name}", help=description)
    group.addoption("--hybridcheck-seeds", default="0:4", help="the seeds of hybridcheck.search_tests, as FIRST:END")
    group.addoption("--hybridcheck-schedules", type=int, default=300, help="for each of those seeds and each family")
    group.addoption("--hybridcheck-json", type=Path, help="write the merged report of those searches here")


def pytest_configure(config: pytest.Config) -> None:
    # Collection may ask torch whether there is a GPU, and the driver reads the list of them only once.
    if (worker := getattr(config, "workerinput", None)) and _setting(config, "device") == "cuda":
        from hybridcheck.core.jobs import take_a_gpu

        take_a_gpu(int("".join(filter(str.isdigit, worker["workerid"])) or 0))
    _collect_cases(config)


def _collect_cases(config: pytest.Config) -> None:
    """Cases that were named and never run would leave the suite green."""
    if not (paths := [path.resolve() for path in config.getini("hybridcheck_cases")]):
        return
    from hybridcheck.schedule.files import files_in, is_case_file

    for path in paths:
        if not (is_case_file(path) or files_in(path)):
            raise pytest.UsageError(f"hybridcheck_cases names {path}, where there is no case; check the path")
    if config.args_source is config.ArgsSource.TESTPATHS:
        collected = [Path(argument).resolve() for argument in config.args]
        config.args += [str(path) for path in paths if not any(map(path.is_relative_to, collected))]
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SkipWatch())


class SkipWatch:
    """Fails a run in which the target could take none of the cases."""

    def __init__(self) -> None:
        self._outcomes: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and CASE_PROPERTY in map(tuple, report.user_properties):
            self._outcomes.add(report.outcome)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._outcomes == {"skipped"} and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._outcomes == {"skipped"}:
            terminalreporter.write_line("hybridcheck: inconclusive; none of the cases can run on this target", red=True)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = (report for name in ("passed", "failed") for report in terminalreporter.getreports(name))
    texts = [
        value for report in reports for key, value in getattr(report, "user_properties", ()) if key == "hybridcheck"
    ]
    if not texts or hasattr(config, "workerinput"):
        return
    import msgspec

    from hybridcheck.core.documents import write_atomically
    from hybridcheck.reports.document import Document, merge

    merged = merge([msgspec.json.decode(text, type=Document) for text in texts])
    counts = f"{merged.stats['schedules']} schedules, {merged.stats['requests']} requests"
    terminalreporter.write_line(
        f"hybridcheck: {merged.verdict}; {len(merged.findings)} distinct findings; {len(texts)} seeds, {counts}"
    )
    if path := config.getoption("hybridcheck_json"):
        write_atomically(path, merged.encode())


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if any(file_path.is_relative_to(path.resolve()) for path in parent.config.getini("hybridcheck_cases")):
        from hybridcheck.schedule.files import is_case_file

        if is_case_file(file_path):
            return CaseCollector.from_parent(parent, path=file_path)
    return None


@pytest.fixture(scope="session")
def hybridcheck_target(pytestconfig: pytest.Config) -> "Bench":
    """The configured target, started once in each pytest process."""
    return _bench(pytestconfig)


class CaseCollector(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from hybridcheck.core.errors import UsageError
        from hybridcheck.schedule.files import load_cases

        try:
            files = load_cases([self.path])
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        return (CaseItem.from_parent(self, name=file.name, file=file) for file in files)


class CaseItem(pytest.Item):
    def __init__(self, *, file: "CaseFile", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.file = file
        self.user_properties.append(CASE_PROPERTY)

    def runtest(self) -> None:
        if reason := _bench(self.config)._verify_file(self.file):
            pytest.skip(reason)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        from hybridcheck.core.errors import UsageError

        is_ours = isinstance(excinfo.value, AssertionError | UsageError)
        return str(excinfo.value) if is_ours else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self.file.line or 1) - 1, self.name


def _bench(config: pytest.Config) -> "Bench":
    if BENCH not in config.stash:
        from hybridcheck.bench import Bench

        given = {name: _setting(config, name) for name in SETTINGS}
        config.stash[BENCH] = Bench(**{name: value for name, value in given.items() if value})
        config.add_cleanup(config.stash[BENCH].close)
    return config.stash[BENCH]


def _setting(config: pytest.Config, name: str) -> str:
    """A path in the ini file is relative to that file, if there is something there."""
    if typed := config.getoption(f"hybridcheck_{name}"):
        return str(typed)
    if not (value := str(config.getini(f"hybridcheck_{name}"))) or not config.inipath or name == "device":
        return value
    from hybridcheck.targets.spec import parse_target

    path = parse_target(value).checkout if name == "target" else Path(value)
    if not path or (name == "python" and os.sep not in value) or not (beside := config.inipath.parent / path).exists():
        return value
    return str(replace(parse_target(value), argument=str(beside)) if name == "target" else beside)
