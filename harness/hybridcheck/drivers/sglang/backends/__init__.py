"""Hooks for the storage backends that run by their names alone. Each module has `before_start(connector)`."""

from typing import Any

from hybridcheck.session import Connector, events, prepare_connector

HOOKS = {"UnifiedCacheStore": "ucm"}  # by the backend's class


def prepare_backend(config: Any, role: events.Role) -> Connector:
    own = HOOKS.get(config.connector.partition(":")[2])
    return prepare_connector(config, role, config.hicache_storage_backend_extra_config, own and f"{__name__}.{own}")
