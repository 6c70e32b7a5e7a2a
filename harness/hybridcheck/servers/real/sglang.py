"""SGLang's flags. PD would need its router, which is another program."""

from hybridcheck.schedule.case import Mode
from hybridcheck.servers.real.engine import LOOPBACK, Engine, Model, Role, longest_request, most_requests
from hybridcheck_reference.config import LinearFullConfig

STATES_PER_REQUEST = 8  # its own, those that it is saving, and some for the tree


def roles(config: LinearFullConfig, mode: Mode, device: str, model: Model) -> list[Role]:
    flags = {
        "model-path": model.folder,
        "host": "{host}",
        "port": "{port}",
        "nccl-port": "{nccl_port}",
        "dtype": model.dtype,
        "tp-size": config.tp,
        "max-total-tokens": config.device_tokens,
        "context-length": longest_request(config),
        "max-running-requests": most_requests(config),
        "max-mamba-cache-size": STATES_PER_REQUEST * most_requests(config),
        "chunked-prefill-size": config.chunked_prefill_size,
    }
    if config.host_pages:
        ratio = max(2, config.host_pages * config.big_page_tokens / config.device_tokens)
        flags |= {"enable-hierarchical-cache": True, "hicache-ratio": ratio}
    return [Role("server", LOOPBACK, flags, range(config.tp))]


ENGINE = Engine(
    "sglang", "sglang.launch_server", roles, {"host": "", "tp": ""}, environment={"SGLANG_HOST_IP": LOOPBACK}
)
