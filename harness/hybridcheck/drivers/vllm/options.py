"""A case's config as vLLM's."""

import json
import tempfile
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from hybridcheck.drivers.vllm.layout import WORD_BYTES, Layer, Layout
from hybridcheck.drivers.vllm.source import their
from hybridcheck.session.names import spelling
from hybridcheck_reference.config import MAX_TOKENS
from hybridcheck_reference.events import Role
from hybridcheck_reference.weights import VOCAB_SIZE

PACKAGE = __name__.rpartition(".")[0]
PLAIN, HYBRID, UNBUILT = "WitnessForCausalLM", "HybridWitnessForCausalLM", "UnbuiltForCausalLM"
DRAFTER = "witness"
# The keys that it has as they are.
SAME = (
    "prefix_match_unit", "prefix_cache_retention_interval", "enable_mamba_shared_prefix_checkpoint", "block_size",
)  # fmt: skip


def known(cls: Any, **values: object) -> dict[str, Any]:
    """Those that this release has, as it spells them. names.toml sees to it that only an earlier one lacks any."""
    names = {field.name for field in fields(cls)}
    return {spelling(cls, name): value for name, value in values.items() if spelling(cls, name) in names}


def has_option(name: str) -> bool:
    return bool(known(their.EngineArgs, **{name: None}))


@cache
def model_folder(architecture: str) -> str:
    folder = tempfile.mkdtemp()
    sizes = {"hidden_size": 2, "head_dim": 2, "num_attention_heads": 1, "num_hidden_layers": 2}
    config = {"model_type": "llama", "architectures": [architecture], "vocab_size": VOCAB_SIZE, "dtype": "float32"}
    config |= {"layer_types": ["linear_attention", "full_attention"]} if architecture == HYBRID else {}
    Path(folder, "config.json").write_text(json.dumps(config | sizes | {"max_position_embeddings": MAX_TOKENS}))
    return folder


def engine_options(layout: Layout, role: Role, longest: int, num_requests: int, has_runner: bool) -> dict[str, Any]:
    config = layout.config
    length = min(config.max_req_total_len or MAX_TOKENS, longest + 2 * (config.mtp_step + 1))
    # Releases that have this option refuse a budget that is less than a state's block.
    least = config.block_size if config.recurrent and has_option("mamba_cache_mode") else 0
    num_seqs = min(config.running_max_req_size, num_requests, config.chunked_prefill_size)
    budget = max(min(config.chunked_prefill_size, num_seqs * length), least, num_seqs, 2 * config.mtp_step + 1)
    threshold = config.long_prefill_token_threshold
    architecture = (HYBRID if config.recurrent else PLAIN) if has_runner else UNBUILT
    options = {key: getattr(config, key) for key in SAME if hasattr(config, key)} | {
        "model": model_folder(architecture),
        "load_format": "dummy",
        "enforce_eager": True,
        "dtype": "float32",
        "max_model_len": length,
        "max_num_batched_tokens": budget,
        "max_num_seqs": num_seqs,
        "long_prefill_token_threshold": min(length, max(threshold, least)) if threshold else 0,
        "num_gpu_blocks_override": layout.num_blocks(length),
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "async_scheduling": config.overlap_schedule and has_runner,
        "distributed_executor_backend": "uni",
    }
    if layout.layers[1:]:  # or vLLM would make them all full attention, for a connector that knows no groups
        options["disable_hybrid_kv_cache_manager"] = False
    if connector := _connector(layout, role):
        options["kv_transfer_config"] = connector
    if config.enable_kv_cache_events:
        options["kv_events_config"] = their.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    if config.mtp_step:
        is_mtp = config.speculative_method == "mtp"
        ours, lookup = {"method": DRAFTER + "-ngram" * (not is_mtp)}, {"method": "ngram", "prompt_lookup_max": 2}
        options["speculative_config"] = {**(ours if has_runner else lookup), "num_speculative_tokens": config.mtp_step}
    return options


def engine_config(layout: Layout, options: dict[str, Any], has_runner: bool) -> Any:
    """With no runner there is no model either, so what vLLM would learn from one is put in afterwards."""
    config, block = layout.config, options.pop("block_size")
    if transfer := options.get("kv_transfer_config"):
        options["kv_transfer_config"] = their.KVTransferConfig(**transfer)
    made = their.EngineArgs(**known(their.EngineArgs, **options), skip_tokenizer_init=True).create_engine_config()
    made.cache_config.block_size = layout.shortest_block_tokens
    if config.recurrent:
        vars(made.cache_config).update(known(their.CacheConfig, mamba_block_size=block, mamba_cache_mode="align"))
    if config.overlap_schedule and not has_runner:
        made.scheduler_config.async_scheduling = True
    if config.mtp_step and config.speculative_method == "mtp" and not has_runner:
        made.speculative_config.method = "eagle"
        vars(made.speculative_config).pop("speculator_config", None)
        if hasattr(made, "num_hash_lookahead_tokens"):
            made.num_hash_lookahead_tokens = made._resolve_num_hash_lookahead_tokens()
    return made


def attention_layer(layout: Layout, layer: Layer) -> Any:
    """Before 0.35 each kind of layer has a spec class of its own, where it now names its manager."""
    width = layout.page_words // layer.block_tokens // 2
    shape = {"block_size": layer.block_tokens, "num_kv_heads": 1, "head_size": width, "dtype": torch.float32}
    manager = their.SlidingWindowManager if layer.window else their.FullAttentionManager
    window = {"sliding_window": layer.window} if layer.window else {}
    if hasattr(manager, "layer_config"):
        return manager.layer_config(their.AttentionSpec(**shape), **window)
    specs = vars(import_module(their.AttentionSpec.__module__))
    return specs["SlidingWindowSpec" if layer.window else "FullAttentionSpec"](**shape, **window)


def recurrent_layer(layout: Layout) -> Any:
    """For scheduler depth. A runner's comes from vLLM's own base class."""
    config, alignment = layout.config, layout.config.prefill_checkpoint_alignment
    blocks = {"num_speculative_blocks": config.mtp_step, "prefill_checkpoint_alignment": alignment}
    blocks["num_prefill_checkpoint_blocks"] = int(bool(alignment))
    shape = {"block_size": config.block_size, "shapes": ((layout.page_words,),), "dtypes": (torch.float32,)}
    spec = their.MambaSpec(**known(their.MambaSpec, **shape, **blocks, mamba_cache_mode="align"))
    if hasattr(their.MambaManager, "layer_config"):
        return their.MambaManager.layer_config(spec, enable_prefix_caching=True, **blocks)
    return spec


def _connector(layout: Layout, role: Role) -> Any:
    config, connectors = layout.config, list[dict[str, Any]]()
    if role != "main":
        extra = {"mamba_checkpoint_backoff": getattr(config, "mamba_checkpoint_backoff", False)}
        has_worker = hasattr(their, "KVConnectorRole")
        name = f"{PACKAGE}.nixl:SchedulerSide" if has_worker else "NixlConnector"
        connectors.append(_named(name, "kv_producer" if role == "prefill" else "kv_consumer", extra))
    if config.kv_connector:
        connectors.append(_named(config.kv_connector, "kv_both", config.kv_connector_extra_config))
    elif config.host_pages:
        extra = {
            "spec_name": "HostSpec",
            "spec_module_path": f"{PACKAGE}.offload",
            "cpu_bytes_to_use": layout.host_chunks * config.blocks_per_chunk * layout.page_words * WORD_BYTES,
            "blocks_per_chunk": config.blocks_per_chunk,
            "offload_prompt_only": config.offload_prompt_only,
        }
        connectors.append(_named("OffloadingConnector", "kv_both", extra | config.kv_connector_extra_config))
    if not connectors:
        return None
    outer = _named("MultiConnector", "kv_both", {"connectors": connectors}) if connectors[1:] else connectors[0]
    return outer | {"engine_id": role, "kv_load_failure_policy": config.kv_load_failure_policy}


def _named(name: str, role: str, extra: dict[str, Any]) -> dict[str, Any]:
    module, _, own = name.rpartition(":")
    named = {"kv_connector": own, "kv_connector_module_path": module or None}
    return named | {"kv_role": role, "kv_connector_extra_config": dict(extra)}
