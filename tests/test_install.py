"""What a user gets who has no checkout: the wheel, and `init`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from hybridcheck.targets.bundled import Bundled
from support import ROOT, read_report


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
    assert f"{len(list(ROOT.glob('cases/*/*'))) - 5} schedules" in done.stdout
    assert "Skipped 5 cases: needs tp (3); needs dp (2)." in done.stdout
    assert (site / "hybridcheck/targets/lightllm/names.toml").is_file()
    assert (empty / "report.html").is_file()


@pytest.mark.parametrize("target", ["bundled", "block_adapter:BlockAdapter"])
def test_init_gives_a_case_that_passes_and_a_workflow_that_runs_it(cli, in_process, target):
    assert cli("init", "my repo", "--target", target)[0] == 0
    assert cli("verify", "my repo/cases", "--target", target, "--json", "r.json")[0] == 0
    tiers = [bool(read_report()["paths"].get(path)) for path in ("device hit", "host restore", "disk restore")]
    assert tiers == [True, *[target == "bundled"] * 2]
    workflow = yaml.safe_load(Path("my repo/.github/workflows/hybridcheck.yml").read_text())
    assert workflow["env"] == {"TARGET": target, "SOURCE": ""}


def test_the_workflow_needs_nothing_that_a_fork_lacks(cli):
    source = "git+https://example.org/hybridcheck@abc123"
    assert cli("init", "--source", source)[0] == 0
    text = Path(".github/workflows/hybridcheck.yml").read_text()
    assert (yaml.safe_load(text)["env"]["SOURCE"], "${{" in text) == (source, False)


@pytest.mark.parametrize("source", ["git+https://me:secret@example.org/a", "https://secret@example.org", "${{ a }}"])
def test_a_source_that_should_not_be_committed_is_refused(cli, tmp_path, source):
    status, output = cli("init", "--source", source)
    assert (status, "secret" in output, list(tmp_path.iterdir())) == (2, False, [])


def test_the_workflow_has_a_checkout_by_its_place_in_the_repository(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hybridcheck.commands.init.open_target", lambda *arguments: Bundled())
    status, output = cli("init", "--target", f"lightllm:{tmp_path}/server", "--python", "python3")
    workflow = yaml.safe_load(Path(".github/workflows/hybridcheck.yml").read_text())
    assert (status, workflow["env"]["TARGET"], "does not use --python" in output) == (0, "lightllm:server", True)


def test_an_engines_checkout_gets_a_workflow_around_check_with_its_history(cli, monkeypatch):
    monkeypatch.setattr("hybridcheck.commands.init.open_target", lambda *arguments: Bundled())
    Path("lightllm/server").mkdir(parents=True)
    assert cli("init")[0] == 0
    workflow = yaml.safe_load(Path(".github/workflows/hybridcheck.yml").read_text())
    steps = workflow["jobs"]["verify"]["steps"]
    assert (workflow["env"]["TARGET"], steps[0]["with"]) == ("lightllm:.", {"fetch-depth": 0})
    assert [step["run"].split()[1] for step in steps if "run" in step] == ["install", "check", "check"]


def test_no_workflow_uses_an_action_that_needs_node_20():
    first = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "cache": 5}
    paths = [*ROOT.glob(".github/workflows/*"), *ROOT.glob("harness/**/workflow.yml.j2")]
    uses = [found for path in paths for found in re.findall(r"actions/([\w-]+)@v(\d+)", path.read_text())]
    assert {name for name, _ in uses} == set(first)
    assert [name for name, version in uses if int(version) < first[name]] == []


def test_the_first_case_fails_a_cache_that_never_hits(cli, in_process):
    assert cli("init", "--target", "outside_caches:Forgetful")[0] == 0
    assert cli("verify", "cases", "--target", "outside_caches:Forgetful")[0] == 1


def test_init_overwrites_nothing(cli, tmp_path):
    (mine := tmp_path / "golden/first.json").parent.mkdir()
    mine.write_text("mine")
    status, output = cli("init")
    assert (status, "already there" in output, mine.read_text()) == (2, True, "mine")
    assert not (tmp_path / "cases").exists()
