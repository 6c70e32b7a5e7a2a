"""The child's side of `hybridcheck serve`."""

import sys
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import Mode


class Order(Struct, frozen=True):
    folder: str  # of the engine's sources, unless it is installed
    port: int
    mode: Mode
    family: str
    config: dict[str, Any]
    model_name: str


def carry_out(serve: Callable[[Order], None]) -> None:
    try:
        serve(msgspec.json.decode(sys.argv[1], type=Order))
    except UsageError as error:
        sys.exit("\n".join([str(error), *error.details]))
