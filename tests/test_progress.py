"""What a command says while it works, and the order in which `check` plays its cases."""

import os
import subprocess
import sys
from contextlib import suppress

from changed_trees import make_change
from hybridcheck.commands.relevance import by_relevance
from hybridcheck.core import jobs
from hybridcheck.schedule.features import features_of
from hybridcheck.schedule.files import bundled_cases, load_cases
from hybridcheck.search.shrink import Shrinker
from support import ROOT, read_report

FAULTY = ("--target", "flawed:CloseRaises", "--seed", 1, "--schedules", 2, "--mode", "normal")


def test_a_terminal_shows_a_bar_with_the_work_that_is_left(tmp_path):
    near_end, far_end = os.openpty()
    command = [sys.executable, "-m", "hybridcheck", "verify", ROOT / "cases/full", "--model", "witness"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.DEVNULL, stderr=far_end) as process:
        os.close(far_end)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(near_end, 1 << 16):
                shown += chunk
    os.close(near_end)
    assert process.returncode == 0
    assert f"0 of {len(load_cases([ROOT / 'cases/full']))} left; case " in shown.decode()


def test_the_first_failure_is_shown_once_and_before_it_is_shrunk(cli, capsys, monkeypatch, outside_code):
    before = []
    monkeypatch.setattr(Shrinker, "shrink", lambda self: before.append(capsys.readouterr().err))
    status, output = cli("fuzz", *FAULTY)
    assert before == ["First failure: crash.RuntimeError.flawed.py:close.a47c, in a generated schedule\n"]
    assert (status, "First failure" in output) == (1, False)


def test_the_cases_that_have_what_a_change_names_come_first(tmp_path):
    change = make_change(tmp_path, {"pool.py": "def offload(num_drafts):\n    return num_drafts + 1\n"})
    files = by_relevance(load_cases([bundled_cases()]), change)
    assert {"host", "mtp"} <= features_of(files[0].case)
    assert {"host", "mtp"}.isdisjoint(features_of(files[-1].case))


def test_each_turn_goes_to_one_job():
    turns = jobs.Turns()
    shares = jobs.in_processes(lambda index: [*turns.numbers_below(6000)], 3)
    assert sorted(turn for share in shares for turn in share) == [*range(6000)]


def test_the_default_number_of_jobs_fits_a_containers_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(jobs, "JOB_BYTES", 1000)
    monkeypatch.setattr(jobs, "CGROUP_LIMITS", [limit := tmp_path / "memory.max"])
    counts = []
    for text in ("max\n", "3500\n", "10\n"):
        limit.write_text(text)
        counts.append(jobs.default_jobs())
    assert counts == [8, 3, 1]


def test_a_log_that_has_closed_costs_no_report(tmp_path, outside_code):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "hybridcheck", "fuzz", *map(str, FAULTY), "--json", "r.json"]
    subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=writing)
    os.close(writing)
    assert read_report(tmp_path / "r.json")["verdict"] == "fail"
