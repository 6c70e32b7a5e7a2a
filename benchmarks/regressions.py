"""Takes real fixes out of vLLM and SGLang, and judges each by a default `check`: python benchmarks/regressions.py."""

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from engines import checkout_of  # noqa: E402
from hybridcheck.changes.repository import git  # noqa: E402

OUTCOMES = {0: "passed", 1: "found", 2: "an error", 3: "not verified"}


def load():
    """Every third bug that was collected is set aside. The search must never be tuned on those."""
    bugs = [*map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines())]
    for index, bug in enumerate((bug for bug in bugs if not bug.get("given")), 1):
        bug["is_set_aside"] = index % 3 == 0
    return bugs


def edited(text, edit):
    lines, first, end = text.splitlines(keepends=True), 0, None
    if edit["function"]:
        functions = (
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        )
        [(first, end)] = [(node.lineno - 1, node.end_lineno) for node in functions if node.name == edit["function"]]
    new, count = re.subn(edit["pattern"], edit["replacement"], "".join(lines[first:end]), count=1)
    if not count:
        raise ValueError(f"{edit['file']} has no match for {edit['pattern']}")
    lines[first:end] = [new]
    return "".join(lines)


def bring_back(bug, package):
    for edit in bug["edits"]:
        path = package.parent / edit["file"]
        path.write_text(edited(path.read_text(), edit))


def judge(bug, top, package, python):
    """The outcome, and the report's first line."""
    try:
        bring_back(bug, package)
    except (OSError, ValueError):
        return "not run", f"its edits are for {bug['version']}, and do not fit the installed release"
    # A failure that one bug has saved must not help to find the next.
    with tempfile.TemporaryDirectory() as failures:
        command = [sys.executable, "-m", "hybridcheck", "check", "--base", "HEAD", "--python", python]
        done = subprocess.run([*command, "--failures", failures], cwd=top, capture_output=True, text=True)
    return OUTCOMES[done.returncode], (done.stdout or done.stderr).partition("\n")[0]


def main(bugs):
    totals = Counter()
    for engine in dict.fromkeys(bug["engine"] for bug in bugs):
        python = str(ROOT / f".venv-{engine}/bin/python")
        with tempfile.TemporaryDirectory() as folder:
            top = Path(folder).resolve()
            package = checkout_of(engine, python, top, "python" if engine == "sglang" else ".")
            for bug in (bug for bug in bugs if bug["engine"] == engine):
                outcome, line = judge(bug, top, package, python)
                git(top, "checkout", "--quiet", ".")
                totals[outcome] += 1
                print(f"{bug['id']}: {outcome}. {line}", flush=True)
    print(f"Of {len(bugs)} bugs: {', '.join(f'{count} {outcome}' for outcome, count in totals.most_common())}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", help="default: all that are not set aside")
    parser.add_argument("--set-aside", action="store_true", help="run those that are, for a figure to publish")
    given = parser.parse_args()
    in_set = [bug for bug in load() if bug.get("is_set_aside", False) == given.set_aside]
    if unknown := {*given.ids} - {bug["id"] for bug in in_set}:
        parser.error(f"this set has no bug {min(unknown)}")
    main([bug for bug in in_set if not given.ids or bug["id"] in given.ids])
