"""Each speed target beside its baseline, in one run: python benchmarks/speed.py [MOONCAKE_TRACE]."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch

from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights.qwen import qwen_shape
from test_reference_models import tokens, transformers_qwen

FAMILIES = ("linear_full", "deepseek_v4", "mla", "full", "window_full", "linear_window_full")
ROOT = Path(__file__).resolve().parents[1]


def hybridcheck(*arguments):
    """Returns the JSON report, the seconds from start to exit, and the peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, "-m", "hybridcheck", *map(str, arguments), "--json", "report.json"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 0, command
        return json.loads(Path(folder, "report.json").read_text()), time.perf_counter() - started, usage.ru_maxrss / 1e6


def baseline_rate():
    """Requests a second when a tiny transformers Qwen3.5 generates each twice: 40 tokens in, 4 out."""
    model, seconds = transformers_qwen(qwen_shape(LinearFullConfig())), []
    for index in range(60):
        prompt, started = torch.tensor(tokens(40, str(index)))[None], time.perf_counter()
        for _ in range(2):
            model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0)
        seconds.append(time.perf_counter() - started)
    return 1 / statistics.median(seconds)


def search():
    print(f"transformers, each request twice: {(baseline := baseline_rate()):.0f} requests/s")
    for family in FAMILIES:
        report, _, _ = hybridcheck("fuzz", "--family", family, "--seed", 1)
        stats, missed = report["stats"], [path for path, count in report["paths"].items() if not count]
        rate = stats["requests"] / stats["seconds"]
        size = "{:.0f} tokens in, {:.1f} out".format(
            *(stats[f"{end}_tokens"] / stats["requests"] for end in ("prompt", "output"))
        )
        print(f"fuzz {family}: {rate:.0f} requests/s, {rate / baseline:.1f} times; {size}; never ran: {missed}")


def jobs():
    runs = [hybridcheck("fuzz", "--seed", 1, "--budget", "40s", "--jobs", count) for count in (1, 2)]
    one, two = (report["stats"]["requests"] / seconds for report, seconds, _ in runs)
    print(f"--jobs 2: {two:.0f} requests/s against {one:.0f}, {two / one:.2f} times")


def trace(path):
    print(f"trace, first 1,000 requests in both modes: {hybridcheck('trace', path, '--limit', 1000)[1]:.0f} s")
    for limit in (["--limit", 1200], []):
        report, _, peak_gb = hybridcheck("trace", path, "--mode", "normal", *limit)
        stats = report["stats"]
        per_token = 1e6 * stats["seconds"] / stats["prompt_tokens"]
        print(f"trace, {stats['requests']:,} requests in normal mode: {per_token:.2f} µs a token, {peak_gb:.1f} GB")


def start_up():
    def seconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    own, bare = (
        statistics.median(seconds(*words) for _ in range(5))
        for words in (("-m", "hybridcheck", "--help"), ("-c", "import torch"))
    )
    print(f"--help: {own:.2f} s; importing torch alone: {bare:.2f} s")


if __name__ == "__main__":
    start_up(), search(), jobs()
    if sys.argv[1:]:
        trace(Path(sys.argv[1]).resolve())
    else:
        print("trace: not measured; give a Mooncake trace, as in `make bench TRACE=FILE`")
    if torch.cuda.is_available():
        import gpu_speed

        gpu_speed.copies(), gpu_speed.decode()
    else:
        print("GPU: not measured, since there is none")
