"""What an adapter for a server's API supplies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hybridcheck.schedule.case import Mode
from hybridcheck.servers.http import Http
from hybridcheck.servers.replies import Ask, Reply
from hybridcheck_reference.events import Tier

TOP_K = 20  # the most that vLLM gives by default


@dataclass
class Facts:
    """What a server says of itself. None is for what must be measured, or cannot be known."""

    model: str
    context_tokens: int  # 0 if it does not say
    version: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    vocab_size: int | None = None
    page_tokens: int | None = None  # hits are multiples of this
    chunk_tokens: int | None = None
    mode: Mode = "normal"
    takes_only_text: bool = False
    has_cold_runs: bool = True  # whether a request can be made to pass every tier by
    flushes: tuple[Tier, ...] = ()
    # Unrelated prompts push everything off the device once they have this many tokens and have met every slot.
    filler_tokens: int | None = None
    num_slots: int = 0
    hidden_noise: str = ""  # a known cause of noise that cold runs do not show, and how to be rid of it


class Api(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    owner: ClassVar[str]  # its `owned_by` in /v1/models
    has_salt: ClassVar[bool] = False
    no_hits_hint: ClassVar[str] = "check that its prefix cache is on"

    def __init__(self, http: Http, logs: Sequence[Path]) -> None:
        self.http, self.logs = http, logs

    @abstractmethod
    async def facts(self) -> Facts: ...

    @abstractmethod
    async def generate(self, ask: Ask, reply: Reply) -> None:
        """Greedy, and on past any end token. Fills in the reply as it comes."""

    async def model_card(self) -> Any:
        return (await self.http.call("/v1/models"))["data"][0]

    def streams(self, ask: Ask) -> bool:
        return True

    async def flush(self, tier: Tier) -> None:
        raise NotImplementedError

    async def find_tiers(self, replies: Sequence[Reply]) -> None:
        """Adds `tiers` from the logs, where the replies have only a total."""
        return

    async def count_tokens(self, text: str) -> int | None:
        """None if this adapter sends no text."""
        return None

    async def can_save_slots(self) -> bool:
        return False

    async def move_slot(self, action: str, slot: int, number: int) -> None:
        """Saves the slot to, or restores it from, the file with that number."""
        raise NotImplementedError
