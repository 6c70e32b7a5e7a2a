"""vLLM's own engine, scheduler, GPU runner, offloading worker and PD connectors, with the witness as the model."""

from typing import Any

from hybridcheck.session import Capabilities, Driver, Tree

FAMILIES = ("linear_full", "window_full", "linear_window_full", "deepseek_v4", "full")
FEATURES = """
    mtp pause namespace delay overlap lora media stop flush priority state-shapes host tiny-host-pages failed-copy
    failed-load inner-checkpoints vllm-options partial-hits retention connector-drafts kv-events lost-page pd-faults
    slow-router large-ids engine-options exact-pools mooncake draft-modules secondary-tier tp
"""
NEWER_FEATURES = {  # with a word of each
    "mooncake-pull": "MooncakePullConnector",
    "mooncake-layerwise": "MooncakeLayerwiseRequestHandler",
    "store-triggers": "ON_PREEMPTION",
}
NOT_SHOWN = {
    "steps_in_flight": "vLLM frees their blocks on purpose. A copy that races with such a step leaves wrong cells",
    "reported_hits_after_failed_loads": "vLLM then reports what it tried to load, or the request's last start",
}


def describe(tree: Tree) -> Capabilities:
    features: set[Any] = {*FEATURES.split(), *(each for each, word in NEWER_FEATURES.items() if tree.files_with(word))}
    return Capabilities(
        f"the engine and GPU runner of {tree.title}, on CPU",
        FAMILIES,
        ("witness",),
        ("normal", "pd"),
        frozenset(features),
        follows_policy=False,
        untested="vLLM's attention and GDN kernels, CUDA graphs, PP, DP, unequal TP in PD, and real draft models",
        policies=dict.fromkeys(FAMILIES, "vllm"),
        not_shown=NOT_SHOWN,
        lists_cache=True,
        page_layout="vllm",
        fixed={family: {"decode_tp": None} for family in FAMILIES},
    )


DRIVER = Driver(
    describe,
    ("keys", "steps", "hazards", "host", "connector", "handoffs", "pauses", "evictions"),
    ("audit", "limits"),
    oldest_release="0.34",
    renames={"get_prefill_checkpoint_alignment": "get_cache_checkpoint_alignment"},
)
