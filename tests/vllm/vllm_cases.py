"""What the tests of vLLM's engine share."""

import os

import msgspec
import pytest

from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from support import ROOT, check, play

PYTHON = os.environ.get("VLLM_PYTHON", "")
MARKS = [pytest.mark.vllm, pytest.mark.skipif(not PYTHON, reason="run `make test-vllm`")]
shared = pytest.mark.xdist_group("vllm")

KNOWN = ROOT / "examples/vllm_known.yaml"
SIZES = {"block_size": 8, "device_tokens": 1024}


def make(family, *steps, **config):
    case = {"format": 1, "family": family, "policy": "vllm", "config": SIZES | config, "steps": steps}
    return msgspec.convert(case, Case)


def finding(name, **config):
    [file] = load_cases([ROOT / f"findings/vllm/{name}.yaml"], config)
    return file.case


def sound_run(case, target, mode="normal"):
    result = check(case, mode=mode, target=target)
    assert (result.findings, result.missing_evidence) == ([], set())
    return play(case, mode=mode, target=target)
