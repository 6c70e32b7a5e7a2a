"""The commit axis: `git bisect` in a temporary worktree, so that the user's own tree is never touched."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from hybridcheck.changes.repository import git, moved, top_of
from hybridcheck.checks.checked import EXAMINED
from hybridcheck.core.errors import UsageError
from hybridcheck.core.processes import Guard
from hybridcheck.subjects.diagnosis import History
from hybridcheck.targets.project import FILE_NAME
from hybridcheck.targets.spec import TargetSpec

NO_TOKENS = f"no token was examined: {EXAMINED['tokens']}"


class Worktree:
    def __init__(self, repository: Path, folder: Path, target: TargetSpec, arguments: list[str]) -> None:
        self.repository, self.folder, self._target, self._arguments = repository, folder, target, arguments

    def git(self, *arguments: str) -> str:
        return git(self.folder, *arguments)

    def signatures(self) -> list[str] | str:
        """Of the case at the commit that is checked out, or why it could not run."""
        spec = self._target
        target = str(replace(spec, argument=str(self._moved(spec.checkout))) if spec.checkout else spec)
        # A commit from before the project file may already have a name that it lists.
        project = (spec.checkout or Path()) / FILE_NAME
        if project.exists() and (copy := self._moved(project)).parent.is_dir() and not copy.exists():
            shutil.copyfile(project, copy)
        # All that is imported from the repository must come from the worktree.
        inside = [self._moved(entry) for entry in sys.path if self._moved(entry) != Path(entry).resolve()]
        outside = [str(self._moved(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        if spec.kind.package_folder:
            inside.append(self.folder / spec.kind.package_folder)
        imports = [str(entry) for entry in inside if entry.exists()]
        report, here = self.folder.with_name("report.json"), self._moved(".")
        report.unlink(missing_ok=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(imports + outside), "PYTHONDONTWRITEBYTECODE": "1"}
        environment.pop("GITHUB_STEP_SUMMARY", None)
        arguments = ["verify", *self._arguments, "--target", target, "--json", str(report)]
        status, output, errors = _hybridcheck(arguments, here if here.is_dir() else self.folder, environment)
        document = json.loads(report.read_text()) if report.exists() else {}
        # A case whose requests are all aborted is no pass, and still tells a commit with a finding from one without.
        is_tokenless = status == 3 and document.get("inconclusive") == [NO_TOKENS]
        if not (status in (0, 1) or is_tokenless) or not document:
            lines = (errors or output).strip().splitlines()
            return "".join(lines[-1:] if errors else lines[:1]).removeprefix("error: ")
        return [finding["signature"] for finding in document["findings"]]

    def _moved(self, path: str | Path) -> Path:
        return moved(path, self.repository, self.folder)


def _hybridcheck(arguments: list[str], folder: Path, environment: dict[str, str]) -> tuple[int, str, str]:
    """`subprocess.run` would end it with SIGKILL, which leaves its target and its scratch folder behind."""
    command, pipe = [sys.executable, "-m", "hybridcheck", *arguments], subprocess.PIPE
    with closing(Guard()) as guard:
        process = guard.start(command, cwd=folder, env=environment, stdout=pipe, stderr=pipe, text=True)
        try:
            output, errors = process.communicate()
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    return process.returncode, output, errors


def search_history(
    span: str, target: TargetSpec, arguments: list[str], signature: str | None, show: Callable[[str], None]
) -> History:
    """`arguments` make `verify` run the case. Either end may fail, so this finds a fix as well as a regression."""
    repository = top_of(target.checkout or Path())
    old, new = _ends(repository, span)
    with _worktree(repository, old) as folder:
        tree = Worktree(repository, folder, target, arguments)
        at_old, at_new = (_run_end(tree, commit, show) for commit in (old, new))
        changed = [name for name in (*at_new, *at_old) if (name in at_old) != (name in at_new)]
        if not changed:
            alike = f"fails alike ({', '.join(at_old)})" if at_old else "passes"
            raise UsageError(f"the case {alike} at both ends of {span}; name one commit that fails and one that passes")
        signature = signature if signature in changed else changed[0]
        history = History(signature, is_fix=signature in at_old)
        history.tried = {old: "fails", new: "passes"} if history.is_fix else {old: "passes", new: "fails"}
        _narrow(tree, history, old, new, at_new if history.is_fix else at_old, show)
        # The newest commit that is known to be on the new side, and those before it that are on neither.
        bounds = tree.git("for-each-ref", "--format=^%(objectname)", "refs/bisect/old-*").split()
        history.suspects = tree.git("log", "--abbrev=9", "--format=%h %s", "refs/bisect/new", *bounds).splitlines()
    return history


def _narrow(
    tree: Worktree, history: History, old: str, new: str, usual: list[str], show: Callable[[str], None]
) -> None:
    """`usual` are the findings that the passing end has too."""
    tree.git("bisect", "start", "--no-checkout", "--term-old=old", "--term-new=new", new, old, "--")
    while (commit := tree.git("rev-parse", "--verify", "--quiet", "BISECT_HEAD")) not in history.tried:
        show(f"running {commit[:9]}, after {len(history.tried)} others")
        tree.git("checkout", "--force", "--detach", commit)
        found = tree.signatures()
        if isinstance(found, str):
            outcome = found
        elif history.signature in found:
            outcome = "fails"
        else:
            outcome = next((f"it fails in another way ({name})" for name in found if name not in usual), "passes")
        history.tried[commit] = outcome
        terms = {"fails": "old", "passes": "new"} if history.is_fix else {"fails": "new", "passes": "old"}
        term = terms.get(outcome, "skip")
        git(tree.folder, "bisect", term, commit, allowed=(0, 2))  # 2: only skipped commits are left


def _run_end(tree: Worktree, commit: str, show: Callable[[str], None]) -> list[str]:
    show(f"running {commit[:9]}")
    tree.git("checkout", "--force", "--detach", commit)
    if isinstance(found := tree.signatures(), str):
        raise UsageError(f"the case cannot run at {commit[:9]}: {found}")
    return found


def _ends(repository: Path, span: str) -> tuple[str, str]:
    """The older one first."""
    first, _, second = span.partition("..")
    if not first or not second or second.startswith("."):
        raise UsageError(f"--git {span} is not a range; write GOOD..BAD, such as v1.0..HEAD")
    a, b = (
        git(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}") for name in (first, second)
    )
    if (base := git(repository, "merge-base", a, b)) not in (a, b):
        raise UsageError(f"neither end of {span} comes from the other; use their merge base, {base[:9]}, as one end")
    return (a, b) if base == a else (b, a)


@contextmanager
def _worktree(repository: Path, commit: str) -> Iterator[Path]:
    with closing(Guard()) as guard:
        folder = guard.folder.resolve() / "tree"
        git(repository, "worktree", "add", "--detach", str(folder), commit)
        try:
            yield folder
        finally:
            git(repository, "worktree", "remove", "--force", str(folder))
