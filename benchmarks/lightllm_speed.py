"""A search of LightLLM beside the same by release 994d217: python benchmarks/lightllm_speed.py CHECKOUT."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT, RELEASE, SEEDS = Path(__file__).resolve().parents[1], "994d217", (1, 2, 3)
RELEASED_FEATURES = ["mtp_step=0", "enable_disk_cache=false", "tp=1", "decode_tp=1", "dp=1"]


def start(tree, checkout, seed, settings):
    folder = Path(tempfile.mkdtemp())
    paths = os.pathsep.join(str(tree / name) for name in ("harness", "reference", "engine", "kernels"))
    command = [sys.executable, "-m", "hybridcheck", "fuzz", "--target", f"lightllm:{checkout}", "--seed", str(seed)]
    command += ["--budget", "60s", "--known", ROOT / "examples/lightllm_known.yaml", "--json", "report.json"]
    command += [word for setting in settings for word in ("--set", setting)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return folder, subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, **quiet)


def totals(folder, process):
    """Requests, their prompt tokens, and the CPU seconds of all of its processes, start-up included."""
    usage, stats = os.wait4(process.pid, 0)[2], json.loads((folder / "report.json").read_text())["stats"]
    return stats["requests"], stats["prompt_tokens"], usage.ru_utime + usage.ru_stime


def compare(released, checkout, title, settings):
    """Both run at once, since a machine's speed drifts from one minute to the next."""
    pairs = []
    for seed in SEEDS:
        runs = start(released, checkout, seed, []), start(ROOT, checkout, seed, settings)
        pairs.append([totals(*run) for run in runs])
    rates = []
    for side in zip(*pairs, strict=True):
        requests, tokens, seconds = map(sum, zip(*side, strict=True))
        rates.append((requests / seconds, tokens / requests))
    (old, old_size), (new, new_size) = rates
    print(f"LightLLM, {title}: {new:.0f} requests a CPU second against {old:.0f}, {new / old:.1f} times", end="; ")
    print(f"{new_size:.0f} tokens in against {old_size:.0f}")


def main(checkout):
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir, released = folder, Path(folder)
        archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
        needs = tomllib.loads((released / "pyproject.toml").read_text())["project"]["optional-dependencies"]["lightllm"]
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *needs], check=True)
        compare(released, checkout, "that release's features", RELEASED_FEATURES)
        compare(released, checkout, "all features", [])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
