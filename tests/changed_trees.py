"""A base and a working tree, written from the texts of their files."""

from textwrap import dedent

from hybridcheck.changes.change import Change
from hybridcheck.changes.scope import Scope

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


def make_change(folder, new, old=OLD):
    for side, files in (("old", old), ("new", new)):
        for name, text in files.items():
            (folder / side / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / side / name).write_bytes(text.encode())
    paths = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    return Change(folder / "old", Scope(folder / "new", included=("*",)), paths, sorted(new), "base")
