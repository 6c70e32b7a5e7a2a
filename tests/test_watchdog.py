"""What is the machine's doing is never the target's fault."""

import errno
import os
import pickletools
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from hybridcheck.core import processes, watchdog
from hybridcheck.core.errors import MachineFault
from hybridcheck.core.pipe import open_pipe
from hybridcheck.core.processes import Guard
from hybridcheck.stores.remote import RemoteStores
from hybridcheck.stores.strategies import HOLDS
from hybridcheck.targets import open_target
from support import OUTSIDE, check, make_full_case, submit

pytestmark = pytest.mark.usefixtures("outside_code")

CASE = make_full_case(submit("a", 9))
SPIN = "while True: pass"


@pytest.fixture
def hangs(monkeypatch):
    """Whether the watchdog gives up on a script before that many samples have been taken."""
    monkeypatch.setattr(watchdog, "SAMPLE_SECONDS", 0.02)

    def hangs(script, prepare=lambda process: None, num_samples=10**6):
        process = guard.start([sys.executable, "-uc", script], stdout=subprocess.PIPE)
        process.stdout.readline()
        prepare(process)
        samples = iter(range(num_samples))

        def is_done(seconds):
            near_end.poll(seconds)
            return next(samples, None) is None

        try:
            watchdog.wait_for(is_done, process.pid, 0.1)
        except TimeoutError:
            return True
        return False

    near_end, far_end = open_pipe()
    with closing(Guard()) as guard, near_end, far_end:
        yield hangs


@pytest.mark.parametrize(
    "script",
    [
        f"print()\n{SPIN}",
        "import signal; print(); signal.pause()",
        "import time; print()\nwhile True: time.sleep(0.01)",
        f"import subprocess, sys; print(); subprocess.run([sys.executable, '-c', '{SPIN}'])",
    ],
    ids=["spins", "sleeps", "polls", "waits for a child that spins"],
)
def test_a_process_that_gets_nowhere_has_hung(hangs, script):
    assert hangs(script)


def test_one_that_is_stopped_has_not(hangs):
    def stop(process):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)

    assert not hangs(f"print()\n{SPIN}", stop, num_samples=25)


def test_nor_has_one_that_waits_for_a_compiler(hangs, tmp_path):
    (compiler := tmp_path / "cc1plus").write_text("#!/bin/sh\necho\nwhile :; do :; done\n")
    compiler.chmod(0o755)
    assert not hangs(f"import subprocess; subprocess.run(['{compiler}'])", num_samples=25)


@pytest.mark.parametrize(("share", "num_samples"), [(1, 481), (1 / 8, 3841)])
def test_a_thread_that_waits_for_a_cpu_is_counted_only_for_what_it_gets(monkeypatch, share, num_samples):
    samples = []

    def tasks_in(folder):
        cpu_seconds = len(samples) * watchdog.SAMPLE_SECONDS * share
        return [watchdog.Task(-1, "python", "S", 0, -1, 0), watchdog.Task(-2, "python", "R", -1, -1, cpu_seconds)]

    monkeypatch.setattr(watchdog, "_tasks_in", tasks_in)
    with pytest.raises(TimeoutError):
        watchdog.wait_for(samples.append, -1, 120)
    assert len(samples) == num_samples


@pytest.fixture(scope="module")
def target():
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("PYTHONPATH", os.pathsep.join(map(str, OUTSIDE)))
        with closing(open_target("outside_caches:FillsItsDisk")) as target:
            yield target


def test_a_target_that_is_killed_is_the_machines_fault_and_can_start_again(target):
    target._child._process.kill()
    with pytest.raises(MachineFault, match="was killed by SIGKILL"):
        check(CASE, target=target)
    assert check(CASE, target=target).findings == []


def test_after_a_restart_a_run_has_a_fresh_process(target):
    check(CASE, target=target)
    first = target._child._process
    target.restart()
    assert (check(CASE, target=target).findings, first.poll() is None) == ([], False)


def test_so_is_a_scratch_folder_that_is_removed_even_if_it_is_made_anew(target):
    with closing(Guard()) as base:  # as `check` has for the base's files
        shutil.rmtree(base.folder)
        base.folder.mkdir()
        with pytest.raises(MachineFault, match="was removed during the run"):
            check(CASE, target=target)


def test_and_a_full_disk(target, monkeypatch):
    with pytest.raises(MachineFault, match=os.strerror(errno.ENOSPC)):
        check(make_full_case(submit("a", 9), "drain", {"evict": "device"}), target=target)
    monkeypatch.setattr(processes, "LEAST_FREE_BYTES", 1 << 62)
    with pytest.raises(MachineFault, match=r"the disk of .* is full"):
        check(CASE, target=target)


def test_a_command_whose_scratch_folder_goes_exits_2_and_blames_nothing(cli):
    status, output = cli("verify", "--target", "outside_caches:LosesItsScratchFolder")
    assert (status, "was removed during the run" in output, "FAIL" in output) == (2, True, False), output


def test_a_store_that_is_killed_breaks_no_invariant():
    with closing(RemoteStores("outside_stores:Plain")) as stores:
        stores._child._process.kill()
        with pytest.raises(MachineFault):
            stores.play(HOLDS[0])


def test_no_message_names_a_module_that_depends_on_the_python_version(target):
    message = msgspec.structs.replace(target.capabilities, sources=(Path("a/b"),)), np.arange(3)
    near_end, far_end = open_pipe()
    with near_end, far_end:
        near_end.send(message)
        words = [argument for _, argument, _ in pickletools.genops(far_end.recv_bytes()) if isinstance(argument, str)]
        near_end.send(message)
        assert far_end.recv()[0] == message[0]
    assert {word.partition(".")[0] for word in words} & sys.stdlib_module_names <= {"builtins"}
