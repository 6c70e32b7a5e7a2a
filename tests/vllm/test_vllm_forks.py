"""Runs, restarts and mutants are forks of one process that has imported the engine."""

import os
import signal
from contextlib import closing
from pathlib import Path

import pytest
from vllm_cases import MARKS, PYTHON

from hybridcheck.changes.mutations import Mutation
from hybridcheck.checks.oracle import Oracle
from hybridcheck.core.errors import MachineFault
from hybridcheck.core.forks import Fork
from hybridcheck.schedule.case import under_policy
from hybridcheck.subjects.base_runs import run_digest
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import parse_target
from hybridcheck.targets.templates import sharing
from support import bundled_case

pytestmark = [*MARKS, pytest.mark.xdist_group("forks")]


@pytest.fixture(scope="module")
def start():
    with sharing(parse_target("vllm"), PYTHON, ChildOptions(always_traces=True)):
        yield lambda mutation=None: closing(open_target("vllm", PYTHON, options=ChildOptions(mutation=mutation)))


@pytest.fixture(scope="module")
def plan():
    return Oracle(under_policy(bundled_case("full/prefix_cache"), "vllm"), "witness").plan("normal")


def is_fork(target):
    return isinstance(target._child._process, Fork)


def mutation_of(target, file, before, after):
    path = Path(target.capabilities.sources[0], file)
    number, line = next(each for each in enumerate(path.read_text().splitlines(), 1) if before in each[1])
    return Mutation(str(path), number, line, line.replace(before, after))


def signal_the_fork(target, number):
    keeper = target._child._process.pid
    os.kill(int(Path(f"/proc/{keeper}/task/{keeper}/children").read_text()), number)


def test_a_crash_is_a_finding_a_kill_is_not_and_the_next_run_is_a_fork_again(start, plan):
    with start() as target:
        sound = run_digest(target.run(plan))
        signal_the_fork(target, signal.SIGSEGV)
        crash = target.run(plan).failure
        assert (crash.signature, "serve.py" in "".join(crash.details)) == ("crash.SIGSEGV", True)
        assert (run_digest(target.run(plan)), is_fork(target)) == (sound, True)
        signal_the_fork(target, signal.SIGKILL)
        with pytest.raises(MachineFault, match="killed by SIGKILL"):
            target.run(plan)


def test_a_mutant_in_a_fork_does_what_an_imported_one_does_and_harms_no_other_fork(start, plan):
    with start() as target:
        sound = run_digest(target.run(plan))
        mutation = mutation_of(target, "v1/core/block_pool.py", "block.ref_cnt += 1", "block.ref_cnt += 2")
    with start(mutation) as mutant:
        forked = run_digest(mutant.run(plan)), is_fork(mutant)
        mutant.restart()
        imported = run_digest(mutant.run(plan)), is_fork(mutant)
    with start() as target:
        assert run_digest(target.run(plan)) == sound
    assert (forked[0] == imported[0] != sound, forked[1], imported[1]) == (True, True, False)


def test_a_mutant_in_what_the_import_has_run_gets_an_import_of_its_own(start):
    with start() as target:
        mutation = mutation_of(target, "v1/core/kv_cache_utils.py", '"vllm-none-hash"', '"another"')
    with start(mutation) as mutant:
        assert not is_fork(mutant)
