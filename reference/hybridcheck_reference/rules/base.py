"""What the rules of one worker are told and asked."""

from abc import ABC, abstractmethod
from typing import Literal

from hybridcheck_reference.events import Hits, Tier
from hybridcheck_reference.rules.host_pages import HostPages, Transfer
from hybridcheck_reference.rules.prompts import Prefix, Prompts

# By tier, kind of page and prefix: whether a request can resume there, or on the host whether the page is ready.
Contents = dict[tuple[Tier, str, Prefix], bool]


class Impossible(Exception):
    """The scheduler did something that no cache with these rules could have allowed."""


class Rules(ABC):
    host: HostPages

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts
        self.num_tokens = {request: prompt.length for request, prompt in prompts.items()}  # output included
        self.hits: dict[str, Hits] = {}  # from a request's first admission; resuming after a pause is no hit

    @abstractmethod
    def arrive(self, request: str) -> None: ...

    @abstractmethod
    def match(self, request: str) -> int:
        """Admits the request. Returns where the device resumes it."""

    @abstractmethod
    def load(self, request: str, ok: bool = True) -> int:
        """Returns where it resumes with the host's help. A copy that is not `ok` takes its room, and adds nothing."""

    @abstractmethod
    def reserve(self, request: str) -> int:
        """A decode worker makes room for the prompt. Returns how many tokens need not be sent."""

    @abstractmethod
    def receive(self, request: str) -> None: ...

    @abstractmethod
    def position(self, request: str) -> int: ...

    @abstractmethod
    def chunk_end(self, request: str) -> int: ...

    @abstractmethod
    def allocate(self, request: str, num_tokens: int) -> None: ...

    def hold(self, request: str, end: int) -> None:
        """It takes slots up to `end` now, so its steps take none until they get there."""
        raise Impossible("took slots ahead of a request's steps, which this policy has no rule for")

    @abstractmethod
    def advance(self, request: str, position: int) -> None:
        """Tokens up to `position` are in place, and slots beyond it (rejected drafts, or a rewind's) are free again."""

    @abstractmethod
    def after_prefill(self, request: str) -> Literal["big", "small"] | None:
        """Returns the recurrent checkpoint that must be taken, if any."""

    def after_decode(self, request: str) -> None:
        return

    def retire(self, request: str) -> None:
        return

    @abstractmethod
    def release(self, request: str, is_complete: bool) -> None:
        """`is_complete` is false after a pause, an abort or an error."""

    def keep(self, request: str, session: str) -> None:
        """The request was a whole turn of an open session, and has been released."""
        return

    def close(self, session: str) -> None:
        return

    @abstractmethod
    def settle(self, transfer: Transfer, ok: bool) -> bool:
        """Ends a transfer. `ok` is the schedule's verdict; the result also counts damaged files."""

    @abstractmethod
    def flush_device(self) -> None: ...

    @abstractmethod
    def device_contents(self) -> Contents: ...

    def flush(self, tier: Tier) -> None:
        {"device": self.flush_device, "host": self.host.flush, "storage": self.host.stored.clear}[tier]()

    def contents(self) -> Contents:
        return self.device_contents() | {("host", *key): page.ready for key, page in self.host.pages.items()}
