"""All that the real model needs to know of LightLLM: the module that starts it, its flags and its routes."""

from pathlib import Path
from typing import Any, NamedTuple

from hybridcheck.schedule.case import Mode
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights.qwen import qwen_layout

MODULE = "lightllm.server.api_server"
NEEDS = ("atomics", "easydict", "fastapi", "hypercorn", "psutil", "rpyc", "transformers", "uvloop", "websockets", "zmq")
PD_FLAG = "--pd_kv_page_size"  # which a commit has if its PD nodes take the flags below
ALIVE_ROUTE, READY_ROUTE, LOAD_ROUTE = "/liveness", "/readiness", "/token_load"
LOAD_FIELD = "dynamic_max_load"  # which is set as a request is admitted, and is 0 once the router has let go of all
MAX_RUNNING_REQUESTS = 8
SPARE_TOKENS = 32  # of the pool, beyond the longest request. Its router admits one only with some room left
Flags = dict[str, Any]  # a flag that takes no value has True


class Role(NamedTuple):
    name: str
    host: str
    flags: Flags
    gpus: range


def roles(config: LinearFullConfig, mode: Mode, device: str, model: Path) -> list[Role]:
    """The first takes the requests. A PD node refuses the address 127.0.0.1, so it is given another on loopback."""
    common = {"model_dir": model} | _sizes(config) | _backends(device) | _drafts(config, model)
    if mode == "normal":
        return [Role("server", "127.0.0.1", common | _tiers(config) | {"tp": config.tp}, range(config.tp))]
    node = common | {"pd_master_ip": "{master.host}", "pd_master_port": "{master.port}", "pd_trans_mode": "nixl"}
    node |= {"pd_kv_page_size": config.pd_kv_page_size, "pd_kv_page_num": 4}
    prefill, decode = config.tp_of("prefill"), config.tp_of("decode")
    return [
        Role("master", "127.0.0.1", common | {"run_mode": "pd_master"}, range(0)),
        Role("prefill", "127.0.0.2", node | _tiers(config) | {"run_mode": "prefill", "tp": prefill}, range(prefill)),
        Role("decode", "127.0.0.2", node | {"run_mode": "decode", "tp": decode}, range(prefill, prefill + decode)),
    ]


def _sizes(config: LinearFullConfig) -> Flags:
    return {
        "host": "{host}",
        "port": "{port}",
        "nccl_port": "{nccl_port}",
        "data_type": "float16",  # its linear attention refuses float32
        "disable_vision": True,
        "disable_audio": True,
        "disable_shm_warning": True,
        "max_total_token_num": config.device_tokens,
        "max_req_total_len": min(config.max_request_tokens, config.device_tokens - SPARE_TOKENS),
        "chunked_prefill_size": config.chunked_prefill_size,
        "batch_max_tokens": config.prefill_batch_tokens,
        "running_max_req_size": min(config.running_max_req_size, MAX_RUNNING_REQUESTS),
        "linear_att_hash_page_size": config.linear_att_hash_page_size,
        "linear_att_page_block_num": config.linear_att_page_block_num,
        "linear_att_cache_size": config.linear_att_cache_size,
    }


def _backends(device: str) -> Flags:
    """On a GPU, it chooses its own."""
    if device == "cuda":
        return {}
    return {"disable_cudagraph": True, "llm_prefill_att_backend": "triton", "llm_decode_att_backend": "triton"}


def _drafts(config: LinearFullConfig, model: Path) -> Flags:
    if not config.mtp_step:
        return {}
    mode = "vanilla_with_att" if config.mtp_step == 1 else "eagle_with_att"
    return {"mtp_mode": mode, "mtp_step": config.mtp_step, "mtp_draft_model_dir": model}


def _tiers(config: LinearFullConfig) -> Flags:
    """The CPU tier's size is given in GiB. Half a page more allows for its alignment."""
    if not config.host_pages:
        return {}
    layout = qwen_layout(config)
    halves = config.big_page_tokens * (layout.kv_layers + bool(config.mtp_step)) * layout.kv_words
    halves += layout.linear_layers * (layout.conv_columns * layout.conv_words + 2 * layout.ssm_words)
    return {"enable_cpu_cache": True, "cpu_cache_storage_size": (config.host_pages + 0.5) * 2 * halves / 2**30}
