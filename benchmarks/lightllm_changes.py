"""`check` on each commit that touches the cache, against its parent."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from hybridcheck.changes.repository import git
from hybridcheck.targets.scopes import LIGHTLLM_CACHE

COMMITS, AT_ONCE, REPORTS = "8196f35d4^..87881ae7", 2, Path(".hybridcheck/changes").absolute()


def check(folder, commit, *options):
    report, started = REPORTS / f"{commit}{''.join(options)}.json", time.monotonic()
    command = [sys.executable, "-m", "hybridcheck", "check", "--base", "HEAD^", "--json", report, *options]
    with report.with_suffix(".txt").open("w") as log:
        status = subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode
    lines = json.loads(report.read_text())["changed_lines"] if status != 2 else {"ran": 0, "total": 0}
    return status, lines["ran"], lines["total"], time.monotonic() - started


def row(clone, options, commit):
    """One that fails as a refactor is run again as a change that was meant."""
    with tempfile.TemporaryDirectory() as name:
        git(clone, "clone", "--quiet", "--shared", "--no-checkout", ".", name)
        git(folder := Path(name), "checkout", "--quiet", commit)
        runs = [check(folder, commit, *options)]
        runs += [check(folder, commit, *options, "--allow-change")] if runs[0][0] == 1 else []
    (_, ran, total, seconds), statuses = runs[-1], ", then ".join(str(run[0]) for run in runs)
    subject = git(clone, "log", "-1", "--format=%s", commit)
    print(f"| `{commit}` | {subject} | {statuses} | {ran} of {total} | {seconds:.0f} |", flush=True)
    return ran / total if total else None


def main(clone, commits, options):
    REPORTS.mkdir(parents=True, exist_ok=True)
    commits = commits or git(clone, "log", "--reverse", "--format=%h", COMMITS, "--", *LIGHTLLM_CACHE).split()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        shares = [share for share in pool.map(partial(row, clone, options), commits) if share is not None]
    print(f"The median commit has {median(shares):.0%} of its changed lines run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("commits", nargs="*")
    parser.add_argument("--schedules", help="for each check")
    given = parser.parse_args()
    main(given.clone.resolve(), given.commits, ["--schedules", given.schedules] if given.schedules else [])
