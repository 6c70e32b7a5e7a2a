"""What `hybridcheck serve` asks of the child process that runs an engine's own HTTP server."""

from typing import Any

from msgspec import Struct

from hybridcheck.schedule.case import Mode


class Order(Struct, frozen=True):
    target: str
    port: int
    mode: Mode
    family: str
    config: dict[str, Any]
    model_name: str
