"""Whose fault it is when an outside engine does not load, on engines and drivers of a few lines."""

import sys
from collections import defaultdict

import pytest

from hybridcheck.core.errors import CannotStart, Misfit, Undrivable, UsageError
from hybridcheck.session import Tree, renames
from hybridcheck.session.loading import importing, load_driver, part
from hybridcheck.session.tree import released_version

CACHE = """
class Cache:
    def __init__(self): self.root = "the root"
    def match(self, tokens, limit=0): return self.evict(), limit
    def evict(self): return "theirs"
"""
USER = """
from toy.core.cache import Cache
class Watched(Cache):
    def evict(self): return "ours"
(cache := Watched()).root += "!"
SEEN = cache.root, cache.match([], limit=3)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes an engine and a driver, and imports one module of the driver."""
    monkeypatch.setattr("sys.path", [*sys.path]), monkeypatch.setattr("sys.meta_path", [*sys.meta_path])
    monkeypatch.setattr(renames, "_later", defaultdict(list))

    def load(engine, source, module="stand_ins", file="cache", version=None):
        files = {
            "toy/__init__.py": "",
            f"toy/core/{file}.py": engine,
            "driver/__init__.py": "from hybridcheck.session import Driver\nDRIVER = Driver(None, (), (), '2.0')",
            "driver/probes/__init__.py": "",
            f"driver/{module.replace('.', '/')}.py": source,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        tree = Tree("Toy", "toy/core", str(tmp_path))
        tree.version = version or ""
        load_driver(tmp_path / "driver", tree)
        with importing(tree, tmp_path / "driver"):
            return part(module)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in ("toy", "hybridcheck_driver")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("size = capacity", CannotStart),
        ("def (", CannotStart),
        ("import toy.absent", CannotStart),
        ("import json; json.loads('')", CannotStart),
        ("raise SystemExit(1)", CannotStart),
        ("from hybridcheck.session.hooks import after; after(0, 'absent', 0)", Undrivable),
        ("from hybridcheck.session.hooks import after; after(new=0)", Undrivable),
        ("from hybridcheck.execution.event_queue import EventQueue; EventQueue().new", Undrivable),
    ],
)
def test_an_import_that_fails_is_laid_to_the_engine_or_to_us(load, tmp_path, source, kind):
    with pytest.raises(UsageError) as raised:
        load(source, USER)
    assert type(raised.value) is kind
    if kind is CannotStart:
        assert (str(tmp_path / "toy/core/cache.py"), 1) in raised.value.frames


def test_a_package_that_the_engine_lacks_is_named(load):
    with pytest.raises(CannotStart, match="install `toy_kernels` for"):
        load("import toy_kernels", USER)


@pytest.mark.parametrize(
    ("module", "kind", "words"),
    [("stand_ins", Undrivable, "the driver does not fit"), ("probes.roots", Misfit, "the probe `roots` does not fit")],
)
def test_what_does_not_fit_is_named_with_its_line_and_no_guess(load, module, kind, words):
    with pytest.raises(kind) as raised:
        load(CACHE.replace("root", "top"), USER, module)
    line = f'{module.replace(".", "/")}.py:5: `(cache := Watched()).root += "!"`'
    assert (words in str(raised.value), line in str(raised.value), "top" in str(raised.value)) == (True, True, False)


def test_a_drivers_file_that_does_not_parse_is_bad_input(load):
    with pytest.raises(UsageError, match=r"stand_ins.py cannot be read") as raised:
        load(CACHE, "def (")
    assert type(raised.value) is UsageError


@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_driver_follows_renames_and_a_move_and_still_fits_the_old_names(load, is_renamed):
    names, engine = {"Cache": "Index", "Cache.root": "top", "match": "find", "evict": "drop", "limit": "most"}, CACHE
    renames.add(names)
    if is_renamed:
        for old, new in names.items():
            engine = engine.replace(old.rpartition(".")[2], new)
    module = load(engine, USER, file="index" if is_renamed else "cache")
    assert (f"the {'top' if is_renamed else 'root'}!", ("ours", 3)) == module.SEEN


def test_the_engine_itself_cannot_use_a_name_that_it_has_given_up(load):
    renames.add({"root": "top"})
    with pytest.raises(CannotStart, match="no attribute 'root'"):
        load(CACHE.replace("self.root", "self.top") + "Cache().root", USER)


@pytest.mark.parametrize("version", ["", "2.0.0", "10.1", "0.1.dev1+g1a"])
def test_a_checkout_and_a_later_release_are_taken(load, version):
    assert load(CACHE, USER, version=version).SEEN


def test_an_earlier_release_is_refused(load):
    with pytest.raises(UsageError, match=r"too old for this driver; use 2.0 or later"):
        load(CACHE, USER, version="1.9.2")


@pytest.mark.parametrize(("file", "version"), [("WHEEL", "1.9.2"), ("SOURCES.txt", "")])
def test_only_a_wheel_says_which_release_it_is(tmp_path, file, version):
    (folder := tmp_path / ("toy-1.9.2.dist-info" if version else "toy.egg-info")).mkdir()
    (folder / ("METADATA" if version else "PKG-INFO")).write_text("Name: toy\nVersion: 1.9.2\n")
    (folder / file).write_text("Wheel-Version: 1.0\n")
    assert released_version(tmp_path / "toy") == version


@pytest.mark.parametrize("command", ["verify", "fuzz"])
def test_a_tree_that_lacks_what_we_need_is_not_verified(cli, tmp_path, command):
    (tmp_path / "vllm/v1").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    status, output = cli(command, "--target", f"vllm:{tmp_path}")
    assert (status, "CudaPlatformBase" in output, "hybridcheck driver copy" in output) == (3, True, True), output
