"""The user's git repository, which is only read."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from hybridcheck.core.errors import UsageError

DEFAULT_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "upstream/HEAD", "main", "master")
BUILT = (".so", ".py")  # what a build leaves among the sources. The base is not built, and borrows these
GITLINK = "160000 "  # the mode of a submodule


def git(folder: Path, *arguments: str, allowed: tuple[int, ...] = (0,), index: Path | None = None) -> str:
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", "--no-optional-locks", *arguments]
    environment = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape", env=environment)
    except OSError as error:
        raise UsageError(f"git cannot be run ({error.strerror}); install it") from None
    if done.returncode not in allowed:
        raise UsageError(f"`git {' '.join(arguments)}` failed in {folder}: {' '.join(done.stderr.split())}")
    return done.stdout.strip("\n")


def top_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel"))


def merge_base(top: Path, revision: str | None) -> str:
    for name in [revision] if revision else DEFAULT_BRANCHES:
        with suppress(UsageError):
            commit = git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
            break
    else:
        problem = f"there is no commit {revision}" if revision else "there is no origin/HEAD, main or master"
        raise UsageError(f"{problem} in {top}; fetch the branch that you merge into, and name it with --base")
    if not (base := git(top, "merge-base", commit, "HEAD", allowed=(0, 1))):
        raise UsageError(f"HEAD and {name} have no commit in common here; in CI, check out with fetch-depth: 0")
    return base


def unpack(top: Path, commit: str, scratch: Path) -> Path:
    """Through an index of our own. A worktree would be entered in the repository, and an archive may omit files."""
    _unpack(top, commit, scratch / "base", scratch / "index")
    return scratch / "base"


def _unpack(top: Path, commit: str, copy: Path, index: Path) -> None:
    git(top, "read-tree", commit, index=index)
    git(top, "checkout-index", "--all", f"--prefix={copy}/", index=index)
    for path, recorded in _submodules(top, commit).items():
        if recorded:
            _unpack(top / path, recorded, copy / path, index)
    for name in _listed(git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")):
        with suppress(FileExistsError, FileNotFoundError):
            if name.endswith(BUILT):
                (copy / name).symlink_to(top / name)


def files_of(top: Path) -> set[str]:
    """Those of the working tree, committed or not, that git does not ignore."""
    own = _listed(git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard"))
    return own | {f"{path}/{name}" for path in _submodules(top) for name in files_of(top / path)}


def changed_files(top: Path, commit: str) -> list[str]:
    tracked = git(top, "-c", "diff.autoRefreshIndex=false", "diff", "-z", "--numstat", "--no-renames", commit, "--")
    counts = (line.split("\t", 2) for line in _listed(tracked))
    untracked = _listed(git(top, "ls-files", "-z", "--others", "--exclude-standard"))
    changed = {path for *lines, path in counts if lines != ["0", "0"]} | untracked
    for path, recorded in _submodules(top, commit).items():
        inner = changed_files(top / path, recorded) if recorded else files_of(top / path)
        changed = (changed - {path}) | {f"{path}/{name}" for name in inner}
    return sorted(changed)


def moved(path: str | Path, top: Path, copy: Path) -> Path:
    """Where a path inside the repository is in a copy of it. Any other stays."""
    real = Path(path).expanduser().resolve()
    return copy / real.relative_to(top) if real.is_relative_to(top) else real


def _submodules(top: Path, commit: str | None = None) -> dict[str, str | None]:
    """Those that are checked out, each with what the commit records for it."""

    def links(*command: str) -> dict[str, list[str]]:
        entries = (line.partition("\t") for line in _listed(git(top, *command)) if line.startswith(GITLINK))
        return {path: fields.split() for fields, _, path in entries}

    paths = [path for path in links("ls-files", "-z", "--stage") if (top / path / ".git").exists()]
    recorded = links("ls-tree", "-z", "-r", commit) if paths and commit else {}
    return {path: recorded[path][2] if path in recorded else None for path in paths}


def _listed(output: str) -> set[str]:
    return set(filter(None, output.split("\0")))
