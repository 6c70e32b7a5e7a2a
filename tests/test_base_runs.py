"""`check` runs a base once, and what it keeps of that can change no verdict."""

from pathlib import Path

import pytest

from support import commit_all, read_report
from test_check import ADMIT, HASH, REWRITTEN, SLOT, check, edit  # noqa: F401 (a fixture)

FEW = ("--schedules", 20, "--mode", "normal")
RESET = "        self.manager = BlockManager("


@pytest.fixture
def run(check, tmp_path):  # noqa: F811
    """Gives the exit status, and how many runs the base made."""
    log = tmp_path / "runs.txt"
    edit(RESET, f"        print(__file__, file=open({str(log)!r}, 'a'))\n{RESET}", "block_adapter.py")
    commit_all(Path(), "count the runs")

    def run():
        log.write_text("")
        status, _ = check(*FEW)
        return status, sum("/base/" in line for line in log.read_text().splitlines())

    return run


def test_after_another_edit_the_base_does_not_run_again_unless_its_entries_are_damaged(run):
    edit(SLOT, REWRITTEN)
    status, first = run()
    counts = read_report("../r.json")["examined"]
    edit("offset + self.block_size * block.id", "block.id * self.block_size + offset")
    assert (status, first > 10, run()) == (0, True, (0, 0))
    assert read_report("../r.json")["examined"] == counts
    [kept] = Path(".hybridcheck/base").iterdir()
    *lines, one, other = kept.read_bytes().splitlines()
    kept.write_bytes(b"\n".join([b"\xff\0 junk", *lines, one[:-1], other[:20]]))
    assert run() == (0, 2)


def test_a_mistake_is_found_as_before_and_a_new_commit_is_a_new_base(run):
    edit(SLOT, REWRITTEN)
    _, first = run()
    edit(HASH, "repr((0, tokens")
    assert run()[0] == 1
    edit("repr((0, tokens", HASH)
    commit_all(Path(), "rewrite")
    edit(REWRITTEN, SLOT.replace("+ offset", "+ offset + 0"))
    assert run()[1] >= first


def test_code_that_is_deleted_must_still_be_seen_to_run_in_the_base(run):
    idle = "        self.last_salt = salt\n"
    edit(ADMIT, idle + ADMIT)
    commit_all(Path(), "note the salt")
    edit(SLOT, REWRITTEN)
    assert run()[0] == 0
    edit(idle, "")
    status, num_runs = run()
    assert (status, num_runs > 10, run()) == (0, True, (0, 0))
    assert read_report("../r.json")["changed_lines"]["files"][0]["deleted_ran"]


def test_a_changed_file_that_only_the_base_loads_stays_in_the_scope(run):
    for name in ("old", "new"):
        Path(f"{name}.py").write_text("def unused():\n    return 1\n")
    edit(RESET, f"        __import__('ol' + 'd')\n{RESET}", "block_adapter.py")
    commit_all(Path(), "load a helper")
    edit("'ol' + 'd'", "'ne' + 'w'", "block_adapter.py")
    edit("return 1", "return 2", "old.py")
    assert (run()[0], run()) == (3, (3, 0))
