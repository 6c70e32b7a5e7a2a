"""LightLLM's own router, scheduler, caches and PD transfers, with the witness as the model."""

from hybridcheck.session import Capabilities, Driver, Feature, Tree, UsageError

from .shape import shape_of

# Its images' tokens lie beyond its vocabulary too, so large IDs need no larger one.
FEATURES = "pause delay stop tp dp host storage failed-disk lost-page pd-faults large-ids engine-options exact-pools"
UNTESTED = (
    "CUDA streams and the overlapped scheduler, HTTP and the PD master, the model's layers and their kernels, "
    "sampling, and DP's balancer and sharing"
)
# From the refactor that renamed "linear att" to "hybrid".
RENAMES = {
    "_linear_match_radix_cache": "_hybrid_match_radix_cache",
    "linear_att_token_hash_list": "hybrid_token_hash_list",
    "linear_att_len_to_big_page_id": "hybrid_len_to_big_page_id",
    "tail_linear_att_small_page_buffer_id": "tail_small_page_buffer_id",
    "linear_att_big_page_buffers": "big_page_buffers",
    "linear_att_small_page_buffers": "small_page_buffers",
}


def describe(tree: Tree) -> Capabilities:
    if not tree.files_with("big_page"):
        raise UsageError(f"{tree.title} has no radix cache for hybrid attention; use a commit from June 2026 on")
    has_drafts, has_pd = (bool(tree.files_with(word)) for word in ("qwen3_5_mtp", "--pd_kv_page_size"))
    shape = shape_of(tree)
    own: dict[Feature, bool] = {"mtp": has_drafts, "paged-kv": shape.is_paged}
    return Capabilities(
        f"{tree.title} on CPU, with Triton's kernels in NumPy",
        ("linear_full",),
        ("witness",),
        ("normal", "pd") if has_pd else ("normal",),
        frozenset(FEATURES.split()),  # type: ignore[arg-type]
        untested=UNTESTED,
        family_features={"linear_full": frozenset(feature for feature in own if own[feature])},
        needs_draft_room=True,  # which its launcher sees to
        lists_cache=True,
        page_layout="lightllm's states" if shape.has_states else "lightllm",
        untried_shape=str(shape),  # both have run only as imitations
    )


DRIVER = Driver(describe, ("steps", "holds", "host", "handoffs", "evictions"), ("audit", "poison"), renames=RENAMES)
