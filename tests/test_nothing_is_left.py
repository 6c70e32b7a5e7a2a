"""However hybridcheck ends, what it started ends too. A pipe that they all hold says when they have."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support import INPUTS

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
# Far less than the 120 s after which a hang is given up, and the 600 s that the server would live.
PATIENCE_SECONDS = 60
# It and its own child ignore SIGTERM.
STUBBORN = "sh -c 'trap \"\" TERM; exec 3> $STALL_PIPE; sleep 600 & echo $$ >&3; wait' {port}"
PLAIN = "sh -c 'exec 3> $STALL_PIPE; sleep 600 & echo $$ >&3; wait' {port}"


@contextmanager
def stalled(folder, count, *arguments, **options):
    """Gives hybridcheck once `count` of its processes are waiting, and then waits until they and its folders go."""
    scratch, pipe = folder / "scratch", folder / "pipe"
    scratch.mkdir(), os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as stalls:
        with pipe.open("wb"):
            os.set_blocking(stalls.fileno(), True)
            process = subprocess.Popen(
                [sys.executable, "-m", "hybridcheck", *arguments, "--json", "r.json"],
                cwd=folder,
                env=os.environ | {"TMPDIR": str(scratch), "STALL_PIPE": str(pipe)},
                start_new_session=True,
                **{"stdout": subprocess.PIPE} | options,
            )
            assert all(int(stalls.readline()) for _ in range(count))
        yield process
        process.communicate(timeout=PATIENCE_SECONDS)  # every job has this output
        assert select.select([stalls], [], [], PATIENCE_SECONDS)[0]
        assert stalls.read() == b""
    assert process.returncode == -signal.SIGKILL or list(scratch.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_jobs_and_their_targets_end(tmp_path, outside_code, number):
    search = ["fuzz", "--target", "outside_caches:Stalling", "--budget", "1h", "--jobs", "2", "--seed", "1"]
    with stalled(tmp_path, 2, *search) as process:
        process.send_signal(number)
    assert (process.returncode, (tmp_path / "r.json").exists()) == (
        (1, True) if number == signal.SIGHUP else (-9, False)
    )


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_launched_server_ends_with_what_it_started(tmp_path, number):
    with stalled(tmp_path, 1, "fuzz", "--launch", STUBBORN if number in SIGNALS[2:] else PLAIN) as process:
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 130)


def test_compare_does_not_wait_for_a_side_that_hangs(tmp_path, outside_code):
    sides = ["outside_caches:StallingAtOnce", "block_adapter:BlockAdapter"]
    with stalled(tmp_path, 1, "compare", *sides, INPUTS / "one.yaml") as process:
        process.terminate()
    assert process.returncode == 3


def test_the_report_is_written_although_the_terminal_has_gone(tmp_path, outside_code):
    near_end, far_end = os.openpty()
    command = ["verify", INPUTS / "one.yaml", "--target", "outside_caches:StallingAtOnce"]
    with stalled(tmp_path, 1, *command, stdout=far_end, stderr=far_end) as process:
        os.close(far_end), os.close(near_end)
        process.send_signal(signal.SIGHUP)
    assert json.loads((tmp_path / "r.json").read_text())["inconclusive"][0] == "the run was interrupted"
