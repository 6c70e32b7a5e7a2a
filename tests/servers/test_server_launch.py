"""Starting and stopping servers, and the files that say how."""

import asyncio
import json
import re
import shlex
import signal
import sys
from contextlib import closing
from pathlib import Path

import doubles
import pytest
import yaml

from hybridcheck.core.errors import UsageError
from hybridcheck.servers.deployment import load_deployment
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.server import Server
from support import ROOT, submit

SCRIPT = f"{shlex.quote(sys.executable)} {shlex.quote(doubles.__file__)}"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def pids_in_logs(tmp_path):
    return [
        int(pid)
        for log in tmp_path.glob(".hybridcheck/logs/*/*.log")
        for pid in re.findall(r"pid (\d+)", log.read_text())
    ]


def assert_gone(pids):
    assert pids
    assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []


def test_a_launched_server_is_restarted_after_a_crash_and_an_interrupt_keeps_that_finding(run, tmp_path, scratch):
    steps = [submit("a", 78), "drain", submit("b", 78)]
    (tmp_path / "interrupts.yaml").write_text(yaml.safe_dump({"format": 1, "family": "server", "steps": steps}))
    steps = [submit("a", 77), "drain", submit("b", 77)]
    command = f"{SCRIPT} SGLang {{port}}"
    status, output, report = run("verify", "case.yaml", "interrupts.yaml", "--launch", command, steps=steps)
    assert (status, report["signatures"]) == (1, ["crash.server-died"]), output
    assert ("status 7" in output, "was interrupted" in output) == (True, True), output
    assert (len(pids_in_logs(tmp_path)), list(scratch.iterdir())) == (2, [])
    assert_gone(pids_in_logs(tmp_path))


def test_a_server_that_does_not_start_again_ends_the_run_and_keeps_its_finding(run):
    once = f"sh -c 'mkdir started && exec \"$@\"' sh {SCRIPT} SGLang {{port}}"
    steps = [submit("a", 77), "drain", submit("b", 77)]
    status, output, report = run("verify", "case.yaml", "case.yaml", "--launch", once, steps=steps)
    assert (status, report["signatures"], "did not start again" in output) == (1, ["crash.server-died"], True), output


def test_a_deployment_starts_in_order_and_is_stopped_when_a_later_process_fails(run, tmp_path):
    check_first = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).status); sys.exit(3)"
    processes = [
        {"name": "first", "command": f"{SCRIPT} Vllm {{port}}"},
        {
            "name": "second",
            "command": f"{sys.executable} -c '{check_first}' http://127.0.0.1:{{first.port}}/health {{port}}",
        },
    ]
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"format": 1, "processes": processes}))
    status, output, _ = run("verify", "--launch", "two.yaml")
    assert (status, bool(re.search("second ended with status 3 .*: 200", output))) == (2, True), output
    assert_gone(pids_in_logs(tmp_path))


def test_a_process_may_listen_on_another_loopback_address(run, tmp_path):
    processes = [{"name": "node", "host": "127.0.0.2", "command": f"{SCRIPT} Vllm {{port}} {{node.host}}"}]
    (tmp_path / "one.yaml").write_text(yaml.safe_dump({"format": 1, "processes": processes}))
    status, output, _ = run("verify", "case.yaml", "--launch", "one.yaml")
    assert status == 0, output


def test_sigterm_cancels_the_work_in_flight(serve):
    async def work():
        signal.raise_signal(signal.SIGTERM)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    cancelled, previous = [], signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        closing(Server(serve(doubles.SGLang).url, ServerOptions(), print)) as server,
        pytest.raises(KeyboardInterrupt),
    ):
        server.run(work())
    assert (cancelled, signal.signal(signal.SIGTERM, previous)) == ([True], signal.default_int_handler)


@pytest.mark.parametrize("path", sorted((ROOT / "examples/deployments").iterdir()), ids=lambda path: path.stem)
def test_the_shipped_deployments_load_and_bind_to_loopback(monkeypatch, path):
    monkeypatch.setenv("MODEL", "model")
    processes = load_deployment(str(path)).processes
    for process in processes:
        host = re.search(r"--host (\S+)", process.command)[1].replace("{host}", process.host)
        is_lightllm = "lightllm" in process.command
        is_a_node = is_lightllm and process.name in ("prefill", "decode")  # which ends if it is given the usual one
        assert host == process.host == ("127.0.0.2" if is_a_node else "127.0.0.1")
        assert ("--running_max_req_size 16" in process.command) == (is_lightllm and process.name != "master")
    assert [process.name for process in processes if process.name in ("prefill", "decode")] in (
        [],
        ["prefill", "decode"],
    )


def test_an_editors_bom_and_crlf_change_nothing_in_a_deployment(tmp_path):
    text = "format: 1\nprocesses:\n  - name: 模型\n    command: >\n      serve {port}\n      '{\"a\": 1}' ${HOME}\n"
    (clean := tmp_path / "clean.yaml").write_text(text)
    (edited := tmp_path / "mon déploiement.YML").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_deployment(str(edited)) == load_deployment(str(clean))


@pytest.mark.parametrize(
    ("keys", "process", "cause"),
    [
        ({"format": 2}, {}, "upgrade hybridcheck"),
        ({"api": "sglong"}, {}, "did you mean `sglang`"),
        ({"start_seconds": 10**12}, {}, "86400"),
        ({"entry": "b"}, {}, "no process `b`"),
        ({"ready": "/a\nb"}, {}, "no route"),
        ({}, {"host": "0.0.0.0"}, "use a loopback address"),
        ({}, {"redy": "/"}, "did you mean `ready`"),
        ({}, {"name": "../a"}, "cannot name a log file"),
        ({}, {"env": {"A=B": "1"}}, "`=` in its name"),
        ({}, {"command": "serve {port} \0"}, "NUL"),
        ({}, {"command": "serve {port} {nccl_port} {a.ncl_port}"}, "did you mean `a.nccl_port`"),
    ],
)
def test_a_mistake_in_a_deployment_is_named_before_anything_starts(tmp_path, keys, process, cause):
    processes = [{"name": "a", "command": "serve {port}"} | process]
    (path := tmp_path / "deployment.json").write_text(json.dumps({"format": 1, "processes": processes} | keys))
    with pytest.raises(UsageError, match=cause):
        load_deployment(str(path))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--launch", "server --port 80"], "{port}"),
        (["--launch", "server {port} {dri}"], "did you mean `dir`"),
        (["--launch", "server {port} 'open"], "open quote"),
        (["--launch", "no-such-program {port}"], "cannot be run"),
        (["--launch", ROOT / "examples/deployments/sglang.yaml"], "set MODEL"),
        (["--target", "http://user:secret@127.0.0.1:1"], "HYBRIDCHECK_API_KEY"),
        (["--target", "http://127.0.0.1:1", "--api", "sglong"], "sglang"),
        (["--target", "http://127.0.0.1:1", "--set", "host_pages=1"], "--set"),
        (["--allow-flush"], "for a live server"),
    ],
)
def test_bad_usage_names_its_cause(cli, monkeypatch, arguments, cause):
    monkeypatch.delenv("MODEL", raising=False)
    status, output = cli("verify", *arguments)
    assert (status, cause in output, "secret" in output) == (2, True, False), output
