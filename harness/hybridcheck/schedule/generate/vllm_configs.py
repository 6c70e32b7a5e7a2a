"""vLLM's config keys as schedules draw them."""

from typing import Any

from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck_reference.config import Config

RARE_HOST_KEYS = ({"store_threshold": 2}, {"async_init": True})


def vllm_keys(choices: Choices, kind: type[Config], features: frozenset[Feature], host_pages: int) -> dict[str, Any]:
    scale, keys = _geometry(choices, kind)
    block = keys["block_size"]
    keys["chunked_prefill_size"] = choices.pick(64, 64, 48, 32, 24, 16, 15, 12, 7) * scale
    keys |= choices.pick(*[{}] * 5, {"running_max_req_size": 3}, {"long_prefill_token_threshold": block + 3})
    if "mtp" in features and (mtp_step := choices.pick(0, 0, 0, 0, 1, 2, 3)):
        keys["mtp_step"] = min(mtp_step, block - 1) if kind.recurrent else mtp_step
    if "overlap" in features and choices.pick(False, True, True):
        keys["overlap_schedule"] = True
    if "mtp_step" in keys:
        methods = ["mtp", "mtp"]
        if "overlap_schedule" not in keys:
            methods.append("ngram")
        if "draft-modules" in features and keys["mtp_step"] > 1:
            # Seldom with recurrent layers, where known defects end most such runs early.
            methods += ["multi_module_mtp"] * (1 if kind.recurrent else 3)
        keys["speculative_method"] = choices.pick(*methods)
    if host_pages and choices.pick(False, True, True):
        keys["host_pages"] = host_pages
        keys |= choices.pick({}, {}, {"blocks_per_chunk": 2}) | choices.pick({}, {"offload_prompt_only": False})
        keys |= choices.pick(*[{}] * 5, {"eviction_policy": "arc"}, {"eviction_policy": "arc"}, *RARE_HOST_KEYS)
        others: list[dict[str, str]] = [{}] * 6
        if "secondary-tier" in features and "store_threshold" not in keys:
            others += [{"secondary_tier": "fs"}] * 2
        if "store-triggers" in features and not kind.recurrent and "offload_prompt_only" not in keys:
            others.append({"store_trigger": "on_preemption"})
        keys |= choices.pick(*others)
    keys |= choices.pick({}, {"kv_load_failure_policy": "fail"})
    host_buffer = {} if kind.recurrent else {"kv_buffer_device": "cpu"}  # which has no room for a state's padding
    connectors: list[dict[str, str]] = [*[{}] * 6, {"nixl_mode": "push"}, {"nixl_mode": "push"}, host_buffer]
    if "mooncake" in features:
        connectors += [{"pd_connector": "mooncake"}] * 2
    if "mooncake-pull" in features:
        connectors.append({"pd_connector": "mooncake", "mooncake_mode": "pull"})
    keys |= choices.pick(*connectors)
    if "retention" in features and not kind.family.resumes_anywhere:
        interval = None if kind.recurrent else 2 * block  # the newest vLLM takes none for a recurrent state
        keys |= choices.pick({}, {}, *({"prefix_cache_retention_interval": each} for each in (None, interval)))
    if "tp" in features and choices.pick(*[False] * 7, True):
        keys["tp"] = 2
    if kind.recurrent:
        keys |= _recurrent_keys(choices, kind, features, block)
    has_one_block_size = keys.get("window_block_size", block) == block and not kind.family.is_compressed
    if "mooncake-layerwise" in features and keys.get("pd_connector") == "mooncake" and has_one_block_size:
        keys |= choices.pick({}, {}, {"mooncake_mode": "layerwise"})
    return keys


def _geometry(choices: Choices, kind: type[Config]) -> tuple[int, dict[str, Any]]:
    keys: dict[str, Any] = {}
    if kind.family.is_compressed:
        if choices.pick(*[False] * 24, True):
            return 16, {"block_size": 256, "window_block_size": 64}
        block, *keys["compress_ratios"] = choices.pick((8, 2, 8), (4, 2, 4), (8, 4, 8), (12, 3, 6), (16, 4, 16))
    else:
        block = choices.pick(8, 4, 8, 4, 6, 2, 16)
    keys["block_size"] = block
    if kind.windowed:
        keys["sliding_window"] = max(2, choices.pick(block, block // 2, 2, block + 1, block * 3 // 2, 2 * block + 3))
        keys |= choices.pick({}, {}, {"window_block_size": block // 2}, {"window_block_size": 2})
    return 1, keys


def _recurrent_keys(choices: Choices, kind: type[Config], features: frozenset[Feature], block: int) -> dict[str, Any]:
    keys: dict[str, Any] = choices.pick({}, {}, {"num_mamba_groups": 2})
    if "partial-hits" in features and (unit := choices.pick(0, 0, 2, block // 2)):
        keys["prefix_match_unit"] = unit
        if kind.windowed:
            keys["window_block_size"] = unit
        if "vllm-options" in features:
            keys |= choices.pick({}, {"enable_mamba_shared_prefix_checkpoint": True})
    if "inner-checkpoints" in features:
        keys |= choices.pick({}, {}, *({"prefill_checkpoint_alignment": each} for each in (1, 2)))
    if "vllm-options" in features:
        keys |= choices.pick({}, {}, {}, {"mamba_checkpoint_backoff": True})
    return keys
