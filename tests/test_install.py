"""What a user gets who has no checkout: the wheel, and `init`."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from support import ROOT


def test_the_wheel_verifies_its_own_cases_and_goldens_from_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel], site, empty = tmp_path.glob("*.whl"), tmp_path / "site", tmp_path / "empty"
    zipfile.ZipFile(wheel).extractall(site), empty.mkdir()

    def run(*arguments):
        command, environment = [sys.executable, "-m", "hybridcheck", *arguments], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=empty, env=environment, capture_output=True, text=True)

    assert run("init").returncode == 0
    # With one golden gone, exactly that is reported, so these are the wheel's files and all the others hold.
    (site / "hybridcheck/bundled/golden/mla/hicache.json").unlink()
    done = run("verify", "--model", "witness", "--html", "report.html")
    [failure] = [line for line in done.stdout.splitlines() if line.startswith("FAIL ")]
    assert f"{site}/hybridcheck/bundled/golden/mla/hicache.json has no golden" in failure
    assert f"{len(list(ROOT.glob('cases/*/*')))} schedules" in done.stdout
    assert (empty / "report.html").is_file()


@pytest.mark.parametrize("target", ["bundled", "block_adapter:BlockAdapter"])
def test_init_gives_a_case_that_passes_and_a_workflow_that_runs_it(cli, in_process, target):
    assert cli("init", "my repo", "--target", target)[0] == 0
    assert cli("verify", "my repo/cases", "--target", target)[0] == 0
    workflow = yaml.safe_load(Path("my repo/.github/workflows/hybridcheck.yml").read_text())
    assert workflow["env"] == {"TARGET": target}


def test_the_first_case_fails_a_cache_that_never_hits(cli, in_process):
    assert cli("init", "--target", "outside_caches:Forgetful")[0] == 0
    assert cli("verify", "cases", "--target", "outside_caches:Forgetful")[0] == 1


def test_init_overwrites_nothing(cli, tmp_path):
    (mine := tmp_path / "golden/first.json").parent.mkdir()
    mine.write_text("mine")
    status, output = cli("init")
    assert (status, "already there" in output, mine.read_text()) == (2, True, "mine")
    assert not (tmp_path / "cases").exists()
