"""vLLM's flags. PD would need a proxy, which its package does not have."""

import json

from hybridcheck.schedule.case import Mode
from hybridcheck.servers.real.engine import LOOPBACK, Engine, Model, Role, host_bytes, longest_request, most_requests
from hybridcheck_reference.config import LinearFullConfig

GPU_SHARE = 0.3  # it refuses to start unless this much is free, and `check` may have two servers


def roles(config: LinearFullConfig, mode: Mode, device: str, model: Model) -> list[Role]:
    flags = {
        "host": "{host}",
        "port": "{port}",
        "dtype": model.dtype,
        "tensor-parallel-size": config.tp,
        "gpu-memory-utilization": GPU_SHARE,
        "max-model-len": longest_request(config),
        "max-num-seqs": most_requests(config),
        "max-num-batched-tokens": config.chunked_prefill_size,
        "enable-prefix-caching": True,
        "enable-prompt-tokens-details": True,
    }
    if config.host_pages:
        connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
        sizes = {"kv_connector_extra_config": {"cpu_bytes_to_use": host_bytes(config)}}
        flags |= {"kv-transfer-config": json.dumps(connector | sizes), "no-disable-hybrid-kv-cache-manager": True}
    return [Role("server", LOOPBACK, flags, range(config.tp), ("serve", str(model.folder)))]


ENGINE = Engine(
    "vllm",
    "vllm.entrypoints.cli.main",
    roles,
    {"host": "", "tp": ""},
    environment={"VLLM_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
)
