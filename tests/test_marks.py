"""What a run must do to have run a change."""

import ast
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from changed_trees import make_change
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.tally import tally
from hybridcheck.targets.instrument import Marks

RUN = dedent("""\
    from dataclasses import dataclass
    SPARE = 1
    DOUBLE = 2 * SPARE
    @dataclass
    class Options:
        size: int = 4
    class Other:
        size = 9
        def __init__(self):
            self.floor = 0
    def doubled():
        return DOUBLE
    def admit(count, salt=""):
        if count > 100:
            count -= 1
        return count
    """)


@pytest.fixture
def gaps_after(tmp_path, monkeypatch):
    """Runs a script on both sides of an edit, and gives the reasons for what is still not verified."""

    def run(old, new, script):
        assert old in RUN
        made, reached = make_change(tmp_path, {"cache.py": RUN.replace(old, new)}, {"cache.py": RUN}), {}
        for side, text in zip(("base", "tree"), made.texts["cache.py"], strict=True):
            marks, module = Marks(made.marks[side]), ModuleType("cache")
            monkeypatch.setitem(sys.modules, "cache", module)
            for path, source in (("cache.py", text), ("client.py", f"def main():\n    {script}\nmain()")):
                exec(compile(marks.plant(path, ast.parse(source)), path, "exec"), vars(module))
            reached[side] = {Mark("cache.py", "file"), *(made.marks[side][index] for index in marks.reached)}
        return [gap.reason for gap in tally(made, reached, ()).not_run]

    return run


RETURN = "    return count\n"


@pytest.mark.parametrize(
    ("old", "new", "too_little", "reason", "enough"),
    [
        ("SPARE = 1", "SPARE = 5", "admit(1)", "nothing read `SPARE`", "doubled()"),
        ("SPARE = 1", "SPARE = 5", "print(SPARE)", "nothing read `SPARE`", "SPARE + 1"),
        ("size: int = 4", "size: int = 5", "Other().size, Options(6).size", "nothing read `size`", "Options().size"),
        ("self.floor = 0", "self.floor = -1", "Other()", "nothing read `floor`", "Other().floor"),
        ("self.floor = 0", "self.floor = set()", "Other()", "nothing read `floor`", "Other().floor"),
        ('salt=""', "salt=None", "admit(1, None)", "no call took the default of `salt`", "admit(1)"),
        ("> 100", ">= 100", "admit(1)", "`count >= 100` was never true", "admit(1), admit(200)"),
        ("> 100", "> 100 or count < 0", "admit(1), admit(200)", "`count < 0` was never true", "admit(1), admit(200), admit(-1)"),
        (RETURN, "    return count if count < 9 else 0\n", "admit(1)", "`count < 9` was never false", "admit(1), admit(10)"),
        (RETURN, "    return True\n", "admit(1)", "`count` was never false", "admit(0)"),
        (RETURN, "    return count or 7\n", "admit(1)", "`count` was never false", "admit(1), admit(0)"),
        (RETURN, "    return [-each for each in range(count)]\n", "admit(0)", "`-each` was never evaluated", "admit(1)"),
        (RETURN, "    return lambda: count\n", "admit(1)", "`count` was never evaluated", "callable(made := admit(1)) and made()"),
        (RETURN, f"    if count == 7: return 0\n{RETURN}", "admit(1)", "`count == 7` was never true", "admit(1), admit(7)"),
        (RETURN, f"    try:\n        1 / count\n    except ZeroDivisionError:\n        pass\n{RETURN}", "admit(1)", "never ran", "admit(0)"),
        (RETURN, f"    match count:\n        case 1 | 2:\n            return 0\n{RETURN}", "admit(1)", "`2` never matched", "admit(1), admit(2)"),
        ("        count -= 1\n", "        pass\n", "admit(1)", "never ran", "admit(200)"),
        (RETURN, f"    if count < 0:\n        raise ValueError(count)\n{RETURN}", "pass", "never ran", "admit(1)"),
    ],
)  # fmt: skip
def test_a_change_has_run_when_each_of_its_branches_has(gaps_after, old, new, too_little, reason, enough):
    assert gaps_after(old, new, too_little)[:1] == [reason]
    assert gaps_after(old, new, enough) == []
