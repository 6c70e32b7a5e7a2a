import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from hybridcheck.checks import lockstep
from hybridcheck.cli.commands import app
from hybridcheck.schedule.files import format_case
from hybridcheck_engine.kinds.full_kv import FullKV
from support import ROOT, make_case, submit, wrap

REPEAT = make_case(submit("a", 39), "drain", submit("b", 39))


def save(case):
    Path("my case.yaml").write_text(format_case(case))
    return "my case.yaml"


def test_the_refactor_schedule_gives_608_identical_token_ids_per_model(tmp_path):
    command = [
        Path(sys.executable).with_name("hybridcheck"),
        "verify",
        ROOT / "cases/linear_full/checkpoint_refactor.yaml",
    ]
    done = subprocess.run([*command, "--json", "report.json"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith("PASS: "), done.stderr) == (0, True, "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["findings"], report["stats"]["requests"]) == ("pass", [], 76)
    for model in ("witness", "real"):
        normal, pd = (run["requests"] for run in report["runs"] if run["model"] == model)
        assert normal == pd
        assert sum(len(request["tokens"]) for request in normal + pd) == 608
        assert normal[17] == {
            "id": "r18",
            "tokens": normal[5]["tokens"],
            "hits": {"device": 0, "host": 2816, "storage": 0},
        }


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hybridcheck", "--help"], capture_output=True, text=True
    )
    assert "verify" in done.stdout
    assert "torch" not in done.stderr


def test_a_failure_leads_with_the_token_and_gives_the_state_and_a_replay(cli, monkeypatch):
    wrap(monkeypatch, FullKV, "duplicate", lambda *arguments: None)
    status, output = cli("verify", save(REPEAT), "--model", "witness", "--set", "linear_att_cache_size=2")
    assert status == 1
    assert output.startswith("FAIL my case (witness, normal): request b diverges at output token 0 (position 39)\n")
    assert "First wrong state, step 4: request b resumed at 36 from wrong kv for position 32, layer 0" in output
    assert "verify --set linear_att_cache_size=2 'my case.yaml' --model witness --mode normal\n" in output


def test_a_required_path_that_never_ran_is_inconclusive(cli):
    status, output = cli("verify", save(msgspec.structs.replace(REPEAT, requires=("small-page hit", "pause"))))
    assert status == 3
    assert "INCONCLUSIVE my case requires pause, which never ran" in output


def test_a_named_case_that_cannot_run_is_not_a_pass(cli):
    assert cli("verify", save(msgspec.structs.replace(REPEAT, modes=("pd",))), "--mode", "normal")[0] == 3


def test_names_cannot_drive_the_terminal(cli):
    output = cli("verify", save(make_case(submit("\x1b[2J[red]", 9, expect={"device": 4}))))[1]
    assert "request \\x1b[2J[red] reused" in output
    assert "\x1b" not in output + cli("verify", "\x1b[2J.yaml")[1]


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["verify", "absent.yaml"], "absent.yaml: No such file"),
        (["verify", "."], "there is no case here"),
        (["verify", "--set", "host_pages"], "write KEY=VALUE"),
        (["verify", "--set", "host_page=1"], "did you mean `host_pages`?"),
        (["verify", "--ops", "triton"], "needs --device cuda"),
        (["fuzz", "--set", "host_page=1"], "did you mean `host_pages`?"),
        (["verify", "--set", "mtp_step=1", "--set", "mtp_step=2"], "gives mtp_step twice"),
        (["fuzz", "--json", "."], "cannot write (it is a folder)"),
        (["fuzz", "--html", f"{__file__}/page.html"], "test_cli.py does not allow it"),
        (["fuzz", "--json", "out", "--html", "out"], "two reports would go to one file"),
        (["trace", "absent.jsonl", "--target", "http://127.0.0.1"], "only with the witness, so not on a live server"),
        (["fuzz", "--budget", "soon"], "write it like 60s"),
        (["fuzz", "--family", "linear"], "did you mean `linear_full`?"),
    ],
)
def test_bad_usage_exits_2_with_one_line(cli, arguments, part):
    status, output = cli(*arguments)
    assert (status, len(output.splitlines())) == (2, 1)
    assert part in output


def test_cuda_without_a_gpu_is_an_error(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output = cli("verify", "--device", "cuda")
    assert status == 2
    assert "needs a GPU" in output


@pytest.mark.parametrize("command", ["verify", "fuzz"])
def test_a_fault_in_the_harness_exits_2(cli, monkeypatch, command):
    wrap(monkeypatch, lockstep.Lockstep, "follow", lambda *arguments: 1 / 0)
    status, output = cli(command)
    assert status == 2
    assert "ZeroDivisionError" in output
    assert "hybridcheck itself failed" in output


def test_help_groups_the_commands_by_task(cli):
    status, output = cli("--help")
    panels = re.findall(r"─ (\w[\w ]*) ─", output)
    assert (status, panels) == (0, ["Options", "Check a change", "Find and explain bugs", "Set up", "Other tools"])


def test_no_help_shows_a_type_beside_a_flag(cli):
    commands = [[each.callback.__name__] for each in app.registered_commands]
    for words in ([], *commands, ["driver"], ["driver", "copy"], ["driver", "test"]):
        status, output = cli(*words, "--help")
        assert (status, "--help" in output, "<bool>" in output) == (0, True, False), output
