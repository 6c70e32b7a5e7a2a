"""A case's `config`, one class for each family and policy. Names and defaults are upstream's where upstream has one."""

from hybridcheck_reference import families
from hybridcheck_reference.config.base import MAX_HOST_TOKENS, MAX_TOKENS, Compressed, Config, ModelName, Windowed
from hybridcheck_reference.config.layouts import FREED, TORN, UNWRITTEN, Layout, RowShape
from hybridcheck_reference.config.lightllm import FullConfig, LightLLMConfig, LinearFullConfig, ServerConfig
from hybridcheck_reference.config.sglang import (
    DeepseekV4Config,
    HostLayout,
    LinearWindowConfig,
    MambaConfig,
    MlaConfig,
    RadixConfig,
    SGLangConfig,
    WindowConfig,
)
from hybridcheck_reference.config.vllm import (
    VllmConfig,
    VllmMambaConfig,
    VllmMambaWindowConfig,
    VllmV4Config,
    VllmWindowConfig,
)

__all__ = [
    "CONFIGS", "FREED", "MAX_HOST_TOKENS", "MAX_TOKENS", "TORN", "UNWRITTEN", "Compressed", "Config",
    "DeepseekV4Config", "FullConfig", "HostLayout", "Layout", "LightLLMConfig", "LinearFullConfig",
    "LinearWindowConfig", "MambaConfig", "MlaConfig", "ModelName", "RadixConfig", "RowShape", "SGLangConfig",
    "ServerConfig", "VllmConfig", "WindowConfig", "Windowed", "config_class", "policies_of",
]  # fmt: skip

CONFIGS: dict[tuple[str, str], type[Config]] = {
    (kind.family.name, kind.policy): kind
    for kind in (
        LinearFullConfig,
        DeepseekV4Config,
        MlaConfig,
        FullConfig,
        WindowConfig,
        LinearWindowConfig,
        ServerConfig,
        MambaConfig,
        RadixConfig,
        VllmConfig,
        VllmMambaConfig,
        VllmWindowConfig,
        VllmMambaWindowConfig,
        VllmV4Config,
    )
}


def config_class(family: str, policy: str | None = None) -> type[Config]:
    return CONFIGS[family, policy or families.FAMILIES[family].default_policy]


def policies_of(family: str) -> list[str]:
    return [policy for name, policy in CONFIGS if name == family]
