"""How a live server is treated. Apart from the server, so that other targets need not wait for httpx."""

from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from hybridcheck.schedule.case import Mode

LEAST_CONTEXT_TOKENS = 64


@dataclass(frozen=True)
class ServerOptions:
    api: str | None = None
    mode: Mode | None = None
    timeout_seconds: float = 120
    may_flush: bool = False
    passes_near_ties: bool = False
    uses_text: bool = False
    logs: tuple[Path, ...] = ()
    context_tokens: int | None = None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
