"""`check` searches near the rare branches of a change, and plants mutants in each changed function."""

import ast
from pathlib import Path

from hybridcheck.changes.needs import terms_of
from hybridcheck.commands.focus import FOCUS_SCHEDULES
from support import commit_all, read_report
from test_check import REWRITTEN, SHORT, SLOT, check, edit  # noqa: F401 (a fixture)

SLOT_FUNCTION = "    def slot("


def with_a_method(name, *body):
    """Which `slot` calls."""
    edit(SLOT_FUNCTION, "\n        ".join([f"    def {name}(self, offset):", *body]) + "\n\n" + SLOT_FUNCTION)
    edit(SLOT, f"        self.{name}(offset)\n{SLOT}")


def test_a_function_that_ran_and_that_nothing_depends_on_is_not_verified(check):  # noqa: F811
    with_a_method("remember", "self.last = offset + 1")
    status, output = check(*SHORT, "--annotations")
    assert (status, output.startswith("INCONCLUSIVE: no check caught any mutant")) == (3, True), output
    [function] = read_report("../r.json")["unchecked_functions"]
    assert function["name"].endswith(".remember") and "self.last = offset + 1  ->  " in output
    assert f"::warning file=block_cache.py,line={function['line']}," in output

    status, output = check(*SHORT, "--min-changed", 30)
    assert (status, "Accepted by --min-changed 30: no mutant of" in output) == (0, True), output
    assert check(*SHORT, "--mutants", 0)[0] == 0


def test_a_function_that_only_counts_metrics_needs_no_mutant_to_be_noticed(check):  # noqa: F811
    with_a_method("update_metrics", "self.last = offset + 1")
    status, output = check(*SHORT)
    assert status == 0, output


def test_a_mutant_deletes_nothing_outside_its_temporary_folder(check, tmp_path):  # noqa: F811
    (kept := tmp_path / "kept").write_text("")
    with_a_method("tidy", f"return True or __import__('os').remove({str(kept)!r})")
    status, output = check(*SHORT, "--min-changed", 1, "--verbose")
    assert (status, kept.exists()) == (0, True), output
    assert "could be judged: an error ended its runs: it would have deleted" in output, output
    assert "No mutant of `BlockManager.tidy` could be judged" in output, output


def test_a_refused_deletion_at_import_is_no_noticed_mutant(check):  # noqa: F811
    clean_up = '__import__("shutil").rmtree("scratch", ignore_errors=True)\n\n\n'
    edit("class BlockManager:\n", f"{clean_up}class BlockManager:\n")
    commit_all(Path(), "clean up")
    with_a_method("remember", "self.last = offset + 1")
    output = check(*SHORT)[1]
    assert "could be judged" in output or "no check caught any mutant" in output, output


def test_a_name_with_str_in_it_excuses_nothing(check):  # noqa: F811
    with_a_method("hash_str", "self.last = offset + 1")
    status, output = check(*SHORT)
    assert (status, "no check caught any mutant" in output) == (3, True), output


def test_a_term_that_is_always_zero_has_not_run(check):  # noqa: F811
    edit("class BlockManager:\n", "class BlockManager:\n    padding = 0\n")
    commit_all(Path(), "padding")
    edit(SLOT, SLOT.replace("+ offset", "+ offset + self.padding"))
    status, output = check(*SHORT)
    assert (status, "`self.padding` was never other than 0" in output) == (3, True), output
    commit_all(Path(), "and is used")
    edit(" + self.padding", "")
    status, output = check(*SHORT)
    assert (status, "`self.padding` was never other than 0" in output) == (3, True), output


def test_a_sum_in_the_message_of_an_assertion_is_no_term():
    assert not [*terms_of(ast.parse('assert used <= size, f"{used - size} over"').body[0])]
    assert [each.id for each in terms_of(ast.parse("assert used + more <= size").body[0])] == ["used", "more"]


def test_a_rare_branch_gets_more_schedules_and_a_common_one_does_not(check, monkeypatch):  # noqa: F811
    monkeypatch.setattr("hybridcheck.commands.check.FOCUS_SCHEDULES", FOCUS_SCHEDULES)  # which `check` has lowered

    def num_schedules(*options):
        check(*SHORT, "--mutants", 0, *options)
        return read_report("../r.json")["stats"]["schedules"]

    edit(SLOT, REWRITTEN)
    planned = num_schedules()
    edit(REWRITTEN, "        if self.block_size == 4 and offset == 3:\n            offset = 3\n" + REWRITTEN)
    assert num_schedules() == num_schedules("--jobs", 2) == planned + 72
