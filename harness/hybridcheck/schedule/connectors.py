"""The connectors that run by their names alone, and the options that a search draws for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hybridcheck.schedule.fixed import NAME_KEYS, connector_of

UCM_BACKEND = "ucm.integration.sglang.unifiedcache_store:UnifiedCacheStore"
SERVER_ARGS = "lmcache.mp.autostart.server_args"
SEPARATE = {SERVER_ARGS: "--separate-object-groups"}


@dataclass(frozen=True)
class KnownConnector:
    key: str  # of the config, that names it
    name: str
    variants: tuple[dict[str, Any], ...] = ({},)  # of its options, each as often as it should be drawn
    package: str = ""  # of one that has a repository of its own. It also names its findings

    @property
    def policy(self) -> str:
        return NAME_KEYS[self.key]


def _ucm_pipeline(name: str) -> dict[str, Any]:
    return {"kv_connector_extra_config": {"ucm_connector_config": {"store_pipeline": name}}}


KNOWN_CONNECTORS = (
    KnownConnector(
        "kv_connector",
        "LMCacheMPConnector",
        (
            *({}, {}, SEPARATE, SEPARATE, SEPARATE),
            {"lmcache.mp.mp_transfer_mode": "engine_driven"} | SEPARATE,
            {"lmcache.mp.eager_prefetch": True} | SEPARATE,
            {"lmcache.mp.lazy_offload": True} | SEPARATE,
        ),
        "lmcache",
    ),
    KnownConnector("kv_connector", "SimpleCPUOffloadConnector", ({}, {}, {"lazy_offload": True})),
    KnownConnector("hicache_storage_backend", UCM_BACKEND, ({}, {}, _ucm_pipeline("Cache|Posix")), "ucm"),
)


def known_connector(config: Mapping[str, Any]) -> KnownConnector | None:
    """The one that these config keys name, with or without its module."""
    named = connector_of(config)
    for each in KNOWN_CONNECTORS:
        if str(named.get(each.key)).rpartition(":")[2] == each.name.rpartition(":")[2]:
            return each
    return None


def drawn_options(overrides: Mapping[str, Any], byte: int) -> dict[str, Any]:
    """As config keys."""
    if not (connector := known_connector(overrides)):
        return {}
    options = connector.variants[byte * len(connector.variants) >> 8]
    return {f"{connector.key}_extra_config": options} if options else {}


def possible_connectors(overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The keys that name a connector and give its options, in any schedule that is drawn with these overrides."""
    return [connector_of(drawn_options(overrides, byte) | dict(overrides)) for byte in range(256)]
