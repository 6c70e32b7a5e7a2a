"""`export`, for SGLang."""

import os

import pytest

from engines import checkout_of, parsed_flags, rewrite
from exports import reproduce, server_flags
from support import ROOT

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]


@pytest.mark.soak
def test_the_script_fails_on_sglangs_own_pd_pair_and_passes_with_the_fix(cli, tmp_path, monkeypatch):
    case, folder = ROOT / "findings/sglang_scheduler/retraction.yaml", tmp_path / "out"
    status, output = cli("export", case, "--target", "sglang", "--python", PYTHON, "--output", folder)
    assert status == 0 and "survives at SGLang's default sizes" in output, output
    assert "pull/39743" in (folder / "report.md").read_text()
    assert parsed_flags("sglang", PYTHON, tmp_path, server_flags(folder)[1])["disaggregation_mode"] == "decode"
    status, output = reproduce(folder, "sglang", PYTHON, monkeypatch)
    assert status == 1 and "and alone it has" in output, output

    package = checkout_of("sglang", PYTHON, tmp_path / "fixed")
    choice = "        if process_last_batch_early:\n"
    may_retract = "envs.SGLANG_TEST_RETRACT.get() or not self.running_batch.check_decode_mem()"
    fix = f"        if self.last_batch and ({may_retract}):\n            process_last_batch_early = True\n"
    path = package / "srt/disaggregation/decode.py"
    rewrite(path, f"    {choice}", "".join(f"    {line}" for line in (fix + choice).splitlines(keepends=True)))
    status, output = reproduce(folder, f"sglang:{package.parent}", PYTHON, monkeypatch)
    assert status == 0, output
