"""`--jobs`, searches over pytest-xdist's gateways, and `trace`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hybridcheck.jobs import take_a_gpu
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.tiers.host_pool import HostPool
from support import ROOT, wrap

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


def run_alone(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_jobs_share_the_cases_and_give_one_report(tmp_path):
    status, output = run_alone(tmp_path, "hybridcheck", "verify", ROOT / "cases/mla", "--jobs", 2, "--json", "out.json")
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (status, len(runs), len({run["case"] for run in runs})) == (0, 12, 3), output


def test_jobs_search_different_schedules_and_report_a_finding_once(tmp_path):
    search = ["hybridcheck", "fuzz", "--target", "fault:row-freed-between-chunks", "--seed", 1, "--json", "out.json"]
    status, output = run_alone(tmp_path, *search, "--schedules", 21, "--jobs", 2)
    report = json.loads((tmp_path / "out.json").read_text())
    signatures = [finding["signature"] for finding in report["findings"]]
    assert (status, report["stats"]["schedules"], signatures.count("accounting.two-owners.request-rows")) == (
        1,
        21,
        1,
    ), output


def test_workers_take_the_visible_gpus_in_turn(monkeypatch):
    taken = []
    for index in range(3):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
        take_a_gpu(index)
        taken.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert taken == ["4", "6", "4"]


GATEWAY = """
import socket, sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
socketserver.startserver(socket.socket(fileno=int(sys.argv[1])), loop=False)
"""


def test_two_socket_workers_search_different_seeds_and_give_one_report(tmp_path):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    servers = [
        subprocess.Popen([sys.executable, "-c", GATEWAY, str(each.fileno())], pass_fds=[each.fileno()], cwd=tmp_path)
        for each in listeners
    ]
    try:
        gateways = [word for each in listeners for word in ("--tx", f"socket=127.0.0.1:{each.getsockname()[1]}")]
        options = ["--hybridcheck-seeds=0:4", "--hybridcheck-schedules=12", "--hybridcheck-json=out.json", "-v", "-d"]
        options += ["--hybridcheck-target=fault:first-token-of-the-last-tenant", "-p", "no:cacheprovider"]
        status, output = run_alone(tmp_path, "pytest", "--pyargs", "hybridcheck.search_tests", *options, *gateways)
    finally:
        for listener, server in zip(listeners, servers, strict=True):
            listener.close(), server.kill(), server.wait()
    report = json.loads((tmp_path / "out.json").read_text())
    assert (status, report["seeds"], report["stats"]["schedules"]) == (1, [0, 1, 2, 3], 48), output
    assert [finding["signature"] for finding in report["findings"]].count("token.first-token-handoff") == 1
    assert all(text in output for text in ("[gw0]", "[gw1]", "family: mla"))


@pytest.fixture
def trace(cli):
    def run(*options, text=TEXT):
        Path("a trace.jsonl").write_text(text, newline="")
        status, output = cli("trace", "a trace.jsonl", "--json", "out.json", *options)
        return status, output, json.loads(Path("out.json").read_text()) if status != 2 else None

    return run


@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_a_trace_is_replayed_under_eviction_with_a_hit_rate_for_each_tier(trace, mode):
    status, output, report = trace(*SMALL, "--mode", mode)
    assert (status, report["stats"]["requests"]) == (0, len(LINES)), output
    assert sum(report["hit_tokens"].values()) == sum(line["input_length"] for line in LINES)
    assert min(report["hit_tokens"]["device"], report["hit_tokens"]["host"], report["paths"]["device eviction"]) > 0


@pytest.mark.parametrize("family", ["deepseek_v4", "mla", "full"])
def test_every_family_can_replay_one(trace, family):
    status, output, report = trace(
        "--family", family, "--limit", 8, "--set", "device_tokens=9000", "--set", "host_pages=64"
    )
    assert (status, report["stats"]["requests"]) == (0, 8), output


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


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no request"),
        ('\n{"input_length": 600, "output_length": 1, "hash_ids": [0]}', ":2: "),
        ('{"input_length": 1000000000000, "output_length": 1, "hash_ids": [0]}', "input_length"),
        ("input_length,output_length", ":1: "),
    ],
)
def test_a_bad_trace_names_its_line(trace, text, cause):
    status, output, _ = trace(text=text)
    assert (status, cause in output) == (2, True), output
