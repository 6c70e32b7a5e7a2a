"""A finding is reported, saved and replayable whatever happens around it, and is put on whoever caused it."""

import os
import shlex
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from hybridcheck.commands import fuzz
from hybridcheck.core.errors import UsageError
from hybridcheck.reports.output import command_line
from hybridcheck.targets.adapted.scheduler import Scheduler
from support import INPUTS, read_report, wrap

pytestmark = pytest.mark.usefixtures("in_process")

ONE = INPUTS / "one.yaml"


def search(cli, name, *options):
    return cli(
        "fuzz", "--target", name if "fault:" in name else f"flawed:{name}", "--seed", 1, "--json", "r.json", *options
    )


def replay(cli, output):
    [line] = [line for line in output.splitlines() if line.startswith("  Replay: ")]
    return cli(*shlex.split(line)[2:], "--json", "again.json")[0], read_report("again.json")["signatures"]


@pytest.mark.parametrize(("name", "showed"), [("WrongOnce", 0), ("WrongEveryOtherRun", 5)])
def test_a_failure_that_comes_and_goes_is_saved_with_how_often_it_showed(cli, name, showed):
    status, output = search(cli, name, "--schedules", 40, "--stop-at-first")
    finding = read_report()["findings"][0]
    assert (status, finding["replays"]) == (1, {"showed": showed, "tried": 10}), output
    assert f"it failed again in {showed} of 10 replays" in output
    assert f"it showed in {showed} of 10 replays" in Path(finding["case_file"]).read_text()


def test_one_that_shows_once_is_not_lost_behind_one_that_always_shows(cli):
    search(cli, "CrashesOnceAndMiscounts", "--schedules", 2)
    assert {finding["kind"] for finding in read_report()["findings"]} == {"accounting", "crash"}


def test_bisect_says_how_often_too(cli):
    status, output = cli("bisect", ONE, "--target", "flawed:WrongEveryOtherRun")
    assert (status, "in 5 of 10 replays" in output) == (1, True)


def test_an_error_comes_after_the_finding_that_came_before_it(cli, monkeypatch):
    def refuse_after_a_finding(run, space, *rest):
        if space.report.results:
            raise UsageError("--set does not suit")
        return run(space, *rest)

    wrap(monkeypatch, fuzz.Schedules, "run", refuse_after_a_finding)
    status, output = search(cli, "Miscounts", "--schedules", 30)
    assert (status, read_report()["signatures"]) == (1, ["accounting.count.free-blocks"])
    assert output.index("Replay: ") < output.index("error: --set does not suit")
    assert "--set does not suit" in read_report()["error"]


def test_so_does_a_fault_in_the_harness(cli, monkeypatch):
    wrap(
        monkeypatch,
        fuzz.Schedules,
        "run",
        lambda run, space, *rest: 1 / 0 if space.report.results else run(space, *rest),
    )
    status, output = search(cli, "Miscounts")
    assert (status, "Replay: " in output, "hybridcheck itself failed" in output) == (1, True, True)


def test_a_setting_that_one_family_lacks_is_refused_before_any_search(cli, monkeypatch):
    monkeypatch.setattr(fuzz.Schedules, "run", None)
    status, output = cli("fuzz", "--set", "linear_att_cache_size=1", "--schedules", 3)
    assert (status, "deepseek_v4 schedules (--family narrows the search)" in output) == (2, True)


@pytest.mark.parametrize(("setting", "need"), [("mtp_step=2", "mtp"), ("host_pages=8", "host")])
def test_a_setting_that_the_target_cannot_run_is_refused_and_not_blamed_on_it(cli, setting, need):
    status, output = cli("fuzz", "--target", "block_adapter:BlockAdapter", "--set", setting)
    assert (status, f"they would need {need}, which this target lacks" in output) == (2, True)


def test_a_case_that_cannot_be_saved_is_printed(cli, monkeypatch):
    def fail(path, text):
        raise UsageError(f"{path}: cannot write")

    monkeypatch.setattr("hybridcheck.schedule.files.write_atomically", fail)
    status, output = search(cli, "Miscounts")
    assert (status, read_report()["signatures"]) == (1, ["accounting.count.free-blocks"])
    assert output.index("here it is:\n    format: 1\n") < output.index("cannot write")


@pytest.mark.parametrize(
    ("name", "case", "options"),
    [
        ("SmallPagesOnly", ONE, ["--set", "page_size=2"]),
        ("fault:abort-leaks-big-checkpoints", INPUTS / "abort.yaml", ["--model", "real", "--mode", "normal"]),
    ],
)
def test_the_replay_line_of_a_saved_case_gives_its_finding(cli, name, case, options):
    Path("saved").mkdir()
    Path("saved/case.yaml").write_text(case.read_text())
    status, output = search(cli, name, "--failures", "saved", "--schedules", 1, *options)
    assert (status, read_report()["signatures"]) == replay(cli, output)
    assert status == 1


@pytest.mark.parametrize("name", ["-x.yaml", "a\tb.yaml", "a\xa0b.yaml", "it's 100%\x1b\\n $(x).yaml"])
def test_a_replay_line_names_any_file(name):
    line = command_line(Path(name))
    given = subprocess.run(["sh", "-c", line.replace("hybridcheck", "printf %s")], capture_output=True).stdout
    assert (line.isprintable(), Path(os.fsdecode(given)), given.startswith(b"-")) == (True, Path(name), False)


def test_progress_counts_only_findings_that_fail(cli, monkeypatch):
    shown = []
    monkeypatch.setattr("hybridcheck.cli.running.showing", lambda *_: nullcontext(shown.append))
    cli("compare", "flawed:Miscounts", "flawed:Miscounts", ONE, "--schedules", 2)
    assert shown[-1] == "schedules: 3, findings: 0"


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("CloseRaises", "crash.RuntimeError.flawed.py:close"),
        ("MatchesNothing", "crash.match-type"),
        ("ReadsNothing", "crash.read-type"),
        ("Accuses", "crash.ring"),
        ("TakesTooFew", "crash.TypeError"),
        ("NativeFlush", "crash.KeyError"),
    ],
)
def test_an_adapters_own_bug_is_its_finding(cli, name, signature):
    assert cli("verify", ONE, "--target", f"flawed:{name}", "--json", "r.json")[0] == 1
    assert read_report()["signatures"][0].startswith(signature)


def test_slots_may_be_in_sets(cli):
    assert cli("verify", ONE, "--target", "flawed:OwnersAreSets")[0] == 0


def test_an_error_in_our_own_scheduler_is_no_finding(cli, monkeypatch):
    monkeypatch.setattr(Scheduler, "_residents", lambda scheduler: None)
    status, output = cli("verify", ONE, "--target", "block_adapter:BlockAdapter")
    assert (status, "TypeError" in output, "hybridcheck itself failed" in output) == (2, True, True)
