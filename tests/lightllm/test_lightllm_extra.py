"""The `lightllm` extra is enough. The development environment has more, which would hide a package that it lacks."""

import site
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import ROOT


def brought_by(requirements):
    found, pending = {}, [(Requirement(text), {""}) for text in requirements]
    while pending:
        wanted, extras = pending.pop()
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and str(wanted) not in found:
            found[str(wanted)] = package = distribution(wanted.name)
            pending += [(Requirement(text), {"", *wanted.extras}) for text in package.requires or ()]
    return found.values()


@pytest.fixture
def python(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = brought_by(project["dependencies"] + project["optional-dependencies"]["lightllm"])
    venv.create(folder := tmp_path / "venv", symlinks=True)
    [own], installed = folder.glob("lib/*/site-packages"), Path(site.getsitepackages()[0])
    for name in {file.parts[0] for package in (*packages, distribution("hybridcheck")) for file in package.files}:
        if name != "..":
            (own / name).symlink_to(installed / name)
    return folder / "bin/python"


def test_a_checkout_runs_and_serves_with_nothing_else_installed(cli, unpack, python):
    target = f"lightllm:{unpack()}"
    status, output = cli(
        "verify", ROOT / "cases/linear_full/checkpoint_refactor.yaml", "--target", target, "--python", python
    )
    assert status == 0, output
    status, output = cli("verify", "--target", target, "--python", python, "--model", "real", "--mode", "normal")
    assert status == 0, output
    status, output = cli("verify", "--launch", f"{python} -m hybridcheck serve {target} --port {{port}}")
    assert status == 0, output
