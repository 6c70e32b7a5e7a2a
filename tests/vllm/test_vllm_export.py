"""`export`, for vLLM."""

import subprocess

import pytest
from vllm_cases import MARKS, PYTHON

from engines import checkout_of, parsed_flags, rewrite
from exports import reproduce, server_flags
from support import ROOT

pytestmark = MARKS


@pytest.fixture
def export(cli, tmp_path):
    def run(name):
        options = ["--target", "vllm", "--python", PYTHON, "--output", "out"]
        status, output = cli("export", ROOT / f"findings/vllm/{name}.yaml", *options)
        assert status == 0, output
        return tmp_path / "out", output

    return run


def test_a_defect_at_default_sizes_is_grown_to_them_in_flags_that_vllm_takes(export, tmp_path):
    folder, output = export("window_of_repeated_token")
    assert "survives at vLLM's default sizes" in output and "it needs: prefill/decode disaggregation." in output
    report = (folder / "report.md").read_text()
    assert "vLLM 0.36.0" in report and "N - W + 1" in report and "a sliding window of 128 tokens" in report
    compile((folder / "reproduce.py").read_text(), "reproduce.py", "exec")
    prefill, decode = server_flags(folder)
    assert "kv_producer" in str(prefill) and "--num-gpu-blocks-override" not in decode
    assert parsed_flags("vllm", PYTHON, tmp_path, decode)["block_size"] == "16"


def test_the_script_fails_on_vllms_own_server_and_passes_with_the_fix(export, tmp_path, monkeypatch):
    folder, _ = export("no_room_for_hit")
    status, output = reproduce(folder, "vllm", PYTHON, monkeypatch, "--timeout", "20", max_model_len=4100)
    assert status == 1 and "Request b fails among the others" in output, output
    package = checkout_of("vllm", PYTHON, tmp_path / "fixed")
    refusal = "                    stopped_on_kv = True\n                    break\n"
    fix = "                    if not self.running:\n                        request.prefix_cache_hit_limit = 0\n"
    rewrite(package / "v1/core/sched/scheduler.py", refusal, fix + refusal)
    status, output = reproduce(folder, f"vllm:{package.parent}", PYTHON, monkeypatch, max_model_len=4100)
    assert status == 0, output


def test_a_timing_that_no_client_can_force_gets_a_test_on_the_scheduler(export):
    folder, output = export("keyed_and_never_run")
    assert "a timing that no client can force" in output and "priority scheduling" in output
    test = folder / "test_scheduler.py"
    failed = subprocess.run([PYTHON, test], capture_output=True, text=True)
    assert "request a reads KV for position" in failed.stdout, failed.stderr
    rewrite(test, "'num_gpu_blocks_override': 9", "'num_gpu_blocks_override': 20")
    assert subprocess.run([PYTHON, test], capture_output=True).returncode == 0


def test_a_failure_that_matches_a_record_links_to_it(cli):
    status, output = cli(
        "verify", ROOT / "findings/vllm/write_never_comes.yaml", "--target", "vllm", "--python", PYTHON
    )
    assert status == 1 and "docs/findings.md#write_never_comes and https://github.com/vllm-project" in output, output
