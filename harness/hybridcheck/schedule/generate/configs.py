"""Each policy's config keys as schedules draw them: tiny pages, and grids that do not line up."""

from math import gcd
from typing import Any, get_args

from hybridcheck.schedule.features import Feature, draft_room_tokens
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.vllm_configs import vllm_keys
from hybridcheck_reference.config import (
    MAX_HOST_TOKENS,
    Compressed,
    Config,
    HostLayout,
    LinearFullConfig,
    LinearWindowConfig,
    MambaConfig,
    MlaConfig,
    SGLangConfig,
    VllmConfig,
    WindowConfig,
    Windowed,
)

MAX_COUNT = 1 << 16
TINY = 64  # a grid below this is one that was drawn
CHECKPOINT_KEYS: dict[type[Config], str] = {
    LinearFullConfig: "linear_att_cache_size",
    MambaConfig: "max_mamba_cache_size",
    LinearWindowConfig: "max_mamba_cache_size",
}


def draw_config(choices: Choices, kind: type[Config], features: frozenset[Feature]) -> dict[str, Any]:
    """Everything but capacity, which follows from the requests. Some have real sizes and upstream's thresholds."""
    host_pages = choices.pick(0, 32, 32, 8, 4, 2) if "host" in features else 0
    if issubclass(kind, VllmConfig):
        return (
            vllm_keys(choices, kind, features, host_pages) | _event_keys(choices, features) | _fault(choices, features)
        )
    is_own = "sglang-options" in features and issubclass(kind, SGLangConfig)
    if kind.family.is_compressed and "tiny-host-pages" not in features and not is_own and choices.pick(False, True):
        host_pages = 0  # or nearly every schedule would have the real geometry
    has_storage = bool(host_pages) and "storage" in features and choices.pick(False, True)
    if issubclass(kind, SGLangConfig):
        scale, config = _sglang_keys(choices, kind, bool(host_pages), has_storage, features)
    else:
        scale, config = _lightllm_keys(choices, kind, bool(host_pages), has_storage, features)
    config["chunked_prefill_size"] = choices.pick(64, 64, 48, 32, 24, 16, 13, 7) * scale
    config["pd_kv_page_size"] = choices.pick(64, 32, 16, 11) * scale
    config |= choices.pick(
        {}, {}, {}, {"running_max_req_size": 3}, {"batch_max_tokens": config["chunked_prefill_size"]}
    )
    if host_pages:
        config["host_pages"] = host_pages
    if "mtp" in features and (mtp_step := choices.pick(0, 0, 0, 0, 1, 2, 3)):
        config["mtp_step"] = mtp_step
    if "tp" in features:
        config |= choices.pick(*[{}] * 9, {"tp": 2}, {"tp": 2, "decode_tp": 1}, {"decode_tp": 2})
    if "dp" in features:
        config |= choices.pick(*[{}] * 9, {"dp": 2})
    if "overlap" in features and choices.pick(False, True):
        config["overlap_schedule"] = True
    if "padding" in features and not kind.family.is_compressed:
        config |= choices.pick(*[{}] * 4, *({"cuda_graph_bs": sizes} for sizes in ([4, 8], [1, 3, 6])))
    if "state-shapes" in features and kind.recurrent and choices.pick(False, False, False, True):
        config["conv_words"] = choices.pick([4, 4], [2, 3, 3], [5], [1, 6, 2, 2])
        config |= choices.pick({}, {"linear_conv_kernel_dim": 2}, {"linear_conv_kernel_dim": 7}, {"ssm_words": 3})
    config |= _fault(choices, features)
    if "paged-kv" in features and kind is LinearFullConfig:
        config |= _kv_pages(choices, config)
    if not is_own:
        return config
    if "mtp_step" in config and (with_models := [each.upper() for each in ("eagle", "dflash") if each in features]):
        config["speculative_algorithm"] = choices.pick("NGRAM", *with_models)
        if config["speculative_algorithm"] == "DFLASH":  # whose scripted head serves one rank
            config.pop("tp", None)
    config |= _scheduler_keys(choices, kind, config) | _event_keys(choices, features)
    is_hybrid = (kind.recurrent or kind.windowed) and not kind.family.is_compressed
    # With drafts, over NIXL or with the `direct` backend, it needs CUDA.
    if "unified-memory" in features and is_hybrid and "mtp_step" not in config and choices.pick(False, False, True):
        config |= {"enable_unified_memory": True, "disaggregation_transfer_backend": "mooncake"}
        config.pop("hicache_io_backend", None)
        if kind.recurrent and kind.windowed:  # whose chunks then end on the grid of checkpoints
            grid = max(config["mamba_chunk_size"], config["page_size"])
            config |= {
                key: max(config[key], grid) for key in ("chunked_prefill_size", "batch_max_tokens") if key in config
            }
    elif "host-layouts" in features and host_pages and not kind.recurrent:  # whose host pool is always page-first
        layouts = [{}, {}, {"hicache_mem_layout": "layer_first"}]
        if not (kind is MlaConfig or kind.family.is_compressed or "hicache_io_backend" in config):
            layouts.append({"hicache_mem_layout": "page_head"})
        config |= choices.pick(*layouts)
    return config


def _kv_pages(choices: Choices, drawn: dict[str, Any]) -> dict[str, Any]:
    """A page of KV divides the hash page."""
    hash_page, pd_page = drawn["linear_att_hash_page_size"], drawn["pd_kv_page_size"]
    page = choices.pick(1, hash_page, gcd(hash_page, 2), gcd(hash_page, 4), gcd(hash_page, 8))
    return {"page_size": page, "pd_kv_page_size": pd_page + -pd_page % page}


def _fault(choices: Choices, features: frozenset[Feature]) -> dict[str, Any]:
    """`late` is not drawn: no engine can guard against a write that lands after it was told that none would."""
    return choices.pick({}, {}, {"pd_fault": "raise"}) if "pd-faults" in features else {}


def longest_prompt(config: Config) -> int:
    """Long enough for several chunks, and no longer, since a run costs by the page."""
    return max(10 * config.page_tokens, min(80, 32 + 8 * config.page_tokens))


def own_boundaries(config: Config) -> tuple[int, ...]:
    """The grids to aim at beside pages and chunks."""
    if isinstance(config, Compressed):
        return (*config.compress_ratios, config.sliding_window)
    if isinstance(config, Windowed):
        return (config.sliding_window, output_boundary(config))
    if unit := getattr(config, "prefix_match_unit", None):
        return (unit, config.big_page_tokens)
    if isinstance(config, MambaConfig):
        return (config.page_size, *(each for each in (config.mamba_chunk_size, output_boundary(config)) if each < TINY))
    return (config.big_page_tokens,)


def output_boundary(config: Config) -> int:
    """The grid on which decoding leaves something that a later turn can resume from."""
    if isinstance(config, MambaConfig) and config.snapshot_interval_tokens < TINY:
        return config.snapshot_interval_tokens
    return config.checkpoint_interval_tokens or config.big_page_tokens


def tight_pools(choices: Choices, config: Config, longest: int) -> dict[str, Any]:
    keys = {"device_tokens": longest + longest * choices.pick(32, 8, 4, 2, 1, 0) // 4}
    keys |= choices.pick({}, {"max_req_total_len": longest})
    if isinstance(config, WindowConfig) and (spare_pages := choices.pick(None, None, 12, 5, 2, 0)) is not None:
        beyond = config.mtp_step + config.checkpoint_interval_tokens
        keys["window_tokens"] = config.sliding_window + (2 + spare_pages) * config.page_size + beyond
    return keys


def least_device_tokens(config: Config, features: frozenset[Feature], longest: int) -> int:
    least = longest if "tight-drafts" in features else longest + draft_room_tokens(config)
    return max(least, config.paged_pool_tokens(longest)) if "paged-kv" in features else least


def roomy_pools(config: Config, lengths: list[int]) -> dict[str, Any]:
    """For all of the requests at once, and the longest once more after a pause, with a checkpoint for each page."""
    page, big_page = config.page_tokens, config.big_page_tokens
    sizes = [length + config.mtp_step + 2 * page for length in (*lengths, max(lengths))]
    keys = {"device_tokens": sum(sizes)}
    if config.host_pages:
        keys["host_pages"] = min(sum(size // big_page + 3 for size in sizes), MAX_COUNT, MAX_HOST_TOKENS // big_page)
    if key := CHECKPOINT_KEYS.get(type(config)):
        keys[key] = min(sum(2 * (size // page) + size // config.chunk_tokens + 2 for size in sizes), MAX_COUNT)
    return keys


def production_sizes(kind: type[Config]) -> dict[str, Any]:
    """For a trace, whose blocks have 512 tokens."""
    keys = {"chunked_prefill_size": 8192, "device_tokens": 1 << 20}
    if issubclass(kind, VllmConfig):
        return kind.spelled(keys | {"block_size": 256 if kind.family.is_compressed else 512, "host_pages": 8192})
    if kind is LinearFullConfig:
        return keys | {"linear_att_hash_page_size": 512, "linear_att_page_block_num": 16, "host_pages": 1024}
    keys |= {"window_tokens": 1 << 17} if kind.windowed else {}
    return keys | ({} if kind.family.is_compressed else {"page_size": 512}) | {"host_pages": 8192}


def _lightllm_keys(
    choices: Choices, kind: type[Config], has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "thresholds" not in features  # then tiny pages would never be loaded
    scale = choices.pick(*((8, 8, 16, 32, 64) if is_pinned else (*[1] * 30, 32, 64)))
    page = choices.pick(4, 2, 3, 5, 8) * scale
    config: dict[str, Any] = {}
    if kind.recurrent:
        config["linear_att_hash_page_size"] = page
        config["linear_att_page_block_num"] = choices.pick(4, 2, 3, 4, 8, 8, 1, 64)
        config["linear_att_cache_size"] = choices.pick(16, 4, 3, 2, 2, 1, 1, 0)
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
    choices: Choices, kind: type[Config], has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "tiny-host-pages" not in features
    config: dict[str, Any] = {}
    scale, page = 32, 256
    if not kind.family.is_compressed:
        scale, page = choices.pick(*[(1, page) for page in (8, 4, 8, 5, 12, 3, 6, 2, 1)] * 3, (8, 64))
        config["page_size"] = page
        if has_host and kind is MlaConfig:
            config["hicache_mem_layout"] = choices.pick(*get_args(HostLayout))
        if kind.recurrent:
            config["max_mamba_cache_size"] = choices.pick(16, 4, 2, 1, 1, 0)
            config |= choices.pick(*[{}] * 5, {"mamba_ssm_dtype": "bfloat16"})
        if kind.windowed:
            config["sliding_window"] = _window(choices, page)
        if kind is LinearWindowConfig:
            config["max_mamba_cache_size"] = choices.pick(16, 32, 8, 6, 4, 3, 2, 1, 0)
            config["mamba_track_interval"] = choices.pick(page, page, 2 * page, 2 * page, 3 * page, 2, 3, 4, 6)
    elif not is_pinned and "sglang-options" not in features and choices.pick(*[True] * 24, False):
        page, *ratios = choices.pick((8, 2, 8), (4, 2, 4), (8, 2, 4), (8, 4, 8), (6, 2, 3), (12, 3, 6), (16, 4, 16))
        window = _window(choices, page)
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


def _scheduler_keys(choices: Choices, kind: type[Config], drawn: dict[str, Any]) -> dict[str, Any]:
    """Those of SGLang's own scheduler, with the others kept to what it accepts."""
    keys: dict[str, Any] = {"node_order": choices.pick("PD", "PD", "DP", "PPPD", "DDDP")}
    keys |= choices.pick(*[{}] * 4, {"disaggregation_decode_enable_radix_cache": False})
    keys |= choices.pick({}, {}, {}, {"hicache_io_backend": "direct"}) if "host_pages" in drawn else {}
    keys |= choices.pick({}, {}, {"disaggregation_transfer_backend": "nixl"})
    if choices.pick(False, False, True) and "mtp_step" not in drawn:
        keys["enable_mixed_chunk"] = True
    if kind.family.is_compressed:
        return keys
    keys["page_size"] = page = 1 << drawn["page_size"].bit_length() - 1
    if kind.recurrent:
        strategy = choices.pick("extra_buffer", "extra_buffer", "extra_buffer_lazy", "no_buffer")
        if strategy == "no_buffer" and kind.windowed:
            strategy = "extra_buffer"
        elif strategy == "no_buffer":
            keys |= {"page_size": (page := 1), "overlap_schedule": False}
        elif strategy == "extra_buffer_lazy":
            keys["overlap_schedule"] = True
        grid = 64 if page == 64 else choices.pick(4, 4, 8)
        keys |= {
            "mamba_radix_cache_strategy": strategy,
            "mamba_chunk_size": grid,
            "mamba_track_interval": max(grid, page) * choices.pick(1, 1, 2, 4),
            "hybrid_cache_checkpoints_level": choices.pick(2, 3),
            "max_mamba_cache_size": choices.pick(64, 32, 16, 12, 10, 8, 5),
        }
    return keys


def _event_keys(choices: Choices, features: frozenset[Feature]) -> dict[str, Any]:
    return choices.pick({}, {}, {"enable_kv_cache_events": True}) if "kv-events" in features else {}


def _window(choices: Choices, page: int) -> int:
    return max(2, choices.pick(page // 2, page // 2, page, 2, page - 1, page + 1, 2 * page + 3))
