"""Commits of LightLLM, unpacked from the clone that LIGHTLLM_REPO names. The clone itself is only read."""

import re
import subprocess

from support import ROOT

CURRENT = "87881ae7"
KNOWN = ROOT / "examples/lightllm_known.yaml"
REFACTOR = ROOT / "cases/linear_full/checkpoint_refactor.yaml"
TREE = "server/router/dynamic_prompt/linear_att_radix_cache.py"
INFER_BATCH = "server/router/model_infer/infer_batch.py"
BACKENDS = "server/router/model_infer/mode_backend"
OPERATOR = "common/kv_cache_mem_manager/operator/linear_att.py"


def unpack_into(folder, repository, commit, edits=()):
    """An edit is a file, a text and its replacement, which is made where the text first stands."""
    archive = subprocess.run(["git", "-C", repository, "archive", commit, "lightllm"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for name, old, new in edits:
        path = folder / "lightllm" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
    return folder


def rename(folder, renames):
    """Patterns, in every file."""
    for path in folder.rglob("*.py"):
        text = path.read_text()
        for old, new in renames.items():
            text = re.sub(old, new, text)
        path.write_text(text)
