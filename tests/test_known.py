import json
import re
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from hybridcheck import TargetFault, load_report
from hybridcheck.schedule.features import FEATURES
from hybridcheck.schedule.files import format_case
from hybridcheck.schedule.generate import FamilyGenerator
from hybridcheck.schedule.generate.recipe import TEMPLATE_BYTES, small_recipe
from hybridcheck.schedule.validation import is_valid
from hybridcheck.schedule.variants import CONDITIONS
from hybridcheck_engine.worker import Worker
from support import INPUTS, make_case, submit, wrap

AFTER_PAUSE = {"signature": "hit.reported.device.after-pause", "reason": "tracked upstream"}


@pytest.fixture
def verify(cli):
    Path("paused.yaml").write_text(format_case(make_case(submit("a", 39), {"step": 7}, {"pause": "a"})))

    def verify(*entries):
        Path("known.json").write_text(json.dumps({"format": 1, "known": entries}))
        return cli("verify", "paused.yaml", "--model", "witness", "--mode", "normal", "--known", "known.json")

    return verify


def count_resumes_as_hits(monkeypatch, excess=0):
    def match(original, worker, sequence):
        original(worker, sequence)
        sequence.hits = replace(sequence.hits, device=sequence.position + excess)

    wrap(monkeypatch, Worker, "_match", match)


def test_a_known_finding_is_shown_with_its_reason_and_fails_nothing(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    assert verify()[0] == 1
    status, output = verify(AFTER_PAUSE)
    assert status == 0
    assert "\nEXCUSED hit.reported.device.after-pause, in 1 run: tracked upstream\n" in output


def test_it_does_not_mask_another_miscount_of_the_same_tier(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch, excess=1)
    assert verify(AFTER_PAUSE)[0] == 1


def test_it_can_be_limited_to_one_case(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    assert [verify(AFTER_PAUSE | {"case": name})[0] for name in ("paused", "other")] == [0, 1]


def test_an_entry_that_no_longer_fires_is_reported(verify):
    status, output = verify(AFTER_PAUSE, AFTER_PAUSE | {"when": ["pauses"]}, AFTER_PAUSE | {"signature": "hit.old"})
    assert status == 0
    assert "\nNOT SEEN hit.reported.device.after-pause, hit.old (" in output


def test_an_entry_needs_a_reason(verify):
    assert verify({"signature": "x"}) == (2, "error: known.json: at known[0], `reason` is missing; add it\n")


def test_a_search_neither_shrinks_nor_saves_a_known_finding(verify, cli, monkeypatch, depth):
    count_resumes_as_hits(monkeypatch)
    verify(AFTER_PAUSE)
    options = ["--family", "linear_full", "--seed", 0, "--schedules", depth(20, 40), "--known", "known.json"]
    output = cli("fuzz", *options)[1]
    assert "EXCUSED" in output
    assert "FAIL" not in output
    assert not Path(".hybridcheck/failures").exists()


def test_an_entry_excuses_a_finding_that_goes_with_each_of_its_conditions(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    plain = verify(AFTER_PAUSE)
    for when in (["pauses"], [{"any": ["aborts", "pauses"]}]):
        status, output = verify(AFTER_PAUSE | {"when": when, "families": ["linear_full"]})
        assert (status, without_times(output)) == (0, without_times(plain[1]))  # so no replay is counted


def without_times(output):
    return re.sub(r"[\d.]+ ?s\b", "", output)


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"when": ["pauses", "pd"]}, "needs `pd`: this run does not have that"),
        ({"when": ["pauses", "chunking"]}, "needs `chunking`: this one persists without that"),
        ({"when": [{"key": "linear_att_page_block_num", "without": 2}]}, "other than 2`: this one persists"),
        ({"when": [{"key": "linear_att_page_block_num", "value": 1, "without": 2}]}, "1`: this run does not have"),
        ({"when": [{"key": "enable_mixed_chunk", "without": False}]}, "false`: this run does not have that"),
        ({"families": ["mla"]}, "which is only in mla"),
    ],
)
def test_a_finding_that_does_not_need_a_condition_is_new_and_says_so(verify, monkeypatch, limits, words):
    count_resumes_as_hits(monkeypatch)
    # Without chunks the request would have ended before its pause.
    Path("paused.yaml").write_text(
        format_case(make_case(submit("a", 39, max_new_tokens=9), {"step": 7}, {"pause": "a"}))
    )
    status, output = verify(AFTER_PAUSE | limits)
    assert (status, words in " ".join(output.split())) == (1, True), output


def test_one_of_several_entries_with_a_signature_is_enough(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    assert verify(AFTER_PAUSE | {"when": ["aborts"]}, AFTER_PAUSE | {"when": ["pauses"]})[0] == 0


@pytest.mark.parametrize(("has_new_cause", "status"), [(False, 0), (True, 1)])
def test_two_known_causes_in_one_run_are_excused_but_hide_no_third(verify, monkeypatch, has_new_cause, status):
    def match(original, worker, sequence):
        has_cause = worker.config.mtp_step or worker.config.linear_att_page_block_num == 4 or has_new_cause
        if has_cause and len(sequence.request.prompt) == 39:
            raise TargetFault("one-symptom", "of several defects")
        original(worker, sequence)

    wrap(monkeypatch, Worker, "_match", match)
    case = make_case(submit("b", 5), "drain", submit("a", 39), mtp_step=1, linear_att_page_block_num=4)
    Path("paused.yaml").write_text(format_case(case))
    needs = ["drafts", {"key": "linear_att_page_block_num", "without": 2}]
    entries = [{"signature": "crash.one-symptom", "reason": "tracked upstream", "when": [need]} for need in needs]
    assert [verify(entry)[0] for entry in entries] == [1, 1]
    assert verify(*entries)[0] == status


def test_a_replay_that_ends_in_another_crash_is_no_evidence(verify, monkeypatch):
    def match(original, worker, sequence):
        if worker.config.linear_att_page_block_num == 2:
            raise TargetFault("elsewhere", "another defect")
        original(worker, sequence)

    count_resumes_as_hits(monkeypatch)
    wrap(monkeypatch, Worker, "_match", match)
    status, output = verify(AFTER_PAUSE | {"when": ["pauses", {"key": "linear_att_page_block_num", "without": 2}]})
    assert (status, "ended early, in crash.elsewhere" in " ".join(output.split())) == (3, True), output


def test_unless_a_simpler_case_has_the_finding_without_that_crash(verify, monkeypatch):
    def match(original, worker, sequence):
        if not worker.config.mtp_step and len(sequence.request.prompt) == 5:
            raise TargetFault("elsewhere", "another defect")
        original(worker, sequence)
        if worker.config.mtp_step and len(sequence.request.prompt) == 39:
            raise TargetFault("with-drafts", "the known defect")

    wrap(monkeypatch, Worker, "_match", match)
    Path("paused.yaml").write_text(format_case(make_case(submit("b", 5), "drain", submit("a", 39), mtp_step=1)))
    entry = {"signature": "crash.with-drafts", "reason": "tracked upstream", "when": ["drafts"]}
    assert "EXCUSED crash.with-drafts" in (output := verify(entry)[1])
    assert "may be the known defect" not in output


def test_or_the_finding_lasts_without_a_condition_that_the_crash_needs(verify, monkeypatch):
    def match(original, worker, sequence):
        if not worker.config.mtp_step and sequence.request.lora:
            raise TargetFault("elsewhere", "another defect")
        original(worker, sequence)
        if worker.config.mtp_step:
            raise TargetFault("with-drafts", "the known defect")

    wrap(monkeypatch, Worker, "_match", match)
    monkeypatch.setattr("hybridcheck.subjects.experiments.MAX_SIMPLER_CASES", 0)  # as if a long case had used them up
    Path("paused.yaml").write_text(format_case(make_case(submit("a", 39, lora="x"), mtp_step=1)))
    entry = {"signature": "crash.with-drafts", "reason": "tracked upstream", "when": ["drafts"]}
    assert "EXCUSED crash.with-drafts" in (output := verify(entry)[1])
    assert "may be the known defect" not in output


def test_a_known_crash_that_leaves_no_token_to_examine_is_named(verify, monkeypatch):
    def match(original, worker, sequence):
        raise TargetFault("at-once", "the known defect")

    wrap(monkeypatch, Worker, "_match", match)
    status, output = verify({"signature": "crash.at-once", "reason": "tracked upstream"})
    assert (status, "crash.at-once always came first" in " ".join(output.split())) == (3, True), output


def test_a_replay_that_cannot_run_is_no_evidence(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    status, output = verify(AFTER_PAUSE | {"when": [{"key": "device_tokens", "without": 8}]})
    assert (status, "the case would be invalid" in " ".join(output.split())) == (3, True), output


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"when": ["pause"]}, "`pause` is not a known condition; did you mean `pauses`?"),
        ({"when": [{"any": ["drafts", "moon"]}]}, "`moon` is not a known condition"),
        ({"when": [{"key": "pagesize", "without": 2}]}, "did you mean `page_size`?"),
        ({"when": [{"key": "page_size", "without": "two"}]}, '`page_size` cannot be "two"'),
        ({"when": [{"key": "page_size"}]}, "this is no condition"),
        ({"families": ["mamba"]}, "`mamba` is not a known family"),
    ],
)
def test_an_unknown_condition_is_an_error(verify, limits, words):
    status, output = verify(AFTER_PAUSE | limits)
    assert (status, words in output) == (2, True), output


def test_a_search_shrinks_and_saves_a_finding_that_its_entry_does_not_explain(verify, cli, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    verify(AFTER_PAUSE | {"when": ["slow-transfers"]})
    options = ["--family", "linear_full", "--seed", 0, "--schedules", 20, "--known", "known.json", "--stop-at-first"]
    assert cli("fuzz", *options)[0] == 1
    [saved] = Path(".hybridcheck/failures").iterdir()
    assert cli("bisect", saved, "--known", "known.json", "--model", "witness")[0] == 1


@pytest.mark.parametrize(("when", "status"), [(["pd"], 0), (["pd", "concurrency"], 1), (["pd", "host"], 1)])
def test_a_trace_is_replayed_without_each_condition(cli, when, status):
    options = [INPUTS / "two_requests.jsonl", "--target", "fault:handoff-skips-the-ring", "--family", "deepseek_v4"]
    options += ["--set", "host_pages=0", "--mode", "pd", "--known", "known.json", "--json", "out.json"]
    entries = []
    while True:  # a trace stops at the first that is not known
        Path("known.json").write_text(json.dumps({"format": 1, "known": entries}))
        if cli("trace", *options)[0] == 0:
            break
        entries.append({"signature": load_report("out.json")["findings"][0]["signature"], "reason": "old"})
    Path("known.json").write_text(json.dumps({"format": 1, "known": [each | {"when": when} for each in entries]}))
    assert (cli("trace", *options)[0], load_report("out.json")["stats"]["requests"]) == (status, 2)


@pytest.mark.parametrize("name", sorted(CONDITIONS.keys() - {"ranks", "slot-restores"}))
def test_taking_a_condition_away_leaves_a_valid_case_that_does_not_have_it(name):
    remove, random = CONDITIONS[name].remove, Random(0)
    generator = FamilyGenerator("linear_full" if name == "kv-pages" else "linear_window_full", FEATURES | {"paged-kv"})
    recipes = (
        replace(small_recipe(random), templates=tuple(random.randbytes(TEMPLATE_BYTES) for _ in range(8)))
        for _ in range(60)
    )
    plain = [remove(case) for case in map(generator.build, recipes) if remove(case) != case]
    assert plain
    assert all(is_valid(case) and remove(case) == case for case in plain)


def test_the_project_file_gives_the_default_known_file(cli, in_process, tmp_path):
    (tmp_path / "hybridcheck.yaml").write_text("format: 1\nknown: accepted.yaml\n")
    (tmp_path / "accepted.yaml").write_text("format: 1\nknown: [{signature: hit.old, reason: Long known.}]\n")
    arguments = "verify", INPUTS / "one.yaml", "--target", "block_adapter:BlockAdapter"
    assert "NOT SEEN hit.old" in cli(*arguments)[1]
    (tmp_path / "hybridcheck.yaml").write_text("format: 1\nknwon: accepted.yaml\n")
    status, output = cli(*arguments)
    assert (status, "did you mean `known`" in output) == (2, True), output
