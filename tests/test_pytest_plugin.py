"""The plugin, from inside another project's suite."""

import json
import shutil
import subprocess
import sys

import pytest

from support import INPUTS, ROOT

pytestmark = pytest.mark.usefixtures("outside_code")


def documented_test():
    [block] = [
        part.split("```")[0]
        for part in (ROOT / "docs/targets.md").read_text().split("```python\n")
        if "def test_" in part
    ]
    return block


def run_pytest(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *arguments], cwd=folder, capture_output=True, text=True
    ).stdout


@pytest.fixture
def suite(tmp_path):
    for name in ("cases/full/prefix_cache.yaml", "golden/full/prefix_cache.json", "cases/linear_full/drafts.yaml"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nhybridcheck_cases = cases\nhybridcheck_target = block_adapter:BlockAdapter\n"
    )
    return tmp_path


def test_cases_and_the_documented_property_test_run_under_xdist(suite):
    (suite / "test_mine.py").write_text(documented_test())
    assert "2 passed, 1 skipped" in run_pytest(suite, "-n", "2", "--hypothesis-seed", "0")


def test_a_failing_case_shows_the_report_and_no_traceback(suite):
    output = run_pytest(suite, "--hybridcheck-target", "outside_caches:Leaky")
    assert "1 failed, 1 skipped" in output
    assert "blocks leaked: nothing owns them" in output
    assert "raise " not in output


def test_a_suite_that_does_not_use_it_loads_only_the_plugin(tmp_path):
    (tmp_path / "unrelated.yaml").write_text("a: b")
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    loaded = [name for name in sys.modules if name.startswith(('hybridcheck', 'torch', 'msgspec'))]\n"
        "    assert sorted(loaded) == ['hybridcheck', 'hybridcheck.pytest_plugin']\n"
    )
    assert "1 passed" in run_pytest(tmp_path)


def configure(folder, case, *lines):
    (folder / "schedules").mkdir()
    shutil.copy(INPUTS / case, folder / "schedules")
    (folder / "tests").mkdir()
    (folder / "tests/test_other.py").write_text("def test_other():\n    assert 1\n")
    (folder / "pytest.ini").write_text("\n".join(["[pytest]", "hybridcheck_target = flawed:Dead", *lines]))


@pytest.mark.parametrize(
    ("case", "lines", "options", "status", "words"),
    [
        ("one.yaml", ["hybridcheck_cases = shedules"], [], 4, "shedules, where there is no case"),
        ("one.yaml", ["hybridcheck_cases = tests"], [], 4, "tests, where there is no case"),
        ("one.yaml", ["hybridcheck_cases = schedules", "testpaths = tests"], ["-n", "1"], 1, "1 failed, 1 passed"),
        ("abort.yaml", ["hybridcheck_cases = schedules"], ["-n", "1"], 1, "none of the cases can run on this target"),
    ],
    ids=["a typo", "an empty folder", "outside testpaths", "all skipped"],
)
def test_a_suite_in_which_no_case_ran_is_not_green(tmp_path, case, lines, options, status, words):
    configure(tmp_path, case, *lines)
    done = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done.stdout


def test_the_ini_files_paths_hold_from_a_subfolder(suite):
    known = [{"signature": f"hit.{kind}.device", "reason": "accepted"} for kind in ("expect", "lost")]
    (suite / "known.yaml").write_text(json.dumps({"format": 1, "known": known}))
    with (suite / "pytest.ini").open("a") as ini:
        ini.write("hybridcheck_known = known.yaml\n")
    assert "1 passed" in run_pytest(suite / "cases/full", "--hybridcheck-target", "outside_caches:Forgetful")


def test_a_worker_has_its_gpu_before_collection(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    (tmp_path / "test_gpu.py").write_text(
        "import os\n"
        "SEEN = os.environ['CUDA_VISIBLE_DEVICES']\n"
        "def test_gpu(worker_id):\n"
        "    assert SEEN == {'gw0': '4', 'gw1': '6'}[worker_id]\n"
    )
    assert "2 passed" in run_pytest(tmp_path, "-n", "2", "--dist", "each", "--hybridcheck-device", "cuda")
