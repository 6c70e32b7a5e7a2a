"""The connectors that run by their names alone, and the options that a search draws for each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hybridcheck.schedule.case import Case, under_policy, without_expectations
from hybridcheck.schedule.fixed import NAME_KEYS, connector_of, policy_of_connector
from hybridcheck.schedule.validation import is_valid
from hybridcheck_reference.config import policies_of

UCM_BACKEND = "ucm.integration.sglang.unifiedcache_store:UnifiedCacheStore"
SERVER_ARGS = "lmcache.mp.autostart.server_args"
SEPARATE = {SERVER_ARGS: "--separate-object-groups"}


@dataclass(frozen=True)
class KnownConnector:
    key: str  # of the config, that names it
    name: str
    variants: tuple[dict[str, Any], ...] = ({},)  # of its options, each as often as it should be drawn
    package: str = ""  # of one that has a repository of its own
    sources: tuple[str, ...] = ()  # of one that is part of its engine: what the paths of its own files contain
    findings: str = ""  # the folder of cases that show its known defects
    # The rest is for `init`.
    build_file: str = ""  # which its repository has, and an unpacked wheel does not
    build: str = ""
    engine_release: str = ""  # the newest that its own newest release can import
    python: str = "3.11"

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
        package="lmcache",
        findings="lmcache",
        build_file="setup.py",
        build="NO_GPU_EXT=1 python setup.py build_ext --inplace",
        engine_release="0.34.0",
    ),
    KnownConnector(
        "kv_connector",
        "SimpleCPUOffloadConnector",
        ({}, {}, {"lazy_offload": True}),
        sources=("vllm/v1/simple_kv_offload/", "kv_connector/v1/simple_cpu_offload_connector.py"),
    ),
    KnownConnector(
        "kv_connector",
        "MooncakeStoreConnector",
        ({}, {}, {"lookup_async": True}),
        sources=("kv_connector/v1/mooncake_store/", "kv_connector/v1/mooncake/store/"),
    ),
    KnownConnector(
        "hicache_storage_backend",
        UCM_BACKEND,
        ({}, {}, _ucm_pipeline("Cache|Posix")),
        package="ucm",
        build_file="CMakeLists.txt",
        build="cmake -B build -DRUNTIME_ENVIRONMENT=simu -DCMAKE_INSTALL_PREFIX=. && make -C build -j 4 install",
        engine_release="1.0.1",
        python="3.12",
    ),
)


def known_connector(config: Mapping[str, Any]) -> KnownConnector | None:
    """The one that these config keys name, with or without its module."""
    named = connector_of(config)
    for each in KNOWN_CONNECTORS:
        if str(named.get(each.key)).rpartition(":")[2] == each.name.rpartition(":")[2]:
            return each
    return None


def connectors_in(paths: Collection[str]) -> list[KnownConnector]:
    """Those of an engine's own connectors to which any of these files belong."""
    return [each for each in KNOWN_CONNECTORS if any(part in path for part in each.sources for path in paths)]


def drawn_options(overrides: Mapping[str, Any], byte: int) -> dict[str, Any]:
    """As config keys."""
    if not (connector := known_connector(overrides)):
        return {}
    options = connector.variants[byte * len(connector.variants) >> 8]
    return {f"{connector.key}_extra_config": options} if options else {}


def possible_connectors(overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The keys that name a connector and give its options, in any schedule that is drawn with these overrides."""
    return [connector_of(drawn_options(overrides, byte) | dict(overrides)) for byte in range(256)]


def through_connector(case: Case, overrides: Mapping[str, Any]) -> Case | None:
    """A bundled case, with the connector that `overrides` name as its host or storage tier, if it has that tier."""
    if own := connector_of(case.config):  # it shows a defect of one, under those options
        is_same = known_connector(own) == known_connector(overrides)
        return replace(case, config=case.config | dict(overrides) | own) if is_same else None
    policy, config = policy_of_connector(overrides), case.settings()
    has_tier = config.has_storage if policy == "sglang" else config.host_pages
    if not has_tier or policy not in policies_of(case.family):
        return None
    case = under_policy(without_expectations(case), policy)
    case = replace(case, config=case.config | dict(overrides))
    return case if is_valid(case) else None
