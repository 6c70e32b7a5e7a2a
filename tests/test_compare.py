import json
from pathlib import Path

import pytest

from hybridcheck.schedule.files import load_cases
from support import ROOT

pytestmark = pytest.mark.usefixtures("outside_code")

CASES = [ROOT / f"cases/linear_full/{name}.yaml" for name in ("tiers", "handoff", "pause_and_abort")]


def compare(cli, a, b, *arguments):
    a, b = (name if name == "bundled" else f"outside_caches:{name}" for name in (a, b))
    status, output = cli("compare", a, b, *arguments, "--model", "witness", "--json", "report.json")
    return status, output, json.loads(Path("report.json").read_text())


def test_other_slot_numbers_are_no_difference(cli, depth):
    status, _, report = compare(
        cli, "bundled", "other_slots", *CASES, "--family", "linear_full", "--schedules", depth(15, 30), "--seed", 0
    )
    assert (status, report["stats"]["schedules"]) == (0, depth(18, 33))


@pytest.mark.parametrize(
    ("name", "signature", "words"),
    [
        ("other_layout", "differs.page-bytes", "the same bytes in another order"),
        ("other_page_order", "differs.PD-pages", "A has kv [0, 59) where B has linear_att_state [59, 59)"),
        ("other_checkpoints", "differs.checkpoints", "request cold: A has small at 56 where B has nothing"),
    ],
)
def test_the_first_difference_is_named(cli, name, signature, words):
    status, output, report = compare(cli, "bundled", name, CASES[0])
    assert (status, report["findings"][0]["signature"]) == (1, signature)
    assert words in output


@pytest.mark.soak
def test_a_difference_in_a_generated_schedule_is_shrunk_and_can_be_replayed(cli):
    status, output, report = compare(
        cli, "bundled", "other_victims", CASES[0], "--family", "linear_full", "--schedules", 25, "--seed", 0
    )
    [path] = [finding["case_file"] for finding in report["findings"] if finding["signature"] == "differs.evictions"]
    assert status == 1
    assert len(load_cases([Path(path)])[0].case.steps) <= 6
    assert f"Replay: hybridcheck compare bundled outside_caches:other_victims {path} " in output
    assert compare(cli, "bundled", "other_victims", path)[0] == 1


def test_what_both_sides_get_wrong_is_listed_and_fails_nothing(cli, in_process):
    status, output, report = compare(cli, "Leaky", "Leaky", ROOT / "cases/full")
    assert (status, report["findings"]) == (0, [])
    assert "EXCUSED accounting.leak.blocks, in 3 runs: pre-existing" in output


@pytest.mark.parametrize(("a", "b", "side"), [("BlockAdapter", "Leaky", "B"), ("Leaky", "BlockAdapter", "A")])
def test_what_one_side_gets_wrong_is_a_finding(cli, a, b, side, in_process):
    status, _, report = compare(cli, a, b, ROOT / "cases/full")
    assert status == 1
    assert report["findings"][-1]["message"].startswith(f"only on {side}: ")


@pytest.mark.parametrize("order", [1, -1])
def test_a_fault_that_is_planted_in_one_side_does_not_reach_the_other(cli, order):
    sides = ["bundled", "fault:handoff-ignores-draft-columns"][::order]
    status, output = cli("compare", *sides, ROOT / "cases/linear_full", "--model", "witness", "--mode", "pd")
    side = "B" if order > 0 else "A"
    assert (status, f"only on {side}" in output, "pre-existing" in output) == (1, True, False)


def test_what_neither_side_records_is_not_taken_for_equal(cli, in_process):
    adapters, engines = (compare(cli, name, name, ROOT / "cases/full")[2] for name in ("BlockAdapter", "bundled"))
    assert adapters["not_checked"].keys() >= {"insertions", "evictions"}
    assert engines["not_checked"].keys().isdisjoint({"insertions", "evictions"})
