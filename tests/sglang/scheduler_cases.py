"""What the tests of SGLang's scheduler share."""

import os

import msgspec
import pytest

from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from support import ROOT

PYTHON = os.environ.get("SGLANG_PYTHON", "")
MARKS = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]
shared = pytest.mark.xdist_group("scheduler")

KNOWN = ROOT / "examples/sglang_scheduler_known.yaml"
TIERS = {
    "page_size": 8,
    "device_tokens": 256,
    "host_pages": 64,
    "hicache_storage_backend": "file",
    "prefetch_threshold": 8,
}
NO_DECODE_CACHE = {"disaggregation_decode_enable_radix_cache": False}  # where restored states meet a known defect
MAMBA = {"page_size": 8, "mamba_chunk_size": 4, "mamba_track_interval": 8}


def make(family, *steps, **config):
    return msgspec.convert({"format": 1, "family": family, "policy": "sglang", "config": config, "steps": steps}, Case)


def finding(name):
    [file] = load_cases([ROOT / f"findings/sglang_scheduler/{name}.yaml"])
    return file.case


ONCE = {"max_new_tokens": 1}
