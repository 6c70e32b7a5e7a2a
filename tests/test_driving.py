"""Whose fault it is when an outside engine does not load, on engines of a few lines."""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from hybridcheck.session.driving import importing
from hybridcheck.session.names import Names, released_version

from hybridcheck.core.errors import CannotStart, Undrivable, UsageError
from hybridcheck.session.hooks import after

NAMES = """
release = "2.0"
[parts]
disk = ["def spill"]
[uses.core]
Tree = ["match"]
[uses.disk]
Tree = ["spill"]
"""
TREE = "class Tree:\n    def match(self): pass\n    def spill(self): pass\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "names.toml").write_text(NAMES)
    (tmp_path / "outlines.toml").write_text('Tree = "match spill"')
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "toy"
    for name in ("toy", "toy.tree"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("size = capacity", CannotStart),
        ("def (", CannotStart),
        ("import toy.absent", CannotStart),
        ("import json; json.loads('')", CannotStart),
        ("raise SystemExit(1)", CannotStart),
        ("import toy_kernels", UsageError),
        ("from hybridcheck.session.hooks import after; after(0, 'absent', 0)", Undrivable),
        ("from hybridcheck.session.hooks import after; after(new=0)", Undrivable),
        ("from hybridcheck.session.event_queue import EventQueue; EventQueue().new", Undrivable),
    ],
)
def test_an_import_that_fails_is_laid_to_the_engine_the_machine_or_us(package, source, kind):
    (package / "tree.py").write_text(source)
    with pytest.raises(UsageError) as raised, importing("Toy", package):
        import_module("toy.tree")
    assert type(raised.value) is kind
    if kind is CannotStart:
        assert (str(package / "tree.py"), 1) in raised.value.frames


def test_a_hook_that_no_longer_fits_is_not_the_engines_fault(package):
    with pytest.raises(Undrivable), importing("Toy", package):
        after(SimpleNamespace(), "match", print)


@pytest.mark.parametrize("ending", ["def (", "\0"])
def test_a_file_that_does_not_parse_cannot_start(package, ending):
    (package / "tree.py").write_text(TREE + ending)
    with pytest.raises(CannotStart) as raised:
        Names(package.parent, package, {})
    assert raised.value.frames[-1][0] == str(package / "tree.py")


@pytest.mark.parametrize(
    ("version", "is_old"), [("", False), ("2.0.0", False), ("10.1", False), ("0.1.dev1+g1a", False), ("1.9.2", True)]
)
def test_only_an_earlier_release_may_lack_a_part(package, version, is_old):
    (package / "tree.py").write_text(TREE.replace("spill", "demote"))
    names = Names(package.parent, package, {}, version=version)
    assert [each.name for each in names.missing] == ([] if is_old else ["spill"])


@pytest.mark.parametrize("renames", [({"spill": "demote"}, {}), ({}, {"spill": "demote"})], ids=["names:", "the diff"])
@pytest.mark.parametrize("version", ["", "1.9.2"])
def test_a_marker_is_followed_through_a_rename(package, renames, version):
    (package / "tree.py").write_text(TREE.replace("spill", "demote"))
    assert Names(package.parent, package, *renames, version=version).has("disk")


@pytest.mark.parametrize(("file", "version"), [("WHEEL", "1.9.2"), ("SOURCES.txt", "")])
def test_only_a_wheel_says_which_release_it_is(package, file, version):
    (folder := package.with_name("toy-1.9.2.dist-info" if version else "toy.egg-info")).mkdir()
    (folder / ("METADATA" if version else "PKG-INFO")).write_text("Name: toy\nVersion: 1.9.2\n")
    (folder / file).write_text("Wheel-Version: 1.0\n")
    assert released_version(package) == version


@pytest.mark.parametrize("command", ["verify", "fuzz"])
def test_a_tree_that_lacks_what_we_need_is_not_verified(cli, tmp_path, command):
    (tmp_path / "vllm/v1").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    status, output = cli(command, "--target", f"vllm:{tmp_path}")
    assert (status, "CpuPlatform" in output) == (3, True), output
