"""`--jobs`, and searches over pytest-xdist's gateways."""

import json
import os
import socket
import subprocess
import sys

from hybridcheck.core.jobs import Flag, in_processes, take_a_gpu
from support import ROOT


def run_alone(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_jobs_share_the_cases_and_give_one_report(tmp_path):
    status, output = run_alone(tmp_path, "hybridcheck", "verify", ROOT / "cases/mla", "--jobs", 2, "--json", "out.json")
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (status, len(runs), len({run["case"] for run in runs})) == (0, 14, 4), output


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


def test_one_jobs_first_finding_stops_the_others():
    flag = Flag()

    def work(index):
        while not flag.update(index == 1):
            os.sched_yield()
        return index

    assert in_processes(work, 2) == [0, 1]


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
