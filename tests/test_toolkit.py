"""The parts that run another engine's code, on engines of a few lines."""

import os
import textwrap
from types import SimpleNamespace

import pytest
from hybridcheck.session.names import Names

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator import threads
from support import INPUTS

NAMES = """
[parts]
disk = ["spill"]
[uses.core]
Tree = ["root", "match"]
"pool.py" = ["make_pool"]
[uses.disk]
Tree = ["spill"]
[later]
"""
OUTLINES = """
Tree = "__init__ root size match insert evict"
"pool.py" = "make_pool Pool"
"""
TREE = """
class Tree:
    def __init__(self):
        self.root, self.size = "the root", 0
    def match(self): return self.root
    def insert(self): pass
    def evict(self): pass
"""


@pytest.fixture
def names_of(tmp_path, monkeypatch):
    def names_of(tree, renames=(), pool="pool.py"):
        package = tmp_path / f"engine_{tmp_path.name}"
        package.mkdir(exist_ok=True)
        (package / "tree.py").write_text(textwrap.dedent(tree))
        (package / pool).write_text("def make_pool(): return 'a pool'\nclass Pool: pass\n")
        (tmp_path / "names.toml").write_text(NAMES), (tmp_path / "outlines.toml").write_text(OUTLINES)
        monkeypatch.syspath_prepend(tmp_path)
        return Names(tmp_path, package, dict(renames))

    return names_of


def test_a_module_that_has_moved_is_found_and_a_part_that_was_never_there_is_not_missed(names_of):
    names = names_of(TREE, pool="memory.py")
    names.load(their := SimpleNamespace(), ["pool.py"])
    assert (names.missing, their.make_pool(), names.has("core"), names.has("disk")) == ([], "a pool", True, False)


def test_all_missing_names_come_in_one_message_with_what_stands_in_their_place(names_of):
    names = names_of(TREE.replace("Tree", "Index").replace("match", "find").replace("self.root", "self.top"))
    assert names.error().details[2:] == ("  Tree: Index", "  root: top  # in Tree", "  match: find  # in Tree")


def test_the_engine_itself_cannot_use_a_name_that_it_has_given_up(names_of):
    names = names_of(TREE.replace("self.root,", "self.top,"), {"root": "top"})
    names.load(their := SimpleNamespace(), ["Tree"])
    with pytest.raises(TargetFault, match=r"tree.py:5 still uses Tree.root, which is now top"):
        their.Tree().match()


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr("os.environ", os.environ)  # each of its processes brings its own
    monkeypatch.setattr(threads, "world", threads.World())
    return threads.world


def test_threads_take_turns_in_a_fixed_order_and_a_sleeper_wakes_only_when_stirred(world):
    log, waiters, items = [], [], []

    def consume():
        world.wait(lambda: items, waiters)
        log.append(items.pop())

    def produce():
        world.sleep(0.01)
        items.append("page"), world.wake(waiters)

    world.spawn(consume), world.spawn(produce), world.settle()
    assert log == []
    world.main.process.stir(), world.settle()
    assert log == ["page"]


def test_a_threads_error_reaches_the_caller_and_the_end_unwinds_the_others(world):
    unwound = []

    def wait_for_ever():
        try:
            world.wait(lambda: False, [])
        finally:
            unwound.append(True)

    world.spawn(wait_for_ever), world.spawn(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        world.settle()
    world.end()
    assert unwound == [True]
    with pytest.raises(TargetFault, match="none of its threads will do"):
        world.wait(lambda: False, [])


def test_the_project_file_gives_the_default_known_file(cli, in_process, tmp_path):
    (tmp_path / "hybridcheck.yaml").write_text("format: 1\nknown: accepted.yaml\n")
    (tmp_path / "accepted.yaml").write_text("format: 1\nknown: [{signature: hit.old, reason: Long known.}]\n")
    arguments = "verify", INPUTS / "one.yaml", "--target", "block_adapter:BlockAdapter"
    assert "NOT SEEN hit.old" in cli(*arguments)[1]
    (tmp_path / "hybridcheck.yaml").write_text("format: 1\nknwon: accepted.yaml\n")
    status, output = cli(*arguments)
    assert (status, "did you mean `known`" in output) == (2, True), output
