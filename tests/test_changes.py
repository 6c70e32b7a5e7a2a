"""What counts as a change."""

from functools import partial
from textwrap import dedent

import pytest

from changed_trees import OLD, POOL, USER, make_change
from hybridcheck.changes.tally import tally


@pytest.fixture
def change(tmp_path):
    return partial(make_change, tmp_path)


def unrun(change):
    return tally(change, {"tree": set(), "base": set()}, ())


def never_ran(change):
    """A line of the base is negative."""
    files = (file for file in unrun(change).files if file.total)
    return {file.path: [*file.never_ran, *(-line for line in file.deleted_never_ran)] for file in files}


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("count > len", "count >= len", [6]),
        ("        del self.free[:count]\n", "", [-9]),
        ("        taken = self", "            taken = self", [8, -8]),
        ("return None", "return None  # no room", []),
        ("class Pool:", 'class Pool:\n    """Slots."""', []),
        ("list(range(size))", "list(\n            range(size),\n        )", []),
        ("\n", "\r\n", []),
        ("class Pool", "\ufeffclass Pool", []),
        ("taken", "slots", []),
        ("return taken", "return count", [10]),  # a typo is no rename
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
    assert (unrun(moved).total, unrun(moved).moved) == (0, 11)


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
        ("def wait():\n    return 1", "\n", {"a.py": [12, -3, -4]}),
        ("def wait", "def pause", {"a.py": [12]}),
        ("    def size(self):\n        return 2", "\n", {"a.py": [13, -6, -7]}),  # and not a library's `size`
        ("    def last_slot(self):\n        return 3", "\n", {"a.py": [-8, -9], "b.py": [2]}),
        ("from slow.", "from fast.", {"a.py": [2, 14]}),
        ("            self.size()\n", "", {"a.py": [-13]}),
        ("time.sleep(wait())\n            self.size()", "pass", {"a.py": [-12, -13]}),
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


def test_a_stand_in_is_told_apart(change):
    made = change(OLD | {"pool.py": POOL.replace("count >", "count >=")})
    [file] = tally(made, {"tree": set(), "base": set()}, [(made.scope.place("pool.py"), "take")]).files
    assert (file.never_ran, file.stand_in) == ([], [6])


UNRUN = dedent("""\
    import os
    from dataclasses import dataclass
    TRIMS = 0
    if os.name == "posix":
        LIMIT = 1
    else:
        LIMIT = 2
    @dataclass
    class Span:
        start: int
        end: int
    class Base:
        margin = 0
        def finish(self, request):
            return self.margin
    class Window(Base):
        margin = 4
        def trim(self, request, keep=1):
            global TRIMS
            TRIMS += 1
            return Span(0, keep + LIMIT)
        def finish(self, request):
            return self.trim(request, keep=2)
        def forward(self, rows):
            return getattr(self, "trim")(rows)
    def helper(window):
        return window.trim(0)
    """)
CLIENT = "from cache import helper\ndef use(window):\n    return helper(window), window.trim(1, 3)\n"
FINISH = "    def finish(self, request):\n        return self.trim(request, keep=2)\n"


def edited(*edits, text=UNRUN):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    "edits",
    [
        [(FINISH, "")],
        [("    start: int\n    end: int", "    end: int\n    start: int")],
        [("        global TRIMS\n", "")],
        [("keep=1", "hold=1"), ("keep + ", "hold + ")],
        [("    margin = 4\n", "")],
        [(FINISH, ""), ("def helper", f"{dedent(FINISH)}def helper")],
        [("LIMIT = 1", "LIMIT = x"), ("LIMIT = 2", "LIMIT = 1"), ("LIMIT = x", "LIMIT = 2")],
        [(FINISH, FINISH.replace("finish", "end"))],
        [("def forward", "def apply")],
        [("trim(", "cut(")],
        [("def helper", "def aid")],
        [("request, keep=1", "keep=1, request=None")],
        [("class Window(Base)", "class Window")],
        [("    def forward", "    @staticmethod\n    def forward")],
        [("def helper", "async def helper")],
        [("def helper", "def getattr(*_):\n    pass\ndef helper")],
        [("import os\n", "import os\nimport absent\n")],
        [("import os\n", "import os\nfrom typing import Lst\n")],
        [("helper(window)", "helper(window: Nowhere)")],
        [("    end: int", "    end: str")],
        [("    return window.trim(0)", "    logger.debug('x')\n    return window.trim(0)")],
        [("    return window.trim(0)", "    print(window.trim(0))\n    return window.trim(0)")],
        [("    return window.trim(0)", "    raise ValueError\n    return window.trim(0)")],
    ],
    ids=lambda edits: edits[0][1].strip()[:30] or f"no {edits[0][0].strip()[:30]}",
)
def test_what_cannot_be_shown_to_be_harmless_is_a_change(change, edits):
    old = {"cache.py": UNRUN, "client.py": CLIENT}
    client = CLIENT.replace("trim(", "cut(") if edits == [("trim(", "cut(")] else CLIENT
    assert never_ran(change({"cache.py": edited(*edits), "client.py": client}, old))


SEEN = dedent("""\
    import json
    import zmq
    from dataclasses import asdict, dataclass
    from enum import Enum
    from functools import partial
    class Mode(Enum):
        FAST = 1
    @dataclass
    class Span:
        start: int
    class Policy:
        def __init_subclass__(cls):
            pass
    class Oldest(Policy):
        def rank(self):
            return 1
    @register
    def newest():
        return 2
    class Pool:
        def __init__(self):
            self.socket = zmq.Socket()
        def free_pages(self, keep=0, *, batch=1):
            return keep, batch
        def qsize(self):
            return 0
        def send_pyobj(self):
            return 0
        def warm(self):
            return 0
    def run(pool, kind, span, options, waiting):
        getattr(pool, f"free_{kind}")
        pool.socket.close(), waiting.qsize()
        return Mode[kind], asdict(span), pool.free_pages(**options)
    def publish(pool):
        socket = zmq.Socket()
        socket.send_pyobj()
        return partial(pool.free_pages, keep=2)
    def describe(count):
        total = count
        return locals()
    """)


@pytest.mark.parametrize(
    ("edits", "lines"),
    [
        ([("free_pages", "drop_pages")], [23, 32]),
        ([("FAST", "QUICK")], [7]),
        ([("start", "first")], [10]),
        ([("Oldest", "Lru")], [14]),
        ([("newest", "latest")], [18]),
        ([("total", "amount")], [40]),
        ([("qsize", "depth")], [33]),
        ([("send_pyobj", "post")], [37]),
        ([("batch", "group")], [34]),
        ([("keep=0", "hold=0"), ("return keep", "return hold")], [34, 38]),
        ([("warm", "heat")], [29]),
        ([("rank", "score")], []),
    ],
    ids=lambda each: each[0][0] if each and isinstance(each[0], tuple) else "",
)
def test_a_rename_must_run_where_the_name_may_be_more_than_a_name(change, edits, lines):
    old = {"cache.py": SEEN, "hooks.yaml": "on_start: warm\n"}
    assert never_ran(change(old | {"cache.py": edited(*edits, text=SEEN)}, old)).get("cache.py", []) == lines


def function(*lines):
    return "import logging\nlogger = logging.getLogger()\ndef f(self, rows):\n" + "".join(
        f"    {each}\n" for each in lines
    )


HANDLER = ("try:", "    rows.pop()", "except KeyError:", "    logger.error('none')")
SEND, OPS = "def send():\n    return PAGE\n", "OPS = [send]\n"
ENCODER = "import json\nclass Rows(json.JSONEncoder):\n    def default(self, row):\n        return 0\n"
HOOK = "class Pool:\n    def _drop(self):\n        return 0\nclass Server(Pool):\n    def evict(self):\n        self._drop()\n"
KEY = "class Pool:\n    def __init__(self):\n        self.rows = []\n    def key(self):\n        return '{0.rows}'.format(self)\n"
HERE = "def folder():\n    return __file__\n"
STARRED = {"a.py": "__all__ = ['a', 'b']\na = b = 1\n", "b.py": "from a import *\ndef f():\n    return b\n"}
COUNTER, ISSUED = "COUNT = 0\ndef bump():\n    global COUNT\n    COUNT += 1\n", "def issued():\n    return COUNT\n"
GUARD = "def take(rows):\n    if rows:\n        raise KeyError(1)\n"
CATCHER = {
    "a.py": GUARD,
    "b.py": "def f(a):\n    try:\n        a.take(1)\n    except LookupError:\n        return\n",
}
HINTED = {
    "a.py": "class Options:\n    spare: int\n",
    "b.py": "from a import Options\nKINDS = Options.__annotations__\n",
}
SUBTLE = {
    "a variable that moves from its reader": (COUNTER + ISSUED, {"a.py": f"from b import COUNT, bump\n{ISSUED}", "b.py": COUNTER}),
    "one that gets past another file's wider handler": (CATCHER, CATCHER | {"a.py": GUARD.replace("Key", "Value")}),
    "a hint that another file reads": (HINTED, HINTED | {"a.py": "class Options:\n    spare: int | None\n"}),
    "a log that looks up a key": (function("return 1"), function("logger.info(rows[1])", "return 1")),
    "a log that divides": (function("return 1"), function("logger.info(1 / len(rows))", "return 1")),
    "a log with a keyword of its own": (function("return 1"), function("logger.info('', rows=rows)", "return 1")),
    "a use before the definition": (SEND + OPS, OPS + SEND),
    "a split whose halves import each other": (
        f"PAGE = 4\n{SEND}", {"a.py": "from b import send\nPAGE = 4\n", "b.py": f"from a import PAGE\n{SEND}"}
    ),
    "a hint that raises": (SEND, SEND.replace("():", "() -> 'Page' | None:")),
    "a misspelt hint": (f"import os\n{SEND}", "import os\n" + SEND.replace("():", "() -> os.PathLik:")),
    "a hint that is read": (f"{SEND}get_type_hints(send)", SEND.replace("():", "() -> int:") + "get_type_hints(send)"),
    "a file that leaves its data": ({"x/a.py": HERE}, {"y/a.py": HERE}),
    "a library's hook": (ENCODER, ENCODER.replace("default", "encode_row")),
    "a name that is mangled": (HOOK, HOOK.replace("_drop", "__drop")),
    "a format's field": (KEY, KEY.replace("self.rows", "self.slots")),
    "the launcher": ("if __name__ == '__main__':\n    serve(1)\n", "if __name__ == '__main__':\n    serve()\n"),
    "a name that is no longer exported": (STARRED, STARRED | {"a.py": "__all__ = ['a']\na = b = 1\n"}),
    "an error that is swallowed": (function(*HANDLER, "    raise"), function(*HANDLER)),
    "one that no longer is": (function(*HANDLER), function(*HANDLER, "    raise")),
    "another that is": (function(*HANDLER), function(*HANDLER).replace("KeyError", "OSError")),
    "one that gets past its handler": (
        function(*HANDLER, "if rows:", "    raise KeyError(1)"), function(*HANDLER, "if rows:", "    raise OSError(1)")
    ),
    "a docstring that is read": (function("'%d'", "return f.__doc__ % 1"), function("'A'", "return f.__doc__ % 1")),
    "printing to a file": (function("print(1, 2, file=rows)"), function("print(2, 1, file=rows)")),
    "a misspelt attribute in a log": (function("return 1"), function("logger.info(self.tabels)", "return 1")),
    "a log before its variable": (function("n = rows", "return n"), function("logger.info(n)", "n = rows", "return n")),
    "a log that uses up a generator": (
        function("ids = (1 for _ in rows)", "return ids"), function("ids = (1 for _ in rows)", "logger.info(list(ids))", "return ids")
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SUBTLE)
def test_what_only_looks_harmless_is_a_change(change, name):
    old, new = ({"a.py": each} if isinstance(each, str) else each for each in SUBTLE[name])
    assert never_ran(change(new, old))


def test_a_raise_of_another_class_need_not_run_if_the_same_handlers_catch_it(change):
    assert never_ran(change(CATCHER | {"a.py": GUARD.replace("Key", "Index")}, CATCHER)) == {}


def test_a_read_of_what_is_no_longer_a_property_must_run(change):
    pool = "class Pool:\n    @property\n    def spare(self):\n        return 1\n"
    old = {"a.py": pool, "b.py": "def is_full(pool):\n    return pool.spare < 2\n"}
    assert never_ran(change(old | {"a.py": pool.replace("    @property\n", "")}, old))["b.py"] == [2]


def test_a_branch_that_only_logs_need_not_run_whatever_it_looks_up(change):
    made = change(
        {"a.py": function("if rows:", "    logger.info(rows[1])", "return 1")}, {"a.py": function("return 1")}
    )
    assert [gap.line for gap in unrun(made).not_required] == [5]


PARENT = "class Pool:\n    def forget(self, row):\n        return row\n    def spare(self):\n        return []\n"
CHILD = "from a import Pool\nclass Server(Pool):\n    def forget(self, row):\n        return self.spare()\n"


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("forget", "evict", 3, "the method that it overrode has another name now"),
        ("row):", "row, is_last=False):", 3, "the method that it overrode has other parameters now"),
        ("def spare", "def unused", 4, "its `spare` is gone or no longer the same"),
        ("def spare", "async def spare", 4, "its `spare` is gone or no longer the same"),
        ("    def spare", "    @property\n    def spare", 4, "its `spare` is gone or no longer the same"),
        ("return []", "yield from []", 4, "its `spare` is gone or no longer the same"),
    ],
)
def test_unchanged_code_that_has_not_followed_must_run_and_is_told_why(change, old, new, line, words):
    made = change({"a.py": PARENT.replace(old, new), "b.py": CHILD}, {"a.py": PARENT, "b.py": CHILD})
    gaps = [(gap.line, gap.reason) for gap in unrun(made).not_run if gap.path == "b.py"]
    assert gaps == [(line, f"never ran, although {words}")]


LOGGING = "import os\nimport logging\nlogger = logging.getLogger(__name__)\n"


@pytest.mark.parametrize(
    "edits",
    [
        [("trim", "cut")],
        [("keep", "hold")],
        [("TRIMS", "NUM_TRIMS"), ("Span", "Range"), ("helper", "aid"), ("margin", "slack")],
        [("helper(window):", "helper(window: Window) -> Optional[Span]:"), ("import os", "from typing import Optional\nimport os")],
        [("    margin = 4", "    margin = 4"), ("TRIMS = 0", "TRIMS: int = 0")],
        [("def helper(window):", "Pair = tuple[int, int]\ndef helper(window) -> Pair:")],
        [("import os\n", LOGGING), ("    return window", "    if window.margin:\n        logger.info('%d', len(window))\n    return window")],
        [("import os\n", "import os as system\n"), ("os.name", "system.name")],
    ],
    ids=["method", "parameter", "many names", "hints", "a constant's hint", "alias", "logging", "import as"],
)  # fmt: skip
def test_harmless_changes_need_no_run(change, edits):
    client = CLIENT
    for old, new in edits:
        client = client.replace(old, new) if old.isidentifier() else client
    assert (
        never_ran(change({"cache.py": edited(*edits), "client.py": client}, {"cache.py": UNRUN, "client.py": CLIENT}))
        == {}
    )


@pytest.mark.parametrize(
    ("head", "is_harmless"), [("from cache import LIMIT\n", True), ("", False), ("LIMIT = 3\n", False)]
)
def test_a_split_is_harmless_if_what_moved_still_means_the_same(change, head, is_harmless):
    moved = "def room():\n    return LIMIT\n"
    old = {"cache.py": f"LIMIT = 1\n{moved}", "client.py": "from cache import room\ndef use():\n    room()\n"}
    new = {"cache.py": "LIMIT = 1\n", "rooms.py": head + moved, "client.py": old["client.py"].replace("cache", "rooms")}
    assert (never_ran(change(new, old)) == {}) == is_harmless
    assert "client.py" in never_ran(change(new | {"client.py": old["client.py"]}, old))


def test_a_moved_module_is_missed_by_a_registry_that_names_it(change):
    old = {"pkg/pool.py": POOL, "registry.py": "def load():\n    return __import__('pkg.pool')\n"}
    assert never_ran(change({"pkg/slots.py": POOL, "registry.py": old["registry.py"]}, old)) == {"registry.py": [2]}
