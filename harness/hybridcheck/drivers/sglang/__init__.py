"""SGLang's own tokenizer manager, scheduler, model runner, caches and PD queues, with the witness as the model."""

import os
from typing import Any

from hybridcheck.session import Capabilities, Driver, Tree

FAMILIES = ("linear_full", "deepseek_v4", "mla", "full", "window_full", "linear_window_full")
FEATURES = """
    host storage pause namespace delay lost-page failed-disk failed-load overlap lora stop flush priority sessions
    sglang-options pd-faults large-ids engine-options exact-pools tp host-layouts storage-backends
"""
CORE_VARIABLE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"
LEVEL_OPTION = "hybrid_cache_checkpoints_level"
# V4's pools exist only at these sizes, and it takes drafts only from a draft model.
REAL_GEOMETRY = {"deepseek_v4": {"page_size": 256, "compress_ratios": (4, 128), "sliding_window": 128}}
UNTESTED = "SGLang's attention kernels, CUDA graphs, V4's compressor plans, unequal TP in PD, and real draft models"
NOT_SHOWN = {
    "steps_in_flight": "SGLang leaves that to the order of its streams, and here a forward pass ends as it is launched",
    "reported_tiers": "SGLang counts all that it fetched as storage's, so only the total of a reported hit is checked",
    "reported_hits_after_retraction": "on a decode node they are not checked once a request is retracted or aborted",
}


def tree_core(tree: Tree) -> str:
    """A checkout's Rust core is not built, and a change to the Python one should be what runs."""
    return os.environ.get(CORE_VARIABLE, "python" if tree.is_named else "default")


def has_eagle(tree: Tree) -> bool:
    """Before it had this, it called its kernels in ways that have no stand-in."""
    return bool(tree.files_with("def build_tree_kernel_efficient_func"))


def has_dflash(tree: Tree) -> bool:
    """Whether a draft model can write its own KV."""
    return bool(tree.files_with("attn.write_context_kv"))


def describe(tree: Tree) -> Capabilities:
    fixed: dict[str, dict[str, Any]] = {**REAL_GEOMETRY}
    if not tree.files_with(LEVEL_OPTION):
        fixed["linear_full"] = fixed["linear_window_full"] = {LEVEL_OPTION: 2}
    fixed = {family: fixed.get(family, {}) | {"decode_tp": None} for family in FAMILIES}
    features: set[Any] = {*FEATURES.split()}
    if tree.files_with("kv_event_lora_names"):  # or two adapters' blocks would be announced as one
        features.add("kv-events")
    if tree.files_with("class ChainAllocator"):  # earlier unified pools were built in another way
        features.add("unified-memory")
    if has_eagle(tree):
        features.add("eagle")
    if has_dflash(tree):
        features.add("dflash")
    return Capabilities(
        f"the scheduler of {tree.title} with its {tree_core(tree)} tree core, on CPU",
        FAMILIES,
        ("witness",),
        ("normal", "pd"),
        frozenset(features),
        follows_policy=False,
        untested=UNTESTED,
        family_features={family: frozenset({"mtp"}) for family in FAMILIES if family not in REAL_GEOMETRY},
        policies=dict.fromkeys(FAMILIES, "sglang"),
        not_shown=NOT_SHOWN,
        lists_cache=tree_core(tree) == "python",  # the Rust core does not show its nodes
        page_layout="sglang",
        fixed=fixed,
    )


DRIVER = Driver(
    describe,
    ("steps", "adapters", "host", "handoffs", "restores", "pauses", "evictions"),
    ("audit", "contents", "limits"),
    oldest_release="0.5.22",
    renames={"reconstruct_indices_from_tree_mask_func": "reconstruct_indices_from_tree_mask"},
)
