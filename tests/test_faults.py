"""The planted faults and their scorecard. `make soak` searches for all of them."""

import json

import pytest

from hybridcheck import load_case
from hybridcheck.commands.baselines import _mean_kl
from hybridcheck.targets.bundled import Bundled
from hybridcheck.targets.faults import FAULTS, Faulty
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.worker import Worker
from support import INPUTS, make_case, play, signatures, submit, wrap


def test_there_are_faults_of_all_twenty_kinds_in_every_family_each_from_its_own_report():
    assert len({fault.kind for fault in FAULTS.values()}) == 20
    assert {fault.family for fault in FAULTS.values()} == set(Bundled().capabilities.families)
    assert len({(fault.url, fault.family) for fault in FAULTS.values()}) == len(FAULTS) >= 40


@pytest.mark.parametrize(
    ("name", "file", "signature"),
    [
        ("abort-advances-the-cursor", "aborted_snapshot_burns_a_slot", "state.resumed.conv"),
        ("padding-rows-keep-prefill-flags", "padding_row_looks_like_a_prefill", "state.written.conv"),
        ("pause-frees-what-an-offload-reads", "preemption_frees_a_store_source", "state.resumed.kv"),
    ],
)
def test_a_fault_that_needs_three_events_shows_in_its_reports_schedule(name, file, signature):
    case = load_case(INPUTS / f"{file}.yaml")
    assert signatures(case) == []
    assert signature in signatures(case, target=Faulty(FAULTS[name]))


def test_a_fault_is_as_narrow_as_its_report_and_gone_after_its_run():
    target = Faulty(FAULTS["abort-leaks-big-checkpoints"])

    def aborted_after(num_steps):
        return make_case(submit("a", 50), {"step": num_steps}, {"abort": "a"})

    assert [signatures(aborted_after(count), target=target) for count in (1, 2, 6)] == [
        [],
        ["accounting.leak.big-checkpoints"],
        [],
    ]
    assert signatures(aborted_after(2)) == []


@pytest.mark.soak
def test_the_scorecard_shows_what_fixed_cases_miss(cli, tmp_path):
    status, output = cli(
        "faults",
        "state-only-at-n",
        "last-token-twice",
        "--seed",
        1,
        "--schedules",
        60,
        "--json",
        "out.json",
    )
    lost, twice = json.loads((tmp_path / "out.json").read_text())["faults"]
    assert (status, lost["found"], lost["kind"], lost["found_by_kl"]) == (0, True, "checkpoint_unreachable", False), (
        output
    )
    assert (twice["located"], twice["found_by_kl"], twice["steps"]) == (True, True, 1)


def test_a_miss_is_published_and_fails(cli):
    status, output = cli("faults", "abandoned-load-keeps-its-state", "--seed", 1, "--schedules", 1, "--no-baselines")
    assert (status, "MISSED abandoned-load-keeps-its-state" in output) == (1, True)


def test_a_finding_with_no_fault_planted_fails(cli, monkeypatch):
    monkeypatch.setattr(Recurrent, "release", lambda *arguments: None)
    status, output = cli("faults", "one-token-tail", "--seed", 1, "--schedules", 20, "--no-baselines")
    assert (status, "FALSE ALARM" in output) == (1, True)


def test_the_kl_of_the_baseline_tells_a_wrong_state_from_rounding():
    case = make_case(submit("a", 39), "drain", submit("b", 39))
    sound, faulty = (
        _mean_kl(play(case, "real", target=target)) for target in (None, Faulty(FAULTS["state-indexed-by-big-pages"]))
    )
    assert abs(sound) < 1e-9 < 1e-3 < faulty


def test_each_fault_is_scored_with_the_policy_and_without(cli, tmp_path):
    status, output = cli("faults", "state-only-at-n", "--seed", 1, "--no-baselines", "--json", "out.json")
    [entry] = json.loads((tmp_path / "out.json").read_text())["faults"]
    assert (status, entry["signatures"]) == (0, ["hit.checkpoint"]), output
    assert {*entry["without_policy"]["signatures"]} - {"hit.lost.host"} == {"hit.lost.device"}


def test_a_finding_in_which_the_fault_never_fired_is_a_miss(cli, monkeypatch):
    wrap(monkeypatch, Worker, "step", lambda *arguments: 1 / 0)
    assert "MISSED one-token-tail" in cli("faults", "one-token-tail", "--seed", 1, "--no-baselines")[1]


@pytest.mark.soak
def test_the_search_finds_nearly_all_faults_and_most_without_a_policy(cli, tmp_path):
    status, output = cli("faults", "--seed", 1, "--schedules", 300, "--no-baselines", "--json", "out.json")
    entries = json.loads((tmp_path / "out.json").read_text())["faults"]
    losers = [entry for entry in entries if entry["only_loses_hits"]]
    shares = [sum(entry["without_policy"]["found"] for entry in some) / len(some) for some in (entries, losers)]
    assert (status, shares[0] >= 0.9, shares[1] >= 0.5) == (0, True, True), output
