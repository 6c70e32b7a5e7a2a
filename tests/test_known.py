import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from hybridcheck.schedule.files import format_case
from hybridcheck_engine.worker import Worker
from support import make_case, submit, wrap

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
    assert output.startswith("EXCUSED hit.reported.device.after-pause, in 1 run: tracked upstream\n")


def test_it_does_not_mask_another_miscount_of_the_same_tier(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch, excess=1)
    assert verify(AFTER_PAUSE)[0] == 1


def test_it_can_be_limited_to_one_case(verify, monkeypatch):
    count_resumes_as_hits(monkeypatch)
    assert [verify(AFTER_PAUSE | {"case": name})[0] for name in ("paused", "other")] == [0, 1]


def test_an_entry_that_no_longer_fires_is_reported(verify):
    status, output = verify(AFTER_PAUSE)
    assert status == 0
    assert output.startswith("NOT SEEN hit.reported.device.after-pause ")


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
