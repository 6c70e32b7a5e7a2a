import json
from pathlib import Path

from hypothesis import given, settings

from hybridcheck.checks.paths import REQUIRED
from hybridcheck.commands.fuzz import Fuzzer
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.files import load_cases
from hybridcheck.schedule.generate import cases
from hybridcheck.schedule.shrink import shrink
from hybridcheck.schedule.validation import validate
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from support import make_case, submit, wrap

FUZZ = ["fuzz", "--family", "linear_full", "--seed", 1, "--json", "report.json"]


def report():
    return json.loads(Path("report.json").read_text())


def leak_big_checkpoints(original, kind, sequence):
    for key in [key for key in kind.big.private if key[0] is sequence and sequence.reason == "abort"]:
        del kind.big.private[key]
    original(kind, sequence)


def misreport(original, tiers, sequence):
    original(tiers, sequence)
    sequence.hits = type(sequence.hits)(sequence.hits.device)


def test_a_default_search_reaches_every_required_path_and_finds_nothing(cli):
    assert cli(*FUZZ)[0] == 0
    assert all(report()["paths"][path] for path in REQUIRED)
    assert not Path(".hybridcheck/failures").exists()


def test_a_search_that_misses_a_path_is_inconclusive_and_says_which(cli):
    status, output = cli(*FUZZ, "--schedules", 1)
    assert (status, report()["verdict"]) == (3, "inconclusive")
    assert "never reached device hit, " in output


def test_a_seed_gives_the_same_search(cli):
    reports = []
    for _ in range(2):
        cli(*FUZZ, "--schedules", 15)
        reports.append((report()["paths"], report()["stats"]["requests"]))
    assert reports[0] == reports[1]


def test_each_of_two_faults_is_reported_once_shrunk_saved_and_replayed_first(cli, monkeypatch):
    wrap(monkeypatch, Recurrent, "release", leak_big_checkpoints)
    wrap(monkeypatch, CpuCache, "load", misreport)
    status, output = cli(*FUZZ, "--schedules", 150, "--mode", "normal")
    files = {finding["signature"]: finding["case_file"] for finding in report()["findings"]}
    assert status == 1
    assert len(files) == len(report()["findings"])
    assert report()["stats"]["schedules"] == 150
    for signature in ("accounting.leak.big-checkpoints", "hit.reported.host.too-low"):
        [saved] = load_cases([Path(files[signature])])
        assert len(saved.case.steps) <= 5
        assert f"Replay: hybridcheck verify {saved.path} " in output
        assert cli("verify", saved.path)[0] == 1

    assert cli(*FUZZ, "--schedules", 1, "--mode", "normal")[0] == 1
    assert {finding["signature"] for finding in report()["findings"]} == set(files)


def test_an_interrupted_search_keeps_what_it_has(cli, monkeypatch):
    def interrupt(original, fuzzer, case):
        if fuzzer.report.results:
            raise KeyboardInterrupt
        return original(fuzzer, case)

    wrap(monkeypatch, CpuCache, "load", misreport)
    wrap(monkeypatch, Fuzzer, "_try", interrupt)
    assert cli(*FUZZ)[0] == 1
    assert report()["inconclusive"][0] == "the run was interrupted"


@settings(max_examples=100)
@given(case=cases("linear_full", frozenset()))
def test_generated_cases_are_valid_and_ask_only_for_what_the_target_has(case):
    validate(case)
    assert Capabilities("", ("linear_full",), ("witness",), ("normal",), frozenset()).lacks(case) == []


def test_shrinking_keeps_only_what_the_failure_needs():
    turn = {"submit": {"id": "c", "prompt": [["A", 9], {"output": "a"}], "max_new_tokens": 3, "namespace": "x"}}
    case = make_case(submit("a", 9), "drain", submit("b", 9), {"abort": "a"}, turn, {"abort": "c"}, mtp_step=1)
    small = shrink(case, lambda case: any(getattr(step, "abort", None) == "c" for step in case.steps))
    assert small == make_case(submit("c", 9, max_new_tokens=1), {"abort": "c"})
