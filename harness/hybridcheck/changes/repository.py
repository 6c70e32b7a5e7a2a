"""The user's git repository, which is only read."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from hybridcheck.core.errors import UsageError

# A fork's `origin` may already have the change, so the project that it is a fork of comes first.
DEFAULT_BRANCHES = (
    *(f"{remote}/{branch}" for remote in ("upstream", "origin") for branch in ("HEAD", "main", "master")),
    *("main", "master"),
)
BUILT = (".so", ".py")  # what a build leaves among the sources. A base that is not built borrows these
GITLINK = "160000 "  # the mode of a submodule


def git(
    folder: Path, *arguments: str, allowed: tuple[int, ...] = (0,), scratch: Path | None = None, text: str = ""
) -> str:
    """With `scratch`, git keeps its index there, and all that a partial clone has to fetch."""
    settings: tuple[str, ...] = (
        f"core.hooksPath={os.devnull}",
        "core.fsmonitor=false",
        "gc.auto=0",
        "maintenance.auto=false",
    )
    environment = dict(os.environ)
    if scratch:
        settings += ("core.splitIndex=false", "core.sparseCheckout=false", "core.ignoreStat=false")
        environment |= {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_OBJECT_DIRECTORY": str(scratch / "objects")}
    options = [word for setting in settings for word in ("-c", setting)]
    command = ["git", "-C", str(folder), *options, "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, errors="surrogateescape", env=environment
        )
    except OSError as error:
        raise UsageError(f"git cannot be run ({error.strerror}); install it") from None
    if done.returncode not in allowed:
        raise UsageError(f"`git {' '.join(arguments)}` failed in {folder}: {' '.join(done.stderr.split())}")
    return done.stdout.strip("\n")


def top_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel"))


def commit_of(top: Path, name: str) -> str:
    """Empty if there is none."""
    return git(top, "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}", allowed=(0, 1))


def merge_base(top: Path, revision: str | None) -> str:
    """In the middle of a merge, that of the commit which the merge will make."""
    if git(top, "ls-files", "--unmerged"):
        raise UsageError(f"{top} has a merge conflict; resolve it first")
    for name in [revision] if revision else DEFAULT_BRANCHES:
        if commit := commit_of(top, name):
            break
    else:
        problem = f"there is no commit {revision}" if revision else "there is no origin/HEAD, main or master"
        raise UsageError(f"{problem} in {top}; fetch the branch that you merge into, and name it with --base")
    heads = filter(None, ["HEAD", commit_of(top, "MERGE_HEAD")])
    if not (base := git(top, "merge-base", commit, *heads, allowed=(0, 1))):
        raise UsageError(f"HEAD and {name} have no commit in common here; in CI, check out with fetch-depth: 0")
    return base


class Snapshot:
    """A commit in an index of our own, which trusts none of the flags and times in the user's."""

    def __init__(self, top: Path, commit: str, scratch: Path) -> None:
        self._top, self._commit, self._scratch = top, commit, scratch
        (scratch / "objects/info").mkdir(parents=True)
        objects = top / git(top, "rev-parse", "--git-path", "objects")
        (scratch / "objects/info/alternates").write_bytes(bytes(objects.resolve()) + b"\n")
        self._git("read-tree", commit)
        flagged = _listed(git(top, "ls-files", "-z", "-t"))
        sparse = [line[2:] for line in flagged if line.startswith("S ") and not (top / line[2:]).exists()]
        self._git("update-index", "-z", "--force-remove", "--stdin", text="\0".join(sparse))
        self._submodules = {
            path: Snapshot(top / path, recorded, scratch / str(number)) if recorded else None
            for number, (path, recorded) in enumerate(_submodules(top, commit).items())
        }

    def changed_files(self) -> list[str]:
        """Those whose contents or modes differ in the working tree, and those that only one of the two has."""
        self._git("update-index", "-q", "--refresh", allowed=(0, 1))
        changed = _listed(self._git("diff-files", "-z", "--name-only"))
        new = files_of(self._top) - _listed(git(self._top, "ls-tree", "-z", "-r", "--name-only", self._commit))
        changed |= {path for path in new if os.path.lexists(self._top / path)}
        for path, inner in self._submodules.items():
            changed = {each for each in changed if not f"{each}/".startswith(f"{path}/")}
            changed |= {f"{path}/{name}" for name in (inner.changed_files() if inner else files_of(self._top / path))}
        return sorted(changed)

    def unpack(self, copy: Path, borrows_builds: bool = True) -> None:
        """A worktree would be entered in the repository, and an archive may omit files."""
        # This has a partial clone fetch all that it lacks at once, where a checkout would ask for each file.
        self._git("diff", "--numstat", "--no-renames", "--no-ext-diff", "--no-textconv", "--ignore-submodules")
        self._git("checkout-index", "--all", f"--prefix={copy}/")
        for path, inner in self._submodules.items():
            if inner:
                inner.unpack(copy / path, borrows_builds)
        if not borrows_builds:  # a build would write through the links, into the user's tree
            return
        ignored = git(self._top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for name in _listed(ignored):
            with suppress(FileExistsError, FileNotFoundError):
                if name.endswith(BUILT):
                    (copy / name).symlink_to(self._top / name)

    def _git(self, *arguments: str, allowed: tuple[int, ...] = (0,), text: str = "") -> str:
        return git(self._top, *arguments, allowed=allowed, scratch=self._scratch, text=text)


def files_of(top: Path) -> set[str]:
    """Those of the working tree, committed or not, that git does not ignore."""
    own = _listed(git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard"))
    return own | {f"{path}/{name}" for path in _submodules(top) for name in files_of(top / path)}


def untracked_files(top: Path) -> set[str]:
    return _listed(git(top, "ls-files", "-z", "--others", "--exclude-standard"))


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
