"""The plugin, from inside another project's suite."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT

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
