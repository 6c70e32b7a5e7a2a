"""NIXL's connector with its scheduler side alone. `pd` does the work of the other."""

from typing import Any

from hybridcheck.drivers.vllm.source import their

Base: Any = their.KVConnectorBase_V1
Nixl: Any = their.KVConnectorFactory.get_connector_class(
    their.KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
)
Idle = type("Idle", (Base,), dict.fromkeys(Base.__abstractmethods__, lambda *_, **__: None))


class SchedulerSide(Nixl):
    def __new__(cls, vllm_config: Any, role: Any, kv_cache_config: Any) -> Any:
        return (Idle if role == their.KVConnectorRole.WORKER else Nixl)(vllm_config, role, kv_cache_config)
