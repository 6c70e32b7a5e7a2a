"""Native code: building a copy of a tree with coverage, and reading which of its lines have run."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hybridcheck.changes.marks import Mark
from hybridcheck.core.errors import UsageError
from hybridcheck.core.processes import Guard, ending, last_lines

# A child process is never left to exit, so it must be able to ask for its counts to be written.
COVERAGE = {
    "CFLAGS": "--coverage -fprofile-update=atomic",
    "CXXFLAGS": "--coverage -fprofile-update=atomic",
    "LDFLAGS": "--coverage -Wl,-u,__gcov_dump,-u,__gcov_reset",
}
LOG_LINES = 15


def native_mark(path: str, line: int) -> Mark:
    return Mark(path, "native", (line, 0, line, 0))


def copy_files(top: Path, files: Iterable[str], copy: Path) -> None:
    for path in files:
        if (top / path).is_file() or (top / path).is_symlink():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(top / path, copy / path, follow_symlinks=False)


def build(commands: Mapping[Path, str], python: str, has_coverage: bool, guard: Guard) -> None:
    """Runs each command in its folder, side by side, with that interpreter first on the PATH."""
    environment = dict(os.environ)
    environment["PATH"] = os.pathsep.join(
        [str(Path(shutil.which(python) or python).absolute().parent), *os.get_exec_path()]
    )
    if has_coverage:
        environment |= {name: f"{os.environ.get(name, '')} {flags}" for name, flags in COVERAGE.items()}
    processes = {}
    for number, (folder, command) in enumerate(commands.items()):
        with (log := guard.folder / f"build-{number}.log").open("wb") as output:
            options = {"cwd": folder, "env": environment, "stdout": output, "stderr": subprocess.STDOUT}
            processes[folder] = guard.start(["sh", "-ec", command], **options), log
    for folder, (process, log) in processes.items():
        if status := process.wait():
            side = "the base" if folder.is_relative_to(guard.folder.resolve() / "base") else "your tree"
            message = f"`build` ended with {ending(status)} in {side}; its last lines were:"
            raise UsageError(message, details=last_lines(log, LOG_LINES))


def lines_run(root: Path) -> set[Mark]:
    """A line without code of its own, inside a function, goes with the last one before it that has some."""
    if not (counts := [str(path) for path in root.rglob("*.gcda")]):
        return set()
    try:
        done = subprocess.run(["gcov", "--json-format", "--stdout", *counts], capture_output=True, text=True)
    except OSError as error:
        raise UsageError(f"gcov cannot be run ({error.strerror}); install the one of your compiler") from None
    has_run, functions = defaultdict[str, dict[int, bool]](dict), defaultdict[str, list[Any]](list)
    for unit in map(json.loads, done.stdout.splitlines()):
        for file in unit["files"]:
            place = Path(unit["current_working_directory"], file["file"]).resolve()
            if place.is_relative_to(root):
                functions[path := str(place.relative_to(root))] += file["functions"]
                for line in file["lines"]:
                    number = line["line_number"]
                    has_run[path][number] = has_run[path].get(number, False) or line["count"] > 0
    marks = set()
    for path, own in functions.items():
        for function in own:
            is_running = False
            for number in range(function["start_line"], function["end_line"] + 1):
                is_running = has_run[path].get(number, is_running)
                if is_running:
                    marks.add(native_mark(path, number))
    return marks
