"""What a user gets who has no checkout: the wheel, and `init`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from hybridcheck.commands.init import ALLOW_CHANGE, ALLOW_UNRUN, WORKFLOW
from hybridcheck.targets.project import load_project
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
    assert f"{len(list(ROOT.glob('cases/*/*'))) - 6} schedules" in done.stdout
    assert "Skipped 6 cases: needs tp (3); needs dp (2); needs slow-router (1)." in done.stdout
    assert (site / "hybridcheck/commands/templates/requirements/vllm.txt").is_file()
    assert (site / "hybridcheck/drivers/lightllm/probes/steps.py").is_file()
    assert (empty / "report.html").is_file()


@pytest.mark.parametrize("target", ["bundled", "block_adapter:BlockAdapter"])
def test_init_gives_a_case_that_passes_and_a_workflow_that_runs_it(cli, in_process, target):
    assert cli("init", "my repo", "--target", target)[0] == 0
    assert cli("verify", "my repo/cases", "--target", target, "--json", "r.json")[0] == 0
    tiers = [bool(read_report()["paths"].get(path)) for path in ("device hit", "host restore", "disk restore")]
    assert tiers == [True, *[target == "bundled"] * 2]
    assert steps_of("my repo")[0]["env"].items() >= {"TARGET": target, "SOURCE": ""}.items()


def test_the_workflow_needs_nothing_that_a_fork_lacks(cli):
    source = "git+https://example.org/hybridcheck@abc123"
    assert cli("init", "--source", source)[0] == 0
    text = Path(".github/workflows/hybridcheck.yml").read_text()
    assert (yaml.safe_load(text)["env"]["SOURCE"], "${{" in text) == (source, False)


@pytest.mark.parametrize("source", ["git+https://me:secret@example.org/a", "https://secret@example.org", "${{ a }}"])
def test_a_source_that_should_not_be_committed_is_refused(cli, tmp_path, source):
    status, output = cli("init", "--source", source)
    assert (status, "secret" in output, list(tmp_path.iterdir())) == (2, False, [])


def steps_of(folder="."):
    workflow = yaml.safe_load(Path(folder, WORKFLOW).read_text())
    return workflow, {step.get("name"): step for step in workflow["jobs"]["verify"]["steps"]}


def run_step(name, *labels):
    """As GitHub runs it, with programs that only say what they were given. Returns that, and the step summary."""
    workflow, steps = steps_of()
    Path("bin").mkdir(exist_ok=True)
    for program in map(Path, ("bin/pip", "bin/hybridcheck")):
        program.write_text('#!/bin/sh\necho "$@"\n')
        program.chmod(0o755)
    (summary := Path("summary.md")).write_text("")
    env = workflow["env"] | {"PATH": f"bin:{os.defpath}", "GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": summary}
    for key, expression in steps[name].get("env", {}).items():
        [label] = re.fullmatch(
            r"\${{ contains\(github.event.pull_request.labels.\*.name, '(.*)'\) }}", expression
        ).groups()
        env[key] = str(label in labels).lower()
    assert "${{" not in steps[name]["run"]
    done = subprocess.run(["bash", "-ec", steps[name]["run"]], env=env, capture_output=True, text=True, check=True)
    return done.stdout, summary.read_text()


@pytest.mark.parametrize(
    ("marker", "target", "named"),
    [
        ("server/lightllm/server", "lightllm:{}/server", "lightllm:server"),
        ("vllm/v1", "vllm:scheduler:{}", None),
        ("vllm/v1", "vllm:{}", None),
    ],
)
def test_the_workflow_names_a_checkout_by_its_place_unless_check_recognises_it(cli, tmp_path, marker, target, named):
    Path(marker).mkdir(parents=True)
    assert cli("init", "--target", target.format(tmp_path))[0] == 0
    assert steps_of()[0]["env"].get("TARGET") == named
    assert (f"--target {named} " in run_step("Check")[0]) == bool(named)


@pytest.mark.parametrize(("marker", "package"), [("vllm/v1", "cbor2"), ("python/sglang/srt", "greenlet")])
def test_an_engines_workflow_installs_its_packages_for_a_cpu_and_not_the_engine(cli, marker, package):
    Path(marker).mkdir(parents=True)  # which cannot be imported, as where its packages are not installed
    assert cli("init", "--source", "git+https://example.org/a@b")[0] == 0
    first, *others = run_step("Install")[0].splitlines()
    lists = [Path(word).read_text() for line in others for word in line.split() if word.endswith(".txt")]
    names = {line.partition("==")[0] for text in lists for line in text.splitlines()}
    assert ("/whl/cpu" in first, first.endswith(" torch")) == (True, True)
    assert ({package, "torch", "loguru"} <= names, names & {"vllm", "sglang"}) == (True, set())


def test_labels_allow_a_change_or_lines_that_cannot_run_and_the_summary_says_so(cli):
    Path("lightllm/server").mkdir(parents=True)
    assert cli("init")[0] == 0
    workflow, _ = steps_of()
    assert {"labeled", "unlabeled", "synchronize"} <= {*workflow[True]["pull_request"]["types"]}  # YAML's `on`
    assert workflow["jobs"]["verify"]["steps"][0]["with"]["fetch-depth"] == 0
    assert load_project(Path()).cases == ["cases"]
    options = {ALLOW_CHANGE: "--allow-change", ALLOW_UNRUN: "--min-changed 0"}
    for labels in ([], [ALLOW_CHANGE], [ALLOW_UNRUN, "bug"], [*options]):
        command, summary = run_step("Check", *labels)
        assert command.startswith("check --base origin/main ")
        for label, option in options.items():
            assert (option in command, label in summary) == (label in labels, label in labels)


def test_init_keeps_a_project_file_and_claims_no_other_tools_cases(cli):
    for folder in ("lightllm/server", "cases"):
        Path(folder).mkdir(parents=True)
    Path("cases/theirs.json").write_text("[]")
    Path("hybridcheck.yaml").write_text("format: 1\n")
    status, output = cli("init")
    assert (status, "Add `cases: [cases/first.yaml]`" in output) == (0, True)
    assert Path("hybridcheck.yaml").read_text() == "format: 1\n"


def test_no_workflow_uses_an_action_that_needs_node_20():
    first = {"cache": 5, "checkout": 5, "setup-python": 6, "upload-artifact": 6}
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
