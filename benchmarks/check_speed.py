"""How long `check` takes on each engine, beside its baselines: python benchmarks/check_speed.py [--lightllm CLONE]."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from speed import ROOT, baseline_rate

from engines import checkout_of, rewrite
from hybridcheck.changes.mutations import Mutation
from hybridcheck.changes.repository import git
from hybridcheck.core.child_process import environment_for
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import parse_target
from hybridcheck.targets.templates import sharing
from support import bundled_case

BASELINE_REQUESTS = 3000
UNTIL_THE_FIRST_CASE = """
import os, time
from hybridcheck.cli import main
from hybridcheck.commands import check
def stop(*arguments, **keywords):
    os.write(1, b"%f " % time.monotonic())
    raise KeyboardInterrupt
check.verify_case = stop
main()
"""
IMPORT = (
    "import os, sys; from hybridcheck.targets import bytecode, serve; "
    "bytecode.install(); serve.load(sys.argv[1]); os._exit(0)"
)


class Engine(NamedTuple):
    file: str
    line: str  # which every run goes through
    rewrites: tuple[str, str]  # two other ways to write it


ENGINES = {
    "lightllm": Engine(
        "lightllm/server/router/model_infer/infer_batch.py",
        "return self.shm_req.input_len + self.cur_output_len",
        (
            "return self.cur_output_len + self.shm_req.input_len",
            "return 0 + self.cur_output_len + self.shm_req.input_len",
        ),
    ),
    "vllm": Engine(
        "vllm/v1/core/block_pool.py",
        "block.ref_cnt += 1",
        ("block.ref_cnt += 2 - 1", "block.ref_cnt += 3 - 2"),
    ),
    "sglang": Engine(
        "python/sglang/srt/mem_cache/common.py",
        "    req.lock = None",
        ("    req.lock = [None][0]", "    req.lock = [None][-1]"),
    ),
}


def run(top, *arguments):
    """The report's counts, the wall and CPU seconds of all its processes, and the largest one's peak in GB."""
    report, started = top.parent / "report.json", time.monotonic()
    command = [sys.executable, "-m", "hybridcheck", *map(str, arguments), "--json", report]
    process = subprocess.Popen(command, cwd=top, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 0, command
    stats = json.loads(report.read_text())["stats"]
    return stats, time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def import_seconds(target, python):
    """Of the engine over its stand-ins, without which it does not import on a CPU. The first fills the caches."""
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(2):
            started = time.monotonic()
            subprocess.run([python, "-Wignore", "-c", IMPORT, target], env=environment_for(Path(scratch)), check=True)
        return time.monotonic() - started


def first_case_seconds(top, options):
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-c", UNTIL_THE_FIRST_CASE, *options], cwd=top, capture_output=True)
    return float(done.stdout.split()[0]) - started


def mutant_seconds(target, python, path, line, other):
    """What its start and its first run take, beyond a later run."""
    number, text = next(each for each in enumerate(path.read_text().splitlines(), 1) if line in each[1])
    options = ChildOptions(mutation=Mutation(str(path), number, text, text.replace(line, other)))
    with sharing(parse_target(target), python, ChildOptions(always_traces=True)):
        open_target(target, python).close()
        moments = [time.monotonic()]
        with closing(open_target(target, python, options=options)) as mutant:
            for _ in range(2):
                [*SingleTarget(mutant).check(bundled_case("linear_full/any_policy"), "witness", ("normal",))]
                moments.append(time.monotonic())
    return 2 * moments[1] - moments[0] - moments[2]


def measure(name, top, python, baseline):
    engine, target, allowed = ENGINES[name], f"{name}:{top}", BASELINE_REQUESTS / baseline
    path, check = top / engine.file, ["check", "--base", "HEAD", "--python", python]
    plain = import_seconds(target, python)
    mutant = mutant_seconds(target, python, path, engine.line, engine.rewrites[0])
    print(f"{name}: one more mutant {mutant:.2f} s, {mutant / plain:.2f} of an import's {plain:.1f} s")
    rewrite(path, engine.line, engine.rewrites[0])
    stats, first, _, peak_gb = run(top, *check)
    work = f"{stats['cases']} cases and {stats['schedules'] - stats['cases']} schedules"
    print(f"{name}: check {first:.0f} s against {allowed:.0f} s, for {work}; {peak_gb:.1f} GB in the largest process")
    rewrite(path, *engine.rewrites)
    stats, second, cpu_seconds, _ = run(top, *check)
    print(f"{name}: check after another edit {second:.0f} s, {second / first:.2f} of the first")
    rate, size = stats["requests"] / cpu_seconds, stats["prompt_tokens"] / stats["requests"]
    print(f"{name}: in that, {rate:.0f} requests a CPU second, {rate / baseline:.1f} times; {size:.0f} tokens in")
    start = first_case_seconds(top, check)
    print(f"{name}: the first case starts after {start:.1f} s, {start / plain:.1f} imports", flush=True)


def main(names, lightllm):
    print(f"transformers, each request twice: {(baseline := baseline_rate()):.0f} requests/s")
    for name in names:
        python = sys.executable if name == "lightllm" else str(ROOT / f".venv-{name}/bin/python")
        if not (lightllm if name == "lightllm" else shutil.which(python)):
            print(f"{name}: not measured; it needs {'LIGHTLLM_REPO' if name == 'lightllm' else f'`make test-{name}`'}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            top = Path(folder, name).resolve()
            if name == "lightllm":
                git(lightllm, "clone", "--quiet", "--shared", "--no-checkout", ".", str(top))
                git(top, "checkout", "--quiet", "87881ae7")
            else:
                checkout_of(name, python, top, "python" if name == "sglang" else ".")
            measure(name, top, python, baseline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=[*ENGINES])
    parser.add_argument("--lightllm", type=Path, metavar="CLONE")
    given = parser.parse_args()
    main(given.engines, given.lightllm)
