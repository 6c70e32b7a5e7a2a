import gzip
import json
import shlex
from pathlib import Path

import pytest

from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.tiers.host_pool import HostPool
from support import INPUTS, read_report, wrap

SMALL = ["--set", "device_tokens=9000", "--set", "linear_att_page_block_num=2", "--set", "host_pages=40"]
# Three conversations that take turns, each growing by a block. Together they do not fit on the device.
LINES = [
    {
        "timestamp": 0,
        "input_length": 512 * turn + 3000,
        "output_length": turn,
        "hash_ids": [0, *range(100 * who, 100 * who + turn + 5)],
    }
    for turn in range(4)
    for who in (1, 2, 3, 3, 4)
]
TEXT = "".join(f"{json.dumps(line)}\n" for line in LINES)


@pytest.fixture
def trace(cli):
    def run(*options, text=TEXT):
        Path("a trace.jsonl").write_text(text, newline="")
        status, output = cli("trace", "a trace.jsonl", "--json", "out.json", *options)
        return status, output, json.loads(Path("out.json").read_text()) if status != 2 else None

    return run


def test_a_trace_is_replayed_under_eviction_with_a_hit_rate_for_each_tier(trace):
    status, output, report = trace(*SMALL)
    assert (status, report["stats"]["requests"], [*report["hit_tokens"]]) == (0, 2 * len(LINES), ["normal", "pd"]), (
        output
    )
    for tokens in report["hit_tokens"].values():
        assert sum(tokens.values()) == sum(line["input_length"] for line in LINES)
        assert min(tokens["device"], tokens["host"], report["paths"]["device eviction"]) > 0


def test_a_planted_fault_shows_in_a_trace_and_in_its_mode_only(trace):
    faulty = [
        "--target",
        "fault:handoff-skips-the-ring",
        "--family",
        "deepseek_v4",
        "--limit",
        2,
        "--set",
        "host_pages=0",
    ]
    assert [trace(*faulty, "--mode", mode)[0] for mode in ("normal", "pd")] == [0, 1]


@pytest.mark.parametrize("family", ["deepseek_v4", "mla", "full"])
def test_every_family_can_replay_one(trace, family):
    status, output, report = trace(
        "--family", family, "--limit", 8, "--set", "device_tokens=9000", "--set", "host_pages=64"
    )
    assert (status, report["stats"]["requests"]) == (0, 16), output


@pytest.mark.parametrize(
    ("owner", "method", "signature"),
    [(FullKV, "unpack", "state.resumed.kv"), (HostPool, "is_ready", "hit.lost.host")],
)
def test_a_trace_can_fail(trace, monkeypatch, owner, method, signature):
    wrap(monkeypatch, owner, method, lambda *arguments: None)
    status, output, report = trace(*SMALL)
    assert (status, report["findings"][0]["signature"]) == (1, signature), output


def test_a_trace_as_people_save_it_gives_the_same_result(trace):
    saved = "\ufeff" + "\r\n\r\n".join(json.dumps(line).replace(" ", "\t") for line in LINES)
    assert trace(*SMALL, text=saved)[2]["hit_tokens"] == trace(*SMALL)[2]["hit_tokens"]


def test_a_gzipped_trace_gives_the_same_result_and_a_cut_one_is_refused(cli, trace):
    packed = gzip.compress(TEXT.encode())
    Path("whole.jsonl.gz").write_bytes(packed), Path("cut.jsonl.gz").write_bytes(packed[:-20])
    assert cli("trace", "whole.jsonl.gz", "--json", "r.json", *SMALL)[0] == 0
    assert read_report()["hit_tokens"] == trace(*SMALL)[2]["hit_tokens"]
    status, output = cli("trace", "cut.jsonl.gz")
    assert (status, "not a whole gzip file" in output) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no request"),
        ('\n{"input_length": 600, "output_length": 1, "hash_ids": [0]}', ":2: "),
        ('{"input_length": 1000000000000, "output_length": 1, "hash_ids": [0]}', "input_length"),
        ("input_length,output_length", ":1: "),
        ('{"input_length": 1, "input_length": 2, "output_length": 1, "hash_ids": [0]}', "appears twice"),
        ('{"input_lenght": 1, "output_length": 1, "hash_ids": [0]}', "`input_length` is missing"),
    ],
)
def test_a_bad_trace_names_its_line(trace, text, cause):
    status, output, _ = trace(text=text)
    assert (status, cause in output) == (2, True), output


def test_unrelated_blocks_that_begin_alike_are_a_real_hit_with_pages_of_one_token(cli):
    options = ["--family", "full", "--set", "page_size=1", "--mode", "normal"]
    assert cli("trace", INPUTS / "two_requests.jsonl", *options)[0] == 0


def test_a_failure_has_its_signature_a_replay_line_and_a_place_of_its_own_in_junit(cli):
    options = ["--target", "fault:last-token-twice", "--junit", "r.xml"]
    status, output = cli("trace", INPUTS / "two_requests.jsonl", *options)
    [line] = [line for line in output.splitlines() if line.startswith("  Replay: hybridcheck trace ")]
    assert (status, "Signatures: state." in output, 'classname="trace"' in Path("r.xml").read_text()) == (1, True, True)
    assert cli(*shlex.split(line)[2:])[1].splitlines()[0] == output.splitlines()[0]


def test_a_trace_runs_on_an_outside_cache_and_says_that_its_hits_were_not_predicted(cli, outside_code):
    options = ["--family", "full", "--target", "block_adapter:BlockAdapter"]
    status, output = cli("trace", INPUTS / "two_requests.jsonl", *options)
    assert (status, "lost hits (a trace's hits are predicted only" in output) == (0, True), output
