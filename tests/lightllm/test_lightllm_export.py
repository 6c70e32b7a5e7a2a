"""`export`, for LightLLM."""

import sys

from checkouts import INFER_BATCH

from exports import reproduce
from support import ROOT


def test_the_script_fails_on_lightllms_own_server_and_passes_with_the_fix(cli, unpack, tmp_path, monkeypatch):
    broken, folder = f"lightllm:{unpack()}", tmp_path / "out"
    status, output = cli(
        "export", ROOT / "findings/lightllm/hit_after_pause.yaml", "--target", broken, "--output", folder
    )
    assert status == 0 and "cannot force" not in output, output
    status, output = reproduce(folder, broken, sys.executable, monkeypatch)
    assert status == 1 and "cached tokens, and can have had 0 at most" in output, output
    line = "self.shm_req.prompt_cache_len = self.cur_kv_len"
    fix = "self.shm_req.prompt_cache_len = self.shm_req.prompt_cache_len if self.cur_output_len else self.cur_kv_len"
    fixed = unpack(edits=[(INFER_BATCH, line, fix)] * 5)
    status, output = reproduce(folder, f"lightllm:{fixed}", sys.executable, monkeypatch)
    assert status == 0, output
