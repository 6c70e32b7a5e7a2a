"""LightLLM's flags and routes."""

from pathlib import Path

from hybridcheck.schedule.case import Mode
from hybridcheck.servers.real.engine import (
    LOOPBACK,
    Engine,
    Flags,
    Model,
    Role,
    host_bytes,
    longest_request,
    most_requests,
)
from hybridcheck_reference.config import LinearFullConfig

NEEDS = ("atomics", "easydict", "fastapi", "hypercorn", "psutil", "rpyc", "transformers", "uvloop", "websockets", "zmq")
NODE_HOST = "127.0.0.2"  # a PD node refuses 127.0.0.1, and this is on loopback too
PREFILL_NAMES = ("prefill", "prefill2")


def roles(config: LinearFullConfig, mode: Mode, device: str, model: Model) -> list[Role]:
    """The replicas of `dp` are prefill nodes."""
    common: Flags = {"model_dir": model.folder, "data_type": model.dtype}
    common |= _sizes(config) | _backends(device, model) | _drafts(config, model.folder)
    if mode == "normal":
        return [Role("server", LOOPBACK, common | _tiers(config) | {"tp": config.tp}, range(config.tp))]
    node = common | {"pd_master_ip": "{master.host}", "pd_master_port": "{master.port}", "pd_trans_mode": "nixl"}
    node |= {"pd_kv_page_size": config.pd_kv_page_size, "pd_kv_page_num": 4}
    prefill, decode = config.tp_of("prefill"), config.tp_of("decode")
    topology = f"{config.dp}p1d" if config.dp > 1 else None  # so that it is ready only once all have joined
    made = [Role("master", LOOPBACK, common | {"run_mode": "pd_master", "pd_master_mode": topology}, range(0))]
    for index, name in enumerate(PREFILL_NAMES[: config.dp]):
        flags = node | _tiers(config) | {"run_mode": "prefill", "tp": prefill}
        made.append(Role(name, NODE_HOST, flags, range(index * prefill, (index + 1) * prefill)))
    gpus = range(config.dp * prefill, config.dp * prefill + decode)
    return [*made, Role("decode", NODE_HOST, node | {"run_mode": "decode", "tp": decode}, gpus)]


def _sizes(config: LinearFullConfig) -> Flags:
    batch_tokens = min(config.prefill_batch_tokens, config.device_tokens - 1)  # it refuses a batch as large as its pool
    return {
        "host": "{host}",
        "port": "{port}",
        "nccl_port": "{nccl_port}",
        "disable_vision": True,
        "disable_audio": True,
        "disable_shm_warning": True,
        "max_total_token_num": config.device_tokens,
        "max_req_total_len": longest_request(config),
        "chunked_prefill_size": min(config.chunked_prefill_size, batch_tokens),
        "batch_max_tokens": batch_tokens,
        "running_max_req_size": most_requests(config),
        "page_size": config.page_size if config.page_size > 1 else None,
        "linear_att_hash_page_size": config.linear_att_hash_page_size,
        "linear_att_page_block_num": config.linear_att_page_block_num,
        "linear_att_cache_size": config.linear_att_cache_size,
    }


def _backends(device: str, model: Model) -> Flags:
    """Left to choose, it tries each backend in a process of its own, and on a CPU ends with Triton's."""
    if device == "cuda":
        return {}
    backend = "triton" if model.is_ours else None  # another model may have no such backend
    return {"disable_cudagraph": True, "llm_prefill_att_backend": backend, "llm_decode_att_backend": backend}


def _drafts(config: LinearFullConfig, model: Path) -> Flags:
    if not config.mtp_step:
        return {}
    mode = "vanilla_with_att" if config.mtp_step == 1 else "eagle_with_att"
    return {"mtp_mode": mode, "mtp_step": config.mtp_step, "mtp_draft_model_dir": model}


def _tiers(config: LinearFullConfig) -> Flags:
    return {"enable_cpu_cache": True, "cpu_cache_storage_size": host_bytes(config) / 2**30} if config.host_pages else {}


ENGINE = Engine(
    "lightllm",
    "lightllm.server.api_server",
    roles,
    {
        "host": "",
        "tp": "",
        "mtp": "qwen3_5_mtp",
        "paged-kv": "--page_size",
        "pd": "--pd_kv_page_size",
        "dp": "--pd_master_mode",
    },
    NEEDS,
    alive_route="/liveness",
    ready_route="/readiness",
    load=("/token_load", "dynamic_max_load"),  # which is set as a request is admitted
    takes_text=True,  # a PD master takes nothing else
    nests_text_config=True,
)
