"""Generated configs: tiny pages, and grids that do not line up."""

from typing import Any, get_args

from hybridcheck.execution.target import Feature
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck_reference.config import FAMILIES, HostLayout, SGLangConfig


def draw_config(choices: Choices, family: str, features: frozenset[Feature]) -> dict[str, Any]:
    """Everything but capacity, which follows from the requests. Some have real sizes and upstream's thresholds."""
    host_pages = choices.pick(0, 32, 32, 8, 4, 2) if "host" in features else 0
    if FAMILIES[family].windowed and "tiny-host-pages" not in features and choices.pick(False, True):
        host_pages = 0  # or nearly every schedule would have the real geometry
    has_storage = bool(host_pages) and "storage" in features and choices.pick(False, True)
    if issubclass(FAMILIES[family], SGLangConfig):
        scale, config = _sglang_keys(choices, family, bool(host_pages), has_storage, features)
    else:
        scale, config = _lightllm_keys(choices, family, bool(host_pages), has_storage, features)
    config["chunked_prefill_size"] = choices.pick(64, 64, 48, 32, 24, 16, 13, 7) * scale
    config["pd_kv_page_size"] = choices.pick(64, 32, 16, 11) * scale
    config |= choices.pick(
        {}, {}, {}, {"running_max_req_size": 3}, {"batch_max_tokens": config["chunked_prefill_size"]}
    )
    if host_pages:
        config["host_pages"] = host_pages
    if "mtp" in features and (mtp_step := choices.pick(0, 0, 0, 0, 1, 2, 3)):
        config["mtp_step"] = mtp_step
    return config


def _lightllm_keys(
    choices: Choices, family: str, has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "thresholds" not in features  # then tiny pages would never be loaded
    scale = choices.pick(*((8, 8, 16, 32, 64) if is_pinned else (*[1] * 30, 32, 64)))
    page = choices.pick(4, 2, 3, 5, 8) * scale
    config: dict[str, Any] = {}
    if FAMILIES[family].recurrent:
        config["linear_att_hash_page_size"] = page
        config["linear_att_page_block_num"] = choices.pick(4, 2, 3, 4, 8, 8, 1, 64)
        config["linear_att_cache_size"] = choices.pick(16, 4, 2, 1, 1, 0)
        config |= choices.pick(*[{}] * 5, {"linear_att_ssm_data_type": "bfloat16"})
        if has_host:
            config |= choices.pick(*[{}] * 7, {"disable_linear_att_small_page_cpu_cache": True})
    else:
        config["page_size"] = page
    if has_host and scale == 1:
        config["cpu_cache_min_load_tokens"] = choices.pick(1, 1, page + 1)
        config["cpu_cache_min_prompt_tokens"] = choices.pick(0, 0, 4 * page)
    if has_storage:
        config |= {"enable_disk_cache": True, "disk_cache_prompt_limit_length": choices.pick(0, 0, 4 * page)}
    return scale, config


def _sglang_keys(
    choices: Choices, family: str, has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "tiny-host-pages" not in features
    config: dict[str, Any] = {}
    scale, page = 32, 256
    if not FAMILIES[family].windowed:
        scale, page = choices.pick(*[(1, page) for page in (8, 4, 8, 5, 12, 3, 6, 2, 1)] * 3, (8, 64))
        config["page_size"] = page
        if has_host:
            config["hicache_mem_layout"] = choices.pick(*get_args(HostLayout))
    elif not is_pinned and choices.pick(*[True] * 24, False):
        page, *ratios = choices.pick((8, 2, 8), (4, 2, 4), (8, 2, 4), (8, 4, 8), (6, 2, 3), (12, 3, 6), (16, 4, 16))
        window = choices.pick(page // 2, page // 2, page, 2, page - 1, page + 1, 2 * page + 3)
        scale, config = 1, {"page_size": page, "sliding_window": window, "compress_ratios": ratios}
    if "anchors" in features:
        config |= choices.pick({}, {}, {"anchored_walk": "always"}, {"anchored_walk": "never"})
    if has_host:
        config |= choices.pick(
            {}, {}, *({"hicache_write_policy": p} for p in ("write_back", "write_through_selective"))
        )
    if has_storage:
        config["hicache_storage_backend"] = "file"
        config["hicache_storage_prefetch_policy"] = choices.pick("wait_complete", "timeout", "best_effort")
        config["prefetch_threshold"] = choices.pick(page, page, 2 * page + 1)
    return scale, config
