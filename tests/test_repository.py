"""Reading the user's git repository."""

import os
import subprocess
from itertools import count

import pytest

from hybridcheck.changes.repository import Snapshot, commit_of, git, merge_base
from hybridcheck.core.errors import UsageError
from support import commit_all


@pytest.fixture
def top(tmp_path):
    (top := tmp_path / "top").mkdir()
    for name in ("pool.py", "other.py"):
        (top / name).write_text("old\n")
    (top / "empty.py").touch()
    (top / ".gitignore").write_text("*.so\n*.log\n")
    commit_all(top, "start")
    return top


@pytest.fixture
def snapshot(tmp_path):
    numbers = count()
    return lambda top, commit="HEAD": Snapshot(top, commit, tmp_path / f"scratch {next(numbers)}")


def test_changed_files_are_those_whose_contents_differ(top, snapshot):
    (top / "empty.py").unlink(), (top / "new empty.py").touch()
    for name in ("pool.py", "a\tnew file.py", "run.log", os.fsdecode(b"caf\xe9.md")):
        (top / name).write_text("other\n")
    assert snapshot(top).changed_files() == ["a\tnew file.py", "caf\udce9.md", "empty.py", "new empty.py", "pool.py"]


@pytest.mark.parametrize(("keeps_modes", "changed"), [("true", ["other.py"]), ("false", [])])
def test_so_is_one_with_another_mode_where_the_repository_keeps_modes(top, snapshot, keeps_modes, changed):
    git(top, "config", "core.fileMode", keeps_modes)
    (top / "other.py").chmod(0o755)
    assert snapshot(top).changed_files() == changed


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_no_flag_in_the_index_hides_a_change(top, snapshot, flag):
    git(top, "update-index", flag, "pool.py")
    (top / "pool.py").write_text("new\n")
    assert snapshot(top).changed_files() == ["pool.py"]


def test_what_a_sparse_checkout_leaves_out_is_not_deleted(top, snapshot):
    git(top, "sparse-checkout", "set", "--no-cone", "/pool.py")
    assert not (top / "other.py").exists() and snapshot(top).changed_files() == []


def test_the_base_is_the_commits_files_with_what_a_build_left(top, snapshot, tmp_path):
    for name in ("pool.py", "_core.so", "run.log"):
        (top / name).write_text("new\n")
    snapshot(top).unpack(base := tmp_path / "base")
    contents = {path.name: path.read_text() for path in base.iterdir() if path.suffix}
    assert contents == {"pool.py": "old\n", "other.py": "old\n", "empty.py": "", "_core.so": "new\n"}


def test_a_blobless_clone_is_left_as_it_was(top, snapshot, tmp_path):
    for name in ("pool.py", "other.py"):
        (top / name).write_text(f"new {name}\n")
    commit_all(top, "a change")
    git(top, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", "--filter=blob:none", f"file://{top}", "clone")

    def state():
        return {path: path.read_bytes() for path in (tmp_path / "clone/.git").rglob("*") if path.is_file()}

    before, old = state(), snapshot(tmp_path / "clone", "HEAD^")
    assert old.changed_files() == ["other.py", "pool.py"]
    old.unpack(tmp_path / "base")
    assert ((tmp_path / "base/pool.py").read_text(), state()) == ("old\n", before)
    assert len([*tmp_path.glob("scratch*/objects/pack/*.pack")]) == 1


def test_a_submodule_is_part_of_the_tree(top, snapshot, tmp_path):
    (inner := top / "dep").mkdir()
    (inner / "pool.py").write_text("old")
    commit_all(inner, "start"), commit_all(top, "a submodule")
    assert snapshot(top).changed_files() == []
    (inner / "pool.py").write_text("new")
    assert snapshot(top).changed_files() == ["dep/pool.py"]
    commit_all(inner, "a change"), commit_all(top, "a bump")
    old = snapshot(top, "HEAD^")
    assert old.changed_files() == ["dep/pool.py"]
    old.unpack(tmp_path / "base")
    assert (tmp_path / "base/dep/pool.py").read_text() == "old"


def test_a_fork_is_held_to_upstream_although_its_own_main_has_the_change(top):
    start = commit_of(top, "HEAD")
    (top / "pool.py").write_text("new\n")
    commit_all(top, "a change")
    (
        git(top, "update-ref", "refs/remotes/origin/main", "HEAD"),
        git(top, "update-ref", "refs/remotes/upstream/main", start),
    )
    assert merge_base(top, None) == start


@pytest.mark.parametrize("name", ["other.py", "pool.py"])
def test_in_the_middle_of_a_merge_the_base_is_what_is_being_merged(top, name):
    (top / "pool.py").write_text("mine\n")
    commit_all(top, "mine", branch="topic")
    git(top, "switch", "-q", "main")
    (top / name).write_text("theirs\n")
    commit_all(top, "theirs")
    git(top, "switch", "-q", "topic")
    identity = ["-c", "user.name=t", "-c", "user.email=t@localhost"]
    subprocess.run(["git", "-C", top, *identity, "merge", "--no-commit", "--no-ff", "main"], capture_output=True)
    if name == "other.py":
        assert merge_base(top, None) == commit_of(top, "main")
    else:
        with pytest.raises(UsageError, match="has a merge conflict"):
            merge_base(top, None)
