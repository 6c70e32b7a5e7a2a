"""The drivers on whichever releases are the newest today, and which of the findings each of them has."""

import os
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.records import record_file
from hybridcheck.targets import open_target
from support import ROOT, check, read_report

pytestmark = pytest.mark.releases
KNOWN = {"vllm": ROOT / "examples/vllm_known.yaml", "sglang": ROOT / "examples/sglang_scheduler_known.yaml"}
PROJECTS = {"vllm": "vllm", "sglang": "sglang_scheduler"}


def python_of(engine):
    return os.environ[f"{engine.upper()}_PYTHON"]


def newest(engine):
    listing = subprocess.check_output([python_of(engine), "-m", "pip", "index", "versions", engine], text=True)
    return re.search("Available versions: (.*)", listing)[1].split(", ")


def unpacked(engine, version):
    """In the engine's environment, where it is kept for the next run."""
    if not (folder := Path(python_of(engine)).parents[1] / "releases" / version).exists():
        install = ["install", "--quiet", "--no-deps", "--target", folder, f"{engine}=={version}"]
        subprocess.run([python_of(engine), "-m", "pip", *install], check=True)
    return folder


def of(engine, *values):
    """One job has all of an engine's tests, so that no two download the same release."""
    return pytest.param(engine, *values, marks=pytest.mark.xdist_group(engine))


@pytest.mark.parametrize(("engine", "age"), [of(engine, age) for engine in KNOWN for age in range(3)])
def test_the_driver_fits_and_the_release_restores_from_the_host_and_hands_over(cli, engine, age):
    folder, python = unpacked(engine, newest(engine)[age]), python_of(engine)
    status, output = cli("driver", "test", folder, "--python", python)
    assert status == 0, output
    options = ["--target", f"{engine}:{folder}", "--python", python, "--known", KNOWN[engine], "--json", "r.json"]
    status, output = cli("verify", *options)
    report = read_report()
    assert (status, report["signatures"]) == (0, []), output
    assert report["paths"]["host restore"] and report["examined"]["pd_pages"]


@pytest.mark.parametrize(("engine", "age"), [of(engine, age) for engine in KNOWN for age in range(3)])
def test_the_records_say_which_findings_the_release_has(engine, age):
    version, news = newest(engine)[age], []
    with closing(open_target(f"{engine}:{unpacked(engine, version)}", python_of(engine))) as target:
        for record in record_file(PROJECTS[engine]).findings:
            [file] = load_cases([ROOT / "findings" / PROJECTS[engine] / f"{record.name}.yaml"])
            has_run = not target.capabilities.lacks(file.case)
            fails = has_run and bool(check(file.case, mode=file.case.modes[0], target=target).findings)
            if fails and version not in record.releases:
                news.append(f"{version} has {record.name}: add it to `releases`")
            elif not fails and version in record.releases:
                news.append(f"{version} does not show {record.name}, although `releases` lists it")
            elif not (fails or age or record.fixed_in):
                news.append(f"{version} has FIXED {record.name}, or its case no longer applies: set `fixed_in`")
    assert not news, "\n".join([f"findings/{PROJECTS[engine]}.yaml is out of date:", *news])
