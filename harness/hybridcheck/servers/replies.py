"""What a server is asked, what it answers, and how far two answers are apart."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Literal

from hybridcheck_reference.events import Hits

Prompt = tuple[int, ...] | tuple[str, ...]  # token IDs, or pieces of text that are one token each
Logprobs = dict[int, float]
Trouble = Literal["refused", "http-error", "stream-cut", "bad-reply", "server-died", "hung"]


class ServerError(Exception):
    def __init__(
        self, trouble: Trouble, message: str, status: int = 0, details: tuple[str, ...] = (), is_in_stream: bool = False
    ) -> None:
        super().__init__(message)
        self.trouble, self.status, self.details = trouble, status, details
        self.name = f"http-{status}" if status and not is_in_stream else trouble  # in its signature


@dataclass(frozen=True)
class Ask:
    prompt: Prompt
    num_tokens: int
    salt: str = ""  # requests share a cache only with those of the same salt, where the API has one
    is_cold: bool = False
    will_be_cut: bool = False


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # the top few at each step
    texts: list[str] = field(default_factory=list)
    num_unsent: int = 0  # llama-server does not stream a token that is only part of a character
    cached: int = 0
    tiers: Hits | None = None  # where the server says how `cached` is made up
    slot: int | None = None
    prompt_tokens: int | None = None
    request_id: str = ""
    is_complete: bool = False
    error: ServerError | None = None
    progress: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_hit_known(self) -> bool:
        """Some servers give it only with the last token, which a request that was cut never gets."""
        return self.is_complete or self.cached > 0

    def add(self, token: int, logprobs: dict[int, float | None]) -> None:
        self.tokens.append(int(token))
        self.logprobs.append({int(key): math.nan if value is None else float(value) for key, value in logprobs.items()})
        self.progress.set()


@dataclass(frozen=True)
class Difference:
    """Of two continuations of one prompt, up to and including their first different token."""

    distances: list[float]  # by step: the largest change in a logprob that both have
    flip: int | None  # the index of that token
    lead: float  # how far the first's token led the second's there

    @property
    def distance(self) -> float:
        return max(self.distances, default=0.0)


def difference(expected: Reply, reply: Reply, offset: int = 0) -> Difference:
    """`reply` begins at `expected`'s output token `offset`."""
    distances = []
    for index, (a, b) in enumerate(zip(expected.logprobs[offset:], reply.logprobs, strict=False)):
        first, second = expected.tokens[offset + index], reply.tokens[index]
        # Some servers give only the chosen token's logprob. At a tie, the two choices have the same one.
        pairs = [(a[token], b[token]) for token in a.keys() & b.keys()]
        pairs.append((a.get(first, math.nan), b.get(second, math.nan)))
        distances.append(max(_apart(*pair) for pair in pairs))
        if first != second:
            unlisted = math.inf if len(a) > 1 else distances[-1]
            lead = a[first] - a[second] if second in a else unlisted
            return Difference(distances, index, lead)
    return Difference(distances, None, 0.0)


def _apart(a: float, b: float) -> float:
    """A NaN is far from everything, and an infinity from all but itself."""
    if a == b:
        return 0.0
    return math.inf if math.isnan(a - b) else abs(a - b)
