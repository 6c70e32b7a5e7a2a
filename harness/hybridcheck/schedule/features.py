"""What a case may need beyond a plain prefix cache."""

from typing import Literal, get_args

from hybridcheck.schedule.case import Case
from hybridcheck_reference.config import MAX_TOKENS, Config, ModelName

# thresholds: the config keys that are constants upstream. lost-page: `fail` on the pd link. failed-copy: on the others,
# and failed-disk: on those of storage alone. tight-drafts: a request that leaves less room than two steps of drafts.
# anchors: `anchored_walk`. tiny-host-pages: a host tier for DeepSeek-V4 at other than its real geometry.
# padding: `cuda_graph_bs`. state-shapes: the keys that shape the recurrent state. sglang-options: the two lists below.
# partial-hits, retention, inner-checkpoints and vllm-options: keys that vLLM has only from some release on.
# wide-drafts: a step of drafts that is longer than one of vLLM's recurrent blocks, as no real one is.
# connector-drafts: drafts with a `kv_connector`, whose calls from each layer need a real runner.
# kv-events: `enable_kv_cache_events`, which SGLang has too.
# pd-faults: `pd_fault`. slow-router: `delay` on the route link.
# paged-kv: `page_size` in linear_full. A cache that has it takes slots ahead, so its pool needs room beyond a request.
# large-ids: a prompt with IDs beyond the models' own vocabulary.
# mooncake: vLLM's `pd_connector`, and mooncake-pull: its `mooncake_mode`.
# draft-modules: its `speculative_method: multi_module_mtp`.
# eagle and dflash: SGLang's `speculative_algorithm`. unified-memory: its `enable_unified_memory`.
# storage-backends: a `hicache_storage_backend` other than `file`, or options for one.
# exact-pools: no case needs it. The target sends `InUse`, so a search can size its pools by what a schedule used.
# The rest have their keys' names.
Feature = Literal[
    "host",
    "storage",
    "thresholds",
    "mtp",
    "pause",
    "namespace",
    "delay",
    "lost-page",
    "failed-copy",
    "anchors",
    "tiny-host-pages",
    "failed-disk",
    "tight-drafts",
    "tp",
    "dp",
    "overlap",
    "padding",
    "state-shapes",
    "lora",
    "media",
    "stop",
    "rewind",
    "flush",
    "failed-load",
    "priority",
    "sessions",
    "large-ids",
    "sglang-options",
    "partial-hits",
    "retention",
    "inner-checkpoints",
    "vllm-options",
    "wide-drafts",
    "connector-drafts",
    "kv-events",
    "pd-faults",
    "slow-router",
    "paged-kv",
    "engine-options",
    "mooncake",
    "draft-modules",
    "exact-pools",
    "eagle",
    "dflash",
    "mooncake-pull",
    "secondary-tier",
    "store-triggers",
    "unified-memory",
    "host-layouts",
    "mooncake-layerwise",
    "storage-backends",
]
DRIVER_FEATURES: frozenset[Feature] = frozenset(get_args(Feature)[get_args(Feature).index("partial-hits") :])
# The bundled engine's.
FEATURES: frozenset[Feature] = frozenset(get_args(Feature)) - {"tp", "dp", "sglang-options"} - DRIVER_FEATURES
# What `cases` draws unless it is told more. It never grows, or a caller's target would meet steps that it cannot take.
FIRST_FEATURES = FEATURES.intersection(get_args(Feature)[: get_args(Feature).index("tp")])
# The real models have none of these.
WITNESS_FEATURES: frozenset[Feature] = frozenset({"state-shapes", "lora", "media", "large-ids"})
THRESHOLDS = ("cpu_cache_min_load_tokens", "cpu_cache_min_prompt_tokens", "token_hash_list_size")
SGLANG_OPTIONS = (
    "enable_mixed_chunk",
    "disaggregation_decode_enable_radix_cache",
    "lift_decode_radix_refusal",
    "node_order",
    "hicache_io_backend",
    "disaggregation_transfer_backend",
)
MAMBA_OPTIONS = ("mamba_radix_cache_strategy", "hybrid_cache_checkpoints_level", "mamba_chunk_size")


def draft_room_tokens(config: Config) -> int:
    return 2 * (config.mtp_step + 1) if config.mtp_step else 0


def features_of(case: Case) -> set[Feature]:
    config, submits, actions = case.settings(), case.submits().values(), case.actions()
    defaults = type(config)()

    def is_changed(*keys: str) -> bool:
        return any(getattr(config, key, None) != getattr(defaults, key, None) for key in keys)

    used: dict[Feature, object] = {
        "host": config.host_pages,
        "storage": config.has_storage,
        "mtp": config.mtp_step,
        "pause": any(action.pause for action in actions),
        "namespace": any(submit.namespace for submit in submits),
        "delay": any(submit.delay for submit in submits),
        "lost-page": any("pd" in submit.fail for submit in submits),
        "failed-copy": any("offload" in submit.fail for submit in submits),
        "failed-disk": any(submit.fail.keys() & {"backup", "prefetch"} for submit in submits),
        "tight-drafts": config.mtp_step
        and max(case.request_lengths(), default=0) + draft_room_tokens(config) > config.device_tokens,
        "tp": max(config.tp, config.tp_of("decode")) > 1,
        "dp": config.dp > 1,
        "thresholds": is_changed(*THRESHOLDS),
        "anchors": is_changed("anchored_walk"),
        "tiny-host-pages": config.family.is_compressed
        and config.host_pages
        and is_changed("page_size", "block_size", "compress_ratios"),
        "overlap": config.overlap_schedule,
        "padding": config.cuda_graph_bs is not None,
        "state-shapes": config.has_other_state_shapes,
        "lora": any(submit.lora for submit in submits),
        "media": any(submit.has_media for submit in submits),
        "large-ids": any(submit.has_large_ids for submit in submits),
        "stop": any(submit.stop_at for submit in submits),
        "rewind": any(action.rewind for action in actions),
        "flush": any(action.flush for action in actions),
        "failed-load": any("load" in submit.fail for submit in submits),
        "priority": any(submit.priority for submit in submits),
        "sessions": any(submit.session for submit in submits),
        "sglang-options": is_changed(*SGLANG_OPTIONS, *MAMBA_OPTIONS)
        or (not config.windowed and is_changed("mamba_track_interval")),
        "wide-drafts": config.recurrent and config.mtp_step >= getattr(config, "block_size", MAX_TOKENS),
        "connector-drafts": config.mtp_step and is_changed("kv_connector"),
        "kv-events": is_changed("enable_kv_cache_events"),
        "paged-kv": config.has_paged_kv,
        "engine-options": config.engine_options,
        "eagle": getattr(config, "speculative_algorithm", None) == "EAGLE",
        "dflash": getattr(config, "speculative_algorithm", None) == "DFLASH",
        "unified-memory": is_changed("enable_unified_memory"),
        "host-layouts": getattr(config, "has_scheduler_layout", False),
        "secondary-tier": is_changed("secondary_tier"),
        "store-triggers": is_changed("store_trigger"),
        "mooncake-pull": getattr(config, "mooncake_mode", None) == "pull",
        "mooncake-layerwise": getattr(config, "mooncake_mode", None) == "layerwise",
        "mooncake": is_changed("pd_connector"),
        "draft-modules": getattr(config, "speculative_method", None) == "multi_module_mtp",
        "storage-backends": config.has_storage
        and (config.connector or is_changed("hicache_storage_backend_extra_config")),
        "pd-faults": is_changed("pd_fault"),
        "slow-router": any("route" in submit.delay for submit in submits),
        "partial-hits": is_changed("prefix_match_unit"),
        "retention": is_changed("prefix_cache_retention_interval"),
        "inner-checkpoints": is_changed("prefill_checkpoint_alignment"),
        "vllm-options": is_changed("enable_mamba_shared_prefix_checkpoint", "mamba_checkpoint_backoff"),
    }
    return {feature for feature, is_used in used.items() if is_used}


def models_of(case: Case) -> tuple[ModelName, ...]:
    """Those of its `models` that can run it."""
    has_real = case.settings().family.has_real_model and not features_of(case) & WITNESS_FEATURES
    return tuple(model for model in case.models if has_real or model != "real")
