"""How soon the ordinary search finds real bugs: python benchmarks/history.py [--seed N] [NAME ...]

It prints a table. `make history` builds the two environments, and this unpacks each release into one of them.
"""

import argparse
import os
import re
import subprocess
import sys
import time
import tomllib
from collections import Counter
from contextlib import ExitStack, closing
from itertools import cycle, groupby
from pathlib import Path
from random import Random

from hybridcheck.commands.failures import save
from hybridcheck.commands.fuzz import Schedules, Search
from hybridcheck.search.loop import Loop
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target

ROOT = Path(__file__).resolve().parents[1]
TARGETS = {"vllm": "vllm", "sglang": "sglang:scheduler"}
LIMIT_SECONDS = 300
TURN_SCHEDULES = 10  # of one family


def opened(package, release):
    venv = ROOT / f".venv-{package}"
    if not (folder := venv / "releases" / release).exists():
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", folder]
        subprocess.run([venv / "bin/pip", "install", *options, f"{package}=={release}"], check=True)
    return closing(open_target(f"{TARGETS[package]}:{folder}", str(venv / "bin/python")))


def cpu_seconds(target):
    """Ours and its process's."""
    ticks = Path(f"/proc/{target._child._process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return time.process_time() + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def shows(bug, result):
    return any(re.fullmatch(bug["signature"], finding.signature) for finding in result.findings)


class Watched(Schedules):
    """It shrinks nothing, since an old release has many other defects."""

    def is_new(self, signature):
        return False

    def run(self, recipe, is_fresh):
        for trial in super().run(recipe, is_fresh):
            self.watch(trial.outcome)
            yield trial


def search(target, seed, watch, is_over):
    """The families take turns."""
    subject, report, random = SingleTarget(target), Report(target.capabilities), Random(seed)
    loops = []
    for family in target.capabilities.families:
        space = Watched(subject, family, Search(seed), Selection(), report)
        space.watch = lambda result: watch(result, report.num_schedules)
        loops.append(Loop(space, random, lambda message: None))
    for loop in cycle(loops):
        if is_over(report.num_schedules):
            break
        last = report.num_schedules + TURN_SCHEDULES
        loop.explore(lambda last=last: report.num_schedules >= last or is_over(report.num_schedules))
    return report.num_schedules


def measure(package, releases, bugs, seed):
    """Each bug's schedules and CPU seconds, and how often as many schedules show it on the fixed release."""
    found, again = {}, Counter()
    with ExitStack() as stack:
        broken, fixed = (stack.enter_context(opened(package, release)) for release in releases)
        started = cpu_seconds(broken)

        def watch(result, num_schedules):
            for bug in (bug for bug in bugs if bug["name"] not in found and shows(bug, result)):
                [other] = SingleTarget(fixed).check(result.case, result.model, (result.mode,))
                if not (shows(bug, other) or other.withheld):
                    found[bug["name"]] = num_schedules, cpu_seconds(broken) - started
                    path = save(result, bug["name"], ROOT / ".hybridcheck/history")
                    print(f"{bug['name']}: {path} ({result.mode})", file=sys.stderr)

        count = search(
            broken, seed, watch, lambda _: len(found) == len(bugs) or cpu_seconds(broken) - started > LIMIT_SECONDS
        )
        search(
            fixed, seed, lambda result, _: again.update(bug["name"] for bug in bugs if shows(bug, result)), count.__le__
        )
    for bug in bugs:
        schedules, seconds = found.get(bug["name"], (f"not in {count}", LIMIT_SECONDS))
        yield bug["name"], bug["what"], *releases, schedules, round(seconds), again[bug["name"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the bugs' names; default: all")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    bugs = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["bug"]
    chosen = [bug for bug in bugs if any(name in bug["name"] for name in arguments.names or [""])]
    print("| Bug | What | Release | Fixed in | Schedules | CPU seconds | Alike on the fix |\n" + "|---" * 7 + "|")
    for (package, releases), own in groupby(chosen, lambda bug: (bug["name"].partition("#")[0], bug["releases"])):
        for row in measure(package, releases, [*own], arguments.seed):
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
