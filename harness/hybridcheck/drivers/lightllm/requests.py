"""A request as the HTTP server and the hooks know it."""

from dataclasses import dataclass
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck_reference.events import Request

ID_STRIDE = 8  # LightLLM keeps the IDs in between for the other samples of a request


@dataclass(eq=False)
class Tracked:
    request: Request
    number: int
    pd_params: bytes | None = None
    shm: Any = None  # LightLLM's `Req`, once there is a free one
    infer: Any = None  # its `InferReq` on the first rank, once admitted
    host_tokens: int | None = None  # how far the pages found on the host reach, once they have been looked up
    is_aborted: bool = False
    is_receiving: bool = False
    is_retired: bool = False
    is_finished: bool = False  # then only its `Req` is still to be given back
    has_lost_page: bool = False
    num_emitted: int = 0
    num_decodes: int = 0


class Requests(dict[int, Tracked]):
    """By LightLLM's ID."""

    def __init__(self) -> None:
        super().__init__()
        self.prefixes: dict[int, tuple[str, int]] = {}  # by hash: a request with that prefix, and its length

    def __missing__(self, number: int) -> Tracked:
        raise TargetFault("unknown-request", f"it names a request {number}, which it was never given or has ended")

    def named(self, name: str) -> Tracked | None:
        return next((each for each in self.values() if each.request.id == name and not each.is_finished), None)

    def admitted(self) -> list[Tracked]:
        return [each for each in self.values() if each.infer and not each.is_finished]

    def prefix(self, key: int, holder: str) -> tuple[str, int]:
        if key not in self.prefixes:
            raise TargetFault("unknown-hash", f"{holder} is kept under a hash that no prompt has")
        return self.prefixes[key]
