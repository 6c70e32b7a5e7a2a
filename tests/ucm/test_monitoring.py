"""Tracing through `sys.monitoring`. It is tested here since UCM's environment is the one with Python 3.12."""

import json
import os
import subprocess

import pytest

from support import ROOT

PYTHON = os.environ.get("UCM_PYTHON")
pytestmark = [pytest.mark.ucm, pytest.mark.skipif(not PYTHON, reason="needs UCM_PYTHON")]
POOL = """def take(counts):
    for count in counts:
        if count > 1:
            yield "many"
        else:
            yield "one"
"""
PROGRAM = """
import json, pool
from hybridcheck.core.monitoring import Monitor
monitor = Monitor(lambda path: path.endswith("pool.py"))
for counts in ([1, 1], [1, 1, 2], [1]):
    list(pool.take([2]))
    with monitor.collect():
        json.dumps(list(pool.take(counts)))
    [steps] = monitor.steps.values()
    print(json.dumps([sorted(end for _, end in steps if end > 0), sorted(-end for start, end in steps if start == 3)]))
    monitor.steps.clear()
"""


def test_each_run_has_its_own_lines_and_both_ways_of_a_branch(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "harness"), "UCM_LOG_PATH": str(tmp_path)}
    output = subprocess.check_output([PYTHON, "-B", "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    one, both = [[2, 3, 6], [-3, 6]], [[2, 3, 4, 6], [-3, 4, 6]]
    assert [json.loads(line) for line in output.splitlines() if line.startswith("[[")] == [one, both, one]
