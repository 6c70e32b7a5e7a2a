"""A real llama-server with a tiny hybrid model. `make test-llama` finds or installs one."""

import json
import os
import shlex
from pathlib import Path

import pytest

from support import ROOT

SERVER = os.environ.get("LLAMA_SERVER")
pytestmark = [pytest.mark.llama, pytest.mark.skipif(not SERVER, reason="needs LLAMA_SERVER")]
# Later builds have fixed the defects.
IS_9222 = bool(SERVER) and any(Path(SERVER).parent.glob("../conda-meta/llama.cpp-9222-*"))
has_the_defects = pytest.mark.skipif(not IS_9222, reason="needs conda-forge's build 9222")


@pytest.fixture
def command(tmp_path):
    from tiny_gguf import write_model

    def command(architecture="qwen35", options="-np 1 --slot-save-path {dir}"):
        write_model(model := tmp_path / f"{architecture}.gguf", architecture)
        return (
            f"{shlex.quote(SERVER)} -m {model} --host 127.0.0.1 --port {{port}} "
            f"-t 1 --offline --no-webui -c 4096 {options}"
        )

    return command


def test_a_golden_is_recorded_and_then_met_with_other_batch_sizes(cli, command):
    status, output = cli("golden", "record", "--launch", command())
    assert status == 0, output
    status, output = cli("verify", "--launch", command(options="-np 1 -b 128 -ub 64"), "--json", "out.json")
    report = json.loads(Path("out.json").read_text())
    assert report["matches"]["identical token IDs"] == report["matches"]["token IDs"] > 400, output
    assert {finding["signature"] for finding in report["findings"]} <= {"differs.lost-hit"}


def test_a_sliding_window_model_with_four_slots_raises_no_false_alarm(cli, command):
    status, output = cli(
        "fuzz", "--launch", command("gemma3", "-np 4"), "--seed", 1, "--schedules", 25, "--near-ties-pass"
    )
    assert status == 0, output


def test_the_default_slots_which_share_a_context_raise_no_false_alarm(cli, command):
    status, output = cli("verify", "--launch", command(options=""), "--near-ties-pass")
    assert (status, "wider than usual" in output) == (0, True), output


@has_the_defects
def test_a_search_finds_the_wrong_output_after_a_slot_restore(cli, command):
    status, output = cli("fuzz", "--launch", command(), "--seed", 1, "--schedules", 100, "--json", "out.json")
    findings = {finding["signature"]: finding for finding in json.loads(Path("out.json").read_text())["findings"]}
    assert (status, set(findings) - {"crash.server-died"}) == (1, {"diverged.slot-restore"}), output
    steps = Path(findings["diverged.slot-restore"]["case_file"]).read_text()
    assert steps.count("submit") + steps.count("_slot:") <= 6


@has_the_defects
@pytest.mark.parametrize("path", sorted((ROOT / "findings/llama_server").iterdir()), ids=lambda path: path.stem)
def test_each_documented_finding_replays(cli, command, path):
    status, output = cli("verify", path, "--launch", command())
    assert (status, f"Signatures: {path.read_text().split()[1].rstrip(':')}\n" in output) == (1, True), output


@has_the_defects  # it edits a slot file, whose layout is this build's
def test_a_state_one_token_stale_is_caught_256_tokens_later(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from stale_state import count_catches

    assert count_catches(command(), 10, is_stale=True)[0] >= 9
    assert count_catches(command(), 3, is_stale=False) == (0, 0)
