"""What no edit of a case may change: the keys that `--set` gives, and a connector with its options."""

from collections.abc import Collection, Mapping
from typing import Any

from hybridcheck.schedule.case import Case, under_policy
from hybridcheck_reference.config import config_class

# A connector that has lost its options falls back on a default folder or server, which may be someone else's.
NAME_KEYS = {"kv_connector": "vllm", "hicache_storage_backend": "sglang"}  # each with its policy
OPTION_KEYS = {"kv_connector_extra_config": "vllm", "hicache_storage_backend_extra_config": "sglang"}
CONNECTOR_KEYS = (*NAME_KEYS, *OPTION_KEYS, "connector_hooks")
HOST_TIER_KEYS = ("host_pages", "blocks_per_chunk", "offload_prompt_only")  # which become its options too


def connector_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the config neither names a connector nor gives options to one."""
    return {key: config[key] for key in CONNECTOR_KEYS if config.get(key) and config[key] != "file"}


def policy_of_connector(config: Mapping[str, Any]) -> str | None:
    policies = NAME_KEYS | OPTION_KEYS
    return next((policies[key] for key in connector_of(config) if key in policies), None)


def fixed_keys_changed(case: Case, edited: Case, set_keys: Collection[str]) -> list[str]:
    """Those of `set_keys` and of a connector's that the edit changes."""
    if connector_of(case.config) != connector_of(edited.config):
        return [*connector_of(case.config) | connector_of(edited.config)]
    if connector_of(case.config):
        set_keys = [*set_keys, *HOST_TIER_KEYS]
    if set_keys and edited.policy != case.policy:
        # `--set` spoke the first policy. Both go there and back, so that only the edit can tell them apart.
        case, edited = (under_policy(each, case.policy) for each in (under_policy(case, edited.policy), edited))
    keys = config_class(case.family, case.policy).spelled(dict.fromkeys(set_keys))
    return [
        key
        for key in keys
        if (key in case.config, case.config.get(key)) != (key in edited.config, edited.config.get(key))
    ]
