"""A case's config as vLLM's options, and as the config.json of a model that has the witness's layers."""

import mmap
from typing import Any

import msgspec

from hybridcheck.session import Undrivable, events, model_folder
from hybridcheck_reference.config import MAX_TOKENS
from hybridcheck_reference.weights import VOCAB_SIZE

from .layout import WORD_BYTES, Layout

PLAIN, HYBRID, DRAFTER = "WitnessForCausalLM", "HybridWitnessForCausalLM", "witness"
MODEL_KEY = "hybridcheck"  # in config.json: the family and the config
# The keys that it has as they are.
SAME = ("prefix_match_unit", "prefix_cache_retention_interval", "enable_mamba_shared_prefix_checkpoint", "block_size")
OFFLOADING = ("blocks_per_chunk", "offload_prompt_only", "eviction_policy", "store_threshold", "async_init")
PD_CONNECTORS = {
    ("nixl", "pull"): "NixlConnector",
    ("nixl", "push"): "NixlPushConnector",
    ("mooncake", "push"): "MooncakeConnector",
    ("mooncake", "layerwise"): "MooncakeConnector",
    ("mooncake", "pull"): "MooncakePullConnector",
}
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def engine_arguments(
    layout: Layout,
    role: events.Role,
    longest: int,
    num_requests: int,
    host_options: dict[str, Any],
    vocab_size: int = VOCAB_SIZE,
) -> dict[str, Any]:
    """`host_options` are those of the connector that is the host tier."""
    config = layout.config
    length = min(config.max_req_total_len or MAX_TOKENS, longest + 2 * (config.mtp_step + 1))
    num_seqs = min(config.running_max_req_size, num_requests, config.chunked_prefill_size)
    budget = max(min(config.chunked_prefill_size, num_seqs * length), num_seqs, 2 * config.mtp_step + 1)
    options = {key: getattr(config, key) for key in SAME if hasattr(config, key)} | {
        "model": model_folder(_model(layout) | {"vocab_size": vocab_size}),
        "worker_cls": f"{__package__}.worker.WitnessWorker",
        "load_format": "dummy",
        "enforce_eager": True,
        "dtype": "float32",
        "max_model_len": length,
        "max_num_batched_tokens": budget,
        "max_num_seqs": num_seqs,
        "long_prefill_token_threshold": min(length, config.long_prefill_token_threshold),
        "num_gpu_blocks_override": layout.num_blocks(length),
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "async_scheduling": config.overlap_schedule,
        "tensor_parallel_size": config.tp,
        "distributed_executor_backend": "uni" if config.tp == 1 else f"{__package__}.ranks.RanksExecutor",
    }
    if len(layout.layers) > 1:  # or a connector that knows no groups would make all layers full
        options["disable_hybrid_kv_cache_manager"] = False
    if connector := _connector(layout, role, host_options):
        options["kv_transfer_config"] = connector
    if config.enable_kv_cache_events:
        options["kv_events_config"] = {"enable_kv_cache_events": True, "publisher": "null"}
    if config.mtp_step:
        method = f"{DRAFTER}-{config.speculative_method}"
        options["speculative_config"] = {"method": method, "num_speculative_tokens": config.mtp_step}
    return options


def offloading_options(layout: Layout) -> dict[str, Any]:
    """With `{dir}` for the folder of a secondary tier."""
    config = layout.config
    chunk_bytes = config.blocks_per_chunk * config.tp * layout.page_words * WORD_BYTES
    options = {key: getattr(config, key) for key in OFFLOADING}
    options["cpu_bytes_to_use"] = layout.host_chunks * -(-chunk_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    if config.store_trigger != "on_compute":  # or an older vLLM would refuse the key
        options["store_trigger"] = config.store_trigger
        del options["offload_prompt_only"]  # which it refuses beside this
    if config.secondary_tier:
        tier = {"type": config.secondary_tier, "root_dir": "{dir}", "n_read_threads": 2, "n_write_threads": 2}
        options |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
    options |= config.kv_connector_extra_config
    if "secondary_tiers" in options:  # which vLLM would ignore under its default spec
        options.setdefault("spec_name", "TieringOffloadingSpec")
    return options


def _model(layout: Layout) -> dict[str, Any]:
    config = layout.config
    model = {
        MODEL_KEY: {"family": config.family.name, "config": msgspec.to_builtins(config)},
        "model_type": "llama",
        "architectures": [HYBRID if config.recurrent else PLAIN],
        "dtype": "float32",
        "hidden_size": 2 * config.tp,
        "head_dim": layout.head_size(layout.layers[0]),
        "num_attention_heads": config.tp,
        "num_hidden_layers": 2,
        "max_position_embeddings": MAX_TOKENS,
    }
    return model | {"layer_types": ["linear_attention", "full_attention"]} if config.recurrent else model


def _connector(layout: Layout, role: events.Role, host_options: dict[str, Any]) -> Any:
    config, connectors = layout.config, list[dict[str, Any]]()
    if role != "main":
        mode = config.nixl_mode if config.pd_connector == "nixl" else config.mooncake_mode
        extra = {"mamba_checkpoint_backoff": config.recurrent and config.mamba_checkpoint_backoff}
        if mode == "layerwise":
            if layout.shortest_block_tokens < config.block_size:
                raise Undrivable("layerwise transfers would split blocks for a kernel that is not here", part="options")
            extra["transfer_mode"] = mode
        own = _named(PD_CONNECTORS[config.pd_connector, mode], KV_ROLES[role], extra)
        connectors.append(own | {"kv_buffer_device": config.kv_buffer_device})
    if config.host_pages:
        connectors.append(_named(config.connector or "OffloadingConnector", "kv_both", host_options))
    if not connectors:
        return None
    outer = _named("MultiConnector", "kv_both", {"connectors": connectors}) if connectors[1:] else connectors[0]
    return outer | {"engine_id": role, "kv_load_failure_policy": config.kv_load_failure_policy}


def _named(name: str, role: str, extra: dict[str, Any]) -> dict[str, Any]:
    module, _, own = name.rpartition(":")
    named = {"kv_connector": own, "kv_connector_module_path": module or None}
    return named | {"kv_role": role, "kv_connector_extra_config": dict(extra)}
