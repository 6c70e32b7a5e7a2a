"""For `export`: the options with which a user would start a node on a real model."""

from typing import Any

from hybridcheck.session import Plan, events

from .options import ON_CPU, RADIX_OPTION, node_options

OURS = (*ON_CPU, "model_path", "speculative_draft_model_path")
POOLS = ("max_total_tokens", "context_length", "swa_full_tokens_ratio", "max_mamba_cache_size")


def options_for(plan: Plan, role: events.Role, with_pools: bool) -> dict[str, Any]:
    config: Any = plan.config
    has_radix = role != "decode" or getattr(config, RADIX_OPTION)
    options = node_options(plan, role, has_radix, has_radix, config.hicache_storage_backend_extra_config)
    left_out = [*OURS, *(() if with_pools else POOLS)]
    if config.running_max_req_size >= len(plan.requests) and not with_pools:
        left_out += ["max_running_requests", "num_reserved_decode_tokens"]
    return {name: value for name, value in options.items() if name not in left_out} | dict(config.engine_options)
