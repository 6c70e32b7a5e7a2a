"""A child process compiles a source once, wherever a copy of it lies, and writes nothing beside it."""

import os
import subprocess
import sys

PROGRAM = """
import sys
from hybridcheck.targets import bytecode
bytecode.install()
compiled = []
sys.addaudithook(lambda event, arguments: event == "compile" and compiled.append(arguments[1]))
import pool
print(pool.size(), pool.size.__code__.co_filename == pool.__file__, len(compiled))
"""


def imported(folder, size, cache):
    folder.mkdir(exist_ok=True)
    (folder / "pool.py").write_text(f"def size():\n    return {size}\n")
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    output = subprocess.check_output([sys.executable, "-B", "-c", PROGRAM], cwd=folder, env=environment, text=True)
    assert [path.name for path in folder.iterdir()] == ["pool.py"]
    return output.split()


def test_only_new_content_is_compiled_and_a_damaged_entry_is_replaced(tmp_path):
    tree, base, cache = tmp_path / "tree", tmp_path / "base", tmp_path / "cache"
    assert imported(tree, 1, cache) == ["1", "True", "1"]
    assert imported(base, 1, cache) == ["1", "True", "0"]
    assert imported(tree, 2, cache) == ["2", "True", "1"]
    for entry in (cache / "hybridcheck/bytecode").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert [imported(base, 1, cache) for _ in range(2)] == [["1", "True", "1"], ["1", "True", "0"]]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "a file").touch()
    assert imported(tmp_path / "tree", 1, tmp_path / "a file") == ["1", "True", "1"]
