"""How a live server is treated. Apart from the server, so that other targets need not wait for httpx."""

from dataclasses import dataclass
from pathlib import Path

from hybridcheck.schedule.case import Mode


@dataclass(frozen=True)
class ServerOptions:
    api: str | None = None
    mode: Mode | None = None
    timeout_seconds: float = 120
    may_flush: bool = False
    passes_near_ties: bool = False
    uses_text: bool = False
    logs: tuple[Path, ...] = ()
