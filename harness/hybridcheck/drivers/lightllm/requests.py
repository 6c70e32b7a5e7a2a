"""A request as the HTTP server and the probes know it."""

from dataclasses import dataclass
from typing import Any

from hybridcheck.session import Tracked

ID_STRIDE = 8  # LightLLM keeps the IDs in between for the other samples of a request


@dataclass(eq=False)
class Served(Tracked):
    pd_params: bytes | None = None
    shm: Any = None  # LightLLM's `Req`, once there is a free one
    is_routed: bool = False  # and so known to the detokenizer
    is_finished: bool = False  # then only its `Req` is still to be given back
    num_emitted: int = 0
    # Only probes can tell the rest.
    infer: Any = None  # its `InferReq` on the first rank, once admitted
    host_tokens: int | None = None  # how far the pages found on the host reach, once they have been looked up
    is_receiving: bool = False
    is_retired: bool = False
    has_lost_page: bool = False

    @property
    def id(self) -> int:
        return self.number * ID_STRIDE

    @property
    def reason(self) -> str | None:
        """Some commits have no word for a failed transfer, and call it a stop."""
        reason: str | None = self.shm.finish_status.get_finish_reason()
        return "error" if reason == "stop" and self.has_lost_page else reason
