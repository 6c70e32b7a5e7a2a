"""A request as the front end and the probes know it."""

from dataclasses import dataclass, field
from typing import Any

from hybridcheck.session import Tracked, events


@dataclass(eq=False)
class Served(Tracked):
    ending: events.Reason | None = None  # as its client was told
    num_emitted: int = 0
    cause: str = ""  # of an error, if it ends in one
    # Only probes can tell the rest.
    upstream: Any = None  # vLLM's `Request`
    is_running: bool = False
    blocks: list[list[int]] = field(default_factory=list)  # by group, as its last step was scheduled
    matched: int = 0  # at its last admission
    arrived: int = 0  # by the load that followed it
    num_admissions: int = 0
    num_lookups: int = 0  # of those, before its first preemption
    was_preempted: bool = False
    has_failed_load: bool = False
    is_handed_over: bool = False  # whether the load that it is waiting for comes from the prefill node
    handed_tokens: int = 0
    reported: events.Hits | None = None


def number_of(request_id: str) -> int:
    """vLLM adds a suffix of its own to each."""
    return int(request_id.partition("-")[0])
