"""Commits of LightLLM, unpacked from the clone that LIGHTLLM_REPO names. The clone itself is only read."""

import re
import shutil
import subprocess

from support import ROOT

CURRENT = "87881ae7"
KNOWN = ROOT / "examples/lightllm_known.yaml"
REFACTOR = ROOT / "cases/linear_full/checkpoint_refactor.yaml"
TREE = "server/router/dynamic_prompt/linear_att_radix_cache.py"
INFER_BATCH = "server/router/model_infer/infer_batch.py"
BACKENDS = "server/router/model_infer/mode_backend"
OPERATOR = "common/kv_cache_mem_manager/operator/linear_att.py"
RENAMES = {
    "LinearAttPagedRadixCache": "CheckpointTree",
    "LinearAttPagedTreeNode": "Page",
    "ReqManagerForMamba": "HybridRequests",
    "LinearAttCacheManager": "StatePool",
    "KvCacheAllocator": "Slots",
    "_linear_match_radix_cache": "_find_prefix",
    "free_a_req_mem": "release",
    "get_state_cache": "state_at",
    "get_mamba_cache": "layer_state",
    "shared_kv_node": "held_node",
    "cur_kv_len": "num_computed",
    "big_page_buffer_idx": "big_slot",
    "node_prefix_total_len": "end",
    "cpu_cache_handle_queue": "offloads",
}
MOVES = {TREE: "server/router/dynamic_prompt/checkpoint_tree.py", INFER_BATCH: "server/router/model_infer/context.py"}


def unpack_into(folder, repository, commit, edits=()):
    archive = subprocess.run(["git", "-C", repository, "archive", commit, "lightllm"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return edit(folder, edits)


def edit(folder, edits):
    """An edit is a file, a text and its replacement, which is made where the text first stands."""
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


def refactor(folder):
    rename(folder, {rf"\b{old}\b": new for old, new in RENAMES.items()})
    rename(folder, {r"\blinear_att_radix_cache import": "checkpoint_tree import", r"\.infer_batch\b": ".context"})
    for old, new in MOVES.items():
        shutil.move(folder / "lightllm" / old, folder / "lightllm" / new)
    return folder
