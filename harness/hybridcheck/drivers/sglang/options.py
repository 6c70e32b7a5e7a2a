"""A case's config as SGLang's options, and as the config.json of a model whose rows have the witness's widths."""

import json
from math import lcm
from typing import Any

import msgspec

from hybridcheck.session import Plan, Undrivable, model_folder
from hybridcheck_reference.config import MAX_TOKENS, RadixConfig
from hybridcheck_reference.events import Role
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import witness_layout

from . import LEVEL_OPTION
from .v4_pools import LAYER_RATIOS

BOOTSTRAP_PORT = 8998
DRAFTERS = {"EAGLE": "LlamaForCausalLMEagle", "DFLASH": "DFlashDraftModel"}
MODEL_KEY = "hybridcheck"  # in config.json: the family and the config
RADIX_OPTION = "disaggregation_decode_enable_radix_cache"
UNUSED_TOKENS = 8  # SGLang keeps a few of a context's positions back
STATE_SLOTS_PER_REQUEST = 5  # the most that any strategy asks for
ON_CPU = {
    "device": "cpu",
    "host": "127.0.0.1",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "attention_backend": "torch_native",
    "cuda_graph_backend_decode": "disabled",
    "cuda_graph_backend_prefill": "disabled",
    "grammar_backend": "none",
    "mem_fraction_static": 0.5,
    "random_seed": 0,
    "watchdog_timeout": 1e6,
    "nccl_port": 1,  # which is never opened. Left out, a free one is looked for on every interface
}


def node_options(
    plan: Plan, role: Role, has_radix: bool, has_tiers: bool, backend_options: dict[str, Any]
) -> dict[str, Any]:
    requests = plan.requests.values()
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    options = server_options(plan.config, role, longest, len(requests), plan.vocab_size)
    if has_tiers:
        options |= tier_options(plan.config, options["max_total_tokens"], backend_options)
    if role != "main":
        options["disaggregation_bootstrap_port"] = BOOTSTRAP_PORT
    if role == "decode":
        options[RADIX_OPTION] = has_radix
    options["enable_session_radix_cache"] = has_radix and any(request.session for request in requests)
    if any(request.priority for request in requests):
        options |= {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}
        options["priority_scheduling_preemption_threshold"] = 0
    return options | plan.config.engine_options


def server_options(
    config: Any, role: Role, longest_tokens: int, num_requests: int, vocab_size: int = VOCAB_SIZE
) -> dict[str, Any]:
    """Each pool is at least as large as the config says, and as SGLang wants it to be for the longest request."""
    if config.mtp_step and config.speculative_algorithm == "DFLASH" and config.tp > 1:
        raise Undrivable("the scripted head that DFLASH samples from serves one rank only", part="options")
    page = config.page_size
    chunk = _round_up(config.chunked_prefill_size, page)
    beyond = 2 * page + 2 * (config.mtp_step + 1) + UNUSED_TOKENS
    size = _round_up(max(config.device_tokens, longest_tokens + beyond), page)
    options = ON_CPU | {
        "model_path": model_folder(_model(config) | {"vocab_size": vocab_size}),
        "page_size": page,
        "tp_size": config.tp,
        "max_total_tokens": size,
        "context_length": longest_tokens + beyond,
        "chunked_prefill_size": chunk,
        "max_prefill_tokens": config.prefill_batch_tokens,
        "max_running_requests": min(config.running_max_req_size, num_requests),
        "disable_overlap_schedule": not config.overlap_schedule,
        "enable_mixed_chunk": config.enable_mixed_chunk and role == "main",
    }
    if role != "main":
        options |= {"disaggregation_mode": role, "num_reserved_decode_tokens": page}
        options["disaggregation_transfer_backend"] = config.disaggregation_transfer_backend
    if config.enable_unified_memory:  # which refuses torch's backend, and neither one's forward is ever called
        options |= {"enable_unified_memory": True, "attention_backend": "flashinfer"}
    if config.enable_kv_cache_events:
        options["kv_events_config"] = json.dumps({"publisher": "zmq", "endpoint": "inproc://events"})
    if config.recurrent:
        options |= _state_options(config, role)
    if config.windowed:
        span = config.sliding_window + 2 * chunk + page
        if config.recurrent:  # a request keeps the window behind its last snapshot too
            span += config.snapshot_interval_tokens
        needed = min(longest_tokens, span) + beyond + 2 * page
        if role == "decode" and page == 1:  # which takes window slots for all of a prompt
            needed = longest_tokens + beyond
        pool = _round_up(max(config.window_tokens or size, needed, config.sliding_window + chunk + beyond), page)
        options["max_total_tokens"] = size = max(size, pool)
        options["swa_full_tokens_ratio"] = min(1.0, (pool + 0.5) / size)
    if config.mtp_step:
        options |= _draft_options(config, vocab_size)
    return options


def default_options(config: Any, role: Role) -> dict[str, Any]:
    """For the same family, and one short request. Any SGLang takes these."""
    defaults = type(config)(page_size=config.page_size if config.family.is_compressed else 64)
    return server_options(defaults, role, 1, 1)


def tier_options(config: Any, device_tokens: int, backend_options: dict[str, Any]) -> dict[str, Any]:
    options = {
        "enable_hierarchical_cache": True,
        "hicache_ratio": max(1.0, config.host_pages * config.page_size / device_tokens),
        "hicache_write_policy": config.hicache_write_policy,
        "hicache_io_backend": config.hicache_io_backend,
    }
    if config.hicache_mem_layout != "page_first_kv_split":  # which only Ascend's kernels copy
        options["hicache_mem_layout"] = config.hicache_mem_layout
    if config.has_storage:
        extra = {"prefetch_threshold": config.prefetch_threshold}
        if config.connector:
            module, _, name = config.connector.partition(":")
            extra |= {"backend_name": name, "module_path": module, "class_name": name}
        options |= {
            "hicache_storage_backend": "dynamic" if config.connector else config.hicache_storage_backend,
            "hicache_storage_prefetch_policy": config.hicache_storage_prefetch_policy,
            "hicache_storage_backend_extra_config": json.dumps(extra | backend_options),
        }
    return options if config.host_pages else {}


def _draft_options(config: Any, vocab_size: int) -> dict[str, Any]:
    """Drafts are a chain, and never a tree."""
    options = {
        "speculative_algorithm": config.speculative_algorithm,
        "speculative_num_draft_tokens": config.mtp_step + 1,
    }
    if config.speculative_algorithm == "NGRAM":
        return options | {"speculative_ngram_max_bfs_breadth": 1}
    drafter = _model(RadixConfig(tp=config.tp)) | {"num_hidden_layers": 1, "vocab_size": vocab_size}
    drafter["architectures"] = [DRAFTERS[config.speculative_algorithm]]
    if config.speculative_algorithm == "EAGLE":
        options |= {"speculative_num_steps": config.mtp_step, "speculative_eagle_topk": 1}
    else:
        drafter["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": [0]}
    return options | {"speculative_draft_model_path": model_folder(drafter)}


def _state_options(config: Any, role: Role) -> dict[str, Any]:
    strategy = config.mamba_radix_cache_strategy
    if strategy.endswith("_lazy") and role == "main" and not config.overlap_schedule:  # it would fail an assertion
        raise Undrivable("SGLang refuses these options (extra_buffer_lazy needs overlap_schedule)", part="options")
    level = config.hybrid_cache_checkpoints_level
    return ({} if level == type(config)().hybrid_cache_checkpoints_level else {LEVEL_OPTION: level}) | {
        "max_mamba_cache_size": max(config.max_mamba_cache_size, STATE_SLOTS_PER_REQUEST),
        "mamba_ssm_dtype": config.mamba_ssm_dtype,
        "mamba_radix_cache_strategy": strategy if role == "main" else strategy.removesuffix("_lazy"),
        "mamba_track_interval": lcm(config.mamba_track_interval, config.page_size),
    }


def _model(config: Any) -> dict[str, Any]:
    """SGLang picks its pools and rules by the architecture's name. Widths count bf16 values, two to a word."""
    layout = witness_layout(config)
    model: dict[str, Any] = {
        MODEL_KEY: {"family": config.family.name, "config": msgspec.to_builtins(config)},
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": 2 * MAX_TOKENS,
        "bos_token_id": None,
        "eos_token_id": None,
        "hidden_size": 8,
        "num_attention_heads": config.tp,
        "num_key_value_heads": 1 if config.family.is_compressed else config.tp,
        "num_hidden_layers": 2,
        "head_dim": layout.kv_layers * layout.kv_words // 2,
    }
    if config.enable_unified_memory:  # whose rows are multiples of 16 bytes
        model["head_dim"] *= 2
    if config.family.is_compressed:
        return model | {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "num_hidden_layers": len(LAYER_RATIOS),
            "compress_ratios": LAYER_RATIOS,
            "sliding_window": config.sliding_window,
            "window_size": config.sliding_window,
            "head_dim": 512,
            "qk_rope_head_dim": 64,
            "index_head_dim": 128,
        }
    if config.windowed:
        model |= {"sliding_window": config.sliding_window, "is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0] * 2}
    if config.recurrent:
        model |= {
            "architectures": ["Qwen3NextForCausalLM"],
            "model_type": "qwen3_next",
            "num_hidden_layers": layout.linear_layers + 2,
            "full_attention_interval": layout.linear_layers // 2 + 1,
            "linear_num_key_heads": config.tp,
            "linear_num_value_heads": config.tp,
            "linear_key_head_dim": 2,
            "linear_value_head_dim": 4,
            "linear_conv_kernel_dim": config.linear_conv_kernel_dim,
            "mamba_chunk_size": config.mamba_chunk_size,
        }
    if config.recurrent and config.windowed:
        # As in SGLang's own models of this family, every layer has both a state and KV. HiCache counts on that.
        return model | {"num_hidden_layers": layout.linear_layers, "full_attention_interval": layout.linear_layers + 1}
    if config.windowed:
        return model | {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "num_hidden_layers": 4,
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        }
    if layout.rotary_words:
        return model | {
            "architectures": ["DeepseekV2ForCausalLM"],
            "model_type": "deepseek_v2",
            "num_hidden_layers": layout.kv_layers,
            "kv_lora_rank": 2 * (layout.kv_words - layout.rotary_words),
            "qk_rope_head_dim": 2 * layout.rotary_words,
        }
    return model


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
