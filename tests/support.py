from pathlib import Path

import msgspec
import torch

from hybridcheck.case import Case
from hybridcheck.case_files import load_cases, validate
from hybridcheck.checker import Checker
from hybridcheck.oracle import Oracle
from hybridcheck.run import Run
from hybridcheck.targets.bundled import Bundled
from hybridcheck.trace import Plan

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/block_cache"
DEVICE, KERNELS = ("cuda", "triton") if torch.cuda.is_available() else ("cpu", "interpreted")

# Pages of 4 tokens, big pages of 16.
TINY = {
    "linear_att_hash_page_size": 4,
    "linear_att_page_block_num": 4,
    "chunked_prefill_size": 10,
    "device_tokens": 128,
}
HOST = {"host_pages": 8, "cpu_cache_min_load_tokens": 1, "cpu_cache_min_prompt_tokens": 0}
DISK = HOST | {"enable_disk_cache": True, "disk_cache_prompt_limit_length": 0}


def submit(name, length, stream="A", max_new_tokens=4, **more):
    return {"submit": {"id": name, "prompt": [[stream, length]], "max_new_tokens": max_new_tokens, **more}}


def make_case(*steps, **config):
    case = msgspec.convert({"format": 1, "family": "linear_full", "config": TINY | config, "steps": steps}, Case)
    validate(case)
    return case


def bundled_case(name):
    [file] = load_cases((ROOT / "cases").rglob(f"{name}.yaml"))
    return file.case


def check(case, model="witness", mode="normal", target=None):
    [result] = Checker(target or Bundled()).check(case, model, (mode,))
    return result


def signatures(case, model="witness", mode="normal", target=None):
    return [finding.signature for finding in check(case, model, mode, target).findings]


def play(case, model="witness", mode="normal", target=None):
    oracle = Oracle(case, model)
    plan = Plan(oracle.config, model, mode, case.steps, oracle.requests)
    return Run(case, plan, oracle, (target or Bundled()).run(plan))


def events_of(run, kind):
    return [event for _, event in run.events if isinstance(event, kind)]


def wrap(monkeypatch, owner, name, replacement):
    """Replaces a method by `replacement(original, self, ...)`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: replacement(original, *arguments))
