import json
import subprocess
from pathlib import Path

import msgspec
import torch
import typer

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.run import Run
from hybridcheck.cli.commands import app
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from hybridcheck.schedule.validation import validate
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets.bundled import Bundled

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/block_cache"
OUTSIDE = [EXAMPLE, ROOT / "examples/hybrid_cache", EXAMPLE.parent, ROOT / "tests"]
INPUTS = ROOT / "tests/inputs"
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

TINY_V4 = {
    "page_size": 8,
    "sliding_window": 4,
    "compress_ratios": [2, 8],
    "chunked_prefill_size": 16,
    "device_tokens": 256,
}
REAL_V4 = {"page_size": 256, "sliding_window": 128, "compress_ratios": [4, 128]}
HICACHE = {"host_pages": 16, "hicache_storage_backend": "file", "prefetch_threshold": 8}
COLD_TIERS = [{"evict": "device"}, {"evict": "host"}]


def submit(name, length, stream="A", max_new_tokens=4, **more):
    return {"submit": {"id": name, "prompt": [[stream, length]], "max_new_tokens": max_new_tokens, **more}}


def make_case(*steps, **config):
    return _case("linear_full", TINY | config, steps)


def make_full_case(*steps, **config):
    return _case("full", {"page_size": 4, "device_tokens": 256} | config, steps)


def make_v4_case(*steps, **config):
    return _case("deepseek_v4", TINY_V4 | config, steps)


def make_window_case(*steps, family="window_full", **config):
    return _case(family, {"page_size": 4, "sliding_window": 4, "device_tokens": 256} | config, steps)


def make_mla_case(*steps, **config):
    return _case("mla", {"page_size": 4, "device_tokens": 64} | HICACHE | config, steps)


def _case(family, config, steps):
    case = msgspec.convert({"format": 1, "family": family, "config": config, "steps": steps}, Case)
    validate(case)
    return case


def bundled_case(name):
    [file] = load_cases((ROOT / "cases").rglob(f"{name}.yaml"))
    return file.case


def check(case, model="witness", mode="normal", target=None, uses_policy=True):
    [result] = SingleTarget(target or Bundled(), uses_policy).check(case, model, (mode,))
    return result


def signatures(case, model="witness", mode="normal", target=None):
    return [finding.signature for finding in check(case, model, mode, target).findings]


def play(case, model="witness", mode="normal", target=None):
    oracle = Oracle(case, model)
    plan = oracle.plan(mode)
    return Run(case, plan, oracle, (target or Bundled()).run(plan))


def read_report(path="r.json"):
    report = json.loads(Path(path).read_text())
    return report | {"signatures": [finding["signature"] for finding in report["findings"]]}


def commands():
    """By the words that follow `hybridcheck`."""
    found = dict(typer.main.get_command(app).commands)
    return found | {f"driver {name}": command for name, command in found["driver"].commands.items()}


def events_of(run, kind):
    return [event for _, event in run.events if isinstance(event, kind)]


def flip(words, bit):
    """Flips one bit of a tensor of words, which may be a view."""
    index, rest = [], bit // 32
    for size in words.shape:
        rest, position = divmod(rest, size)
        index.append(position)
    words[tuple(index)] ^= (1 << bit % 32) - (1 << 32) * (bit % 32 == 31)


def wrap(monkeypatch, owner, name, replacement):
    """Replaces a method by `replacement(original, self, ...)`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: replacement(original, *arguments))


def commit_all(folder, message, branch=None):
    switch = [["switch", "-qc", branch]] if branch else []
    commit = ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm", message]
    for arguments in (["-c", "init.defaultBranch=main", "init", "-q"], *switch, ["add", "-A"], commit):
        subprocess.run(["git", "-C", folder, *arguments], check=True)
