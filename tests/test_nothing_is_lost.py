"""Interruptions and failed writes keep what there was, and leave nothing behind."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from hybridcheck.commands import bisect
from hybridcheck.core.documents import write_atomically
from hybridcheck.core.errors import UsageError
from hybridcheck.core.signals import interrupt, on_stop
from support import ROOT


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_ends_every_job_and_keeps_what_each_had_found(tmp_path, outside_code, send, number):
    scratch, pipe = tmp_path / "scratch", tmp_path / "pipe"
    scratch.mkdir(), os.mkfifo(pipe)
    command = ["fuzz", "--target", "outside_caches:Stalling", "--budget", "1h", "--jobs", "2", "--json", "out.json"]
    with (
        pipe.open("r+b", buffering=0) as stalls,
        subprocess.Popen(
            [sys.executable, "-m", "hybridcheck", *command, "--seed", "1"],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(scratch), "STALL_PIPE": str(pipe)},
            start_new_session=True,
        ) as process,
    ):
        targets = [int(stalls.readline()) for _ in range(2)]
        send(process.pid, number)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (process.returncode, report["inconclusive"][0]) == (1, "the run was interrupted")
    assert len({finding["signature"] for finding in report["findings"]}) == 2
    assert all((tmp_path / finding["case_file"]).is_file() for finding in report["findings"])
    assert [pid for pid in targets if Path(f"/proc/{pid}").exists()] == []
    assert list(scratch.iterdir()) == []
    assert {path.name for path in tmp_path.iterdir()} == {"scratch", "pipe", "out.json", ".hybridcheck"}


def test_an_interrupted_bisect_still_reports_the_failure(cli, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(bisect, "find_origin", interrupt)
    case = ROOT / "cases/linear_full/tiers.yaml"
    status, output = cli("bisect", case, "--target", "fault:storage-restores-kv-only", "--model", "witness")
    assert (status, output.startswith("FAIL tiers"), "the run was interrupted" in output) == (1, True, True)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    (path := tmp_path / "golden.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(UsageError, match="No space left"):
        write_atomically(path, "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_or_a_pipe_is_written_through_and_not_replaced(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("real"), os.mkfifo(pipe)
    with pipe.open("r+b", buffering=0) as reader:
        write_atomically(link, "a"), write_atomically(pipe, "b")
        assert (link.is_symlink(), (tmp_path / "real").read_text(), pipe.is_fifo()) == (True, "a", True)
        assert reader.read(1) == b"b"


def test_two_cases_cannot_overwrite_each_others_golden(cli, tmp_path):
    assert cli("init")[0] == 0
    (tmp_path / "cases/first.yml").write_text((tmp_path / "cases/first.yaml").read_text())
    status, output = cli("golden", "record", "cases")
    assert (status, "would share" in output) == (2, True)


def test_a_signal_during_a_collection_is_not_lost():
    def signal_once(phase, info):
        if phase == "start" and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
            [*range(3)].sort(key=lambda each: each)  # Python handles it at the next call

    sent = []
    gc.callbacks.append(signal_once)
    try:
        with pytest.raises(KeyboardInterrupt), on_stop(interrupt):
            gc.collect()
            threading.Event().wait(30)
    finally:
        gc.callbacks.remove(signal_once)


def test_a_gitignore_of_the_users_is_kept(tmp_path):
    write_atomically(tmp_path / ".hybridcheck/failures/a.yaml", "")
    ignore = tmp_path / ".hybridcheck/.gitignore"
    assert ignore.read_text() == "*\n"
    ignore.write_text("corpus/\n")
    write_atomically(tmp_path / ".hybridcheck/report.json", "")
    assert ignore.read_text() == "corpus/\n"
