"""What a step tells each of an engine's connectors. Two probes read it."""

from typing import Any


def metadata_of(scheduler_output: Any, num_connectors: int) -> list[Any]:
    """The PD connector's comes first, and the host tier's last."""
    metadata = scheduler_output.kv_connector_metadata
    return [*metadata.metadata] if num_connectors > 1 else [metadata]
