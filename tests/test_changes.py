"""What counts as a changed line, a moved one and a rename."""

import ast
from textwrap import dedent

import pytest

from hybridcheck.changes import repository
from hybridcheck.changes.change import Change, Scope
from hybridcheck.changes.slips import slips_in
from hybridcheck.changes.statements import Module
from support import commit_all

POOL = dedent("""\
    class Pool:
        def __init__(self, size):
            self.free = list(range(size))

        def take(self, count):
            if count > len(self.free):
                return None
            taken = self.free[:count]
            del self.free[:count]
            return taken
    """)
USER = "from pool import Pool\n\n\ndef room(pool):\n    return len(pool.free)\n"
OLD = {"pool.py": POOL, "user.py": USER}


@pytest.fixture
def change(tmp_path):
    def make(new, old=OLD):
        for side, files in (("old", old), ("new", new)):
            for name, text in files.items():
                (tmp_path / side / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / side / name).write_bytes(text.encode())
        paths = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        return Change(tmp_path / "old", Scope(tmp_path / "new", ("*",)), paths, sorted(new), "base")

    return make


def never_ran(change):
    return {file.path: file.never_ran for file in change.tally({}, ()).files if file.total}


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("count > len", "count >= len", [6]),
        ("        del self.free[:count]\n", "", [9]),  # by the statement in its place
        ("        taken = self", "            taken = self", [8]),
        ("return None", "return None  # no room", []),
        ("class Pool:", 'class Pool:\n    """Slots."""', []),
        ("list(range(size))", "list(\n            range(size),\n        )", []),
        ("\n", "\r\n", []),
        ("class Pool", "\ufeffclass Pool", []),
        ("taken", "slots", []),
        ("return taken", "return count", [10]),  # a slip is no rename
    ],
)
def test_only_what_can_change_behaviour_counts(change, old, new, lines):
    assert never_ran(change(OLD | {"pool.py": POOL.replace(old, new)})) == ({"pool.py": lines} if lines else {})


def test_statements_that_swap_places_are_changed(change):
    lines = POOL.splitlines(keepends=True)
    lines[7], lines[8] = lines[8], lines[7]
    assert never_ran(change(OLD | {"pool.py": "".join(lines)}))


def test_a_move_with_renames_is_counted_apart(change):
    def respelled(text):
        return text.replace("Pool", "Slots").replace("free", "spare").replace("from pool", "from slots")

    moved = change({"slots.py": respelled(POOL), "user.py": respelled(USER)})
    assert moved.renames.items() >= {"Pool": "Slots", "free": "spare"}.items()
    assert (moved.tally({}, ()).total, moved.tally({}, ()).moved) == (0, 11)


def test_a_use_that_a_rename_missed_is_changed(change):
    assert never_ran(change(OLD | {"pool.py": POOL.replace("free", "spare")})) == {"user.py": [5]}


RARE = dedent("""\
    import time
    from slow.seeds import seed
    def wait():
        return 1
    class Pool:
        def size(self):
            return 2
        def last_slot(self):
            return 3
        def take(self, tensor):
            if tensor.size():
                time.sleep(wait())
                self.size()
            return seed
    """)


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("import time\n", "\n", {"a.py": [12]}),
        ("def wait():\n    return 1", "\n", {"a.py": [12]}),
        ("def wait", "def pause", {"a.py": [12]}),
        ("    def size(self):\n        return 2", "\n", {"a.py": [13]}),  # and not a library's `size`
        ("    def last_slot(self):\n        return 3", "\n", {"b.py": [2]}),
        ("from slow.", "from fast.", {"a.py": [2]}),
        ("            self.size()\n", "", {"a.py": [12]}),  # and not the statement after the branch
        ("time.sleep(wait())\n            self.size()", "pass", {"a.py": [12]}),
    ],
)
def test_what_is_taken_away_counts_where_it_is_missed(change, old, new, lines):
    before = {"a.py": RARE, "b.py": "def end(pool):\n    return pool.last_slot()\n"}
    assert never_ran(change(before | {"a.py": RARE.replace(old, new)}, before)) == lines


def test_an_import_may_follow_its_module_to_another_package(change):
    new = {"cache/pool.py": POOL, "user.py": USER.replace("from pool", "from cache.pool")}
    assert never_ran(change(new)) == {}


def test_native_code_is_never_taken_to_have_run(change):
    assert never_ran(change(OLD | {"copy.cu": "int a;\n\nint b;\n"})) == {"copy.cu": [1, 3]}


def test_an_import_alone_runs_nothing_and_a_stand_in_is_told_apart(change):
    made = change(OLD | {"pool.py": "LIMIT = 4\n" + POOL.replace("count >", "count >=")})
    place, imported = made.scope.place("pool.py"), {1, 2, 3, 6}
    assert made.tally({place: imported}, ()).ran == 0
    [file] = made.tally({place: imported | {4}}, [(place, "take")]).files
    assert (file.ran, file.never_ran, file.stand_in) == ([1], [], [7])


def test_each_slip_is_valid_and_differs():
    module, source = Module(text := POOL + "        logger.info('é', 1 + 2)\n        a = ('é', b * 2 - 1)\n"), text
    slips = [*slips_in("pool.py", source, module, {*module.statements()})]
    assert {slip.line for slip in slips} == {3, 6, 9, 12}
    for slip in slips:
        assert ast.dump(ast.parse(source.replace(slip.before, slip.after))) != ast.dump(module.tree)


def test_changed_files_are_those_whose_contents_differ(tmp_path):
    for name in ("touched.py", "édité.py", "gone.py", ".gitignore"):
        (tmp_path / name).write_text("ignored\n")
    commit_all(tmp_path, "start")
    (tmp_path / "touched.py").chmod(0o755), (tmp_path / "gone.py").unlink()
    for name in ("édité.py", "a\tnew file.py", "ignored"):
        (tmp_path / name).write_text("other\n")
    assert repository.changed_files(tmp_path, "HEAD") == ["a\tnew file.py", "gone.py", "édité.py"]


def test_the_base_is_the_commits_files_with_what_a_build_left(tmp_path):
    (top := tmp_path / "top").mkdir()
    for name in ("pool.py", "_core.so", "run.log"):
        (top / name).write_text("old")
    (top / ".gitignore").write_text("*.so\n*.log\n")
    commit_all(top, "start")
    (top / "pool.py").write_text("new")
    base = repository.unpack(top, "HEAD", tmp_path)
    assert {path.name: path.read_text() for path in base.glob("*.*") if path.suffix} == {
        "pool.py": "old",
        "_core.so": "old",
    }


def test_a_submodule_is_part_of_the_tree(tmp_path):
    (inner := tmp_path / "top/dep").mkdir(parents=True)
    (inner / "pool.py").write_text("old")
    commit_all(inner, "start"), commit_all(top := inner.parent, "start")
    assert repository.changed_files(top, "HEAD") == []
    (inner / "pool.py").write_text("new")
    assert repository.changed_files(top, "HEAD") == ["dep/pool.py"]
    commit_all(inner, "a change"), commit_all(top, "a bump")
    assert repository.changed_files(top, "HEAD^") == ["dep/pool.py"]
    assert (repository.unpack(top, "HEAD^", tmp_path) / "dep/pool.py").read_text() == "old"
