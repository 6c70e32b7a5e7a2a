"""The tokens that prompts are made of. They are ordinary ones: a special or unknown ID can end a server."""

from typing import Annotated

from msgspec import Meta

from hybridcheck.schedule.case import Name, Strict
from hybridcheck.servers.replies import Prompt, Reply
from hybridcheck_reference.weights import hashed_words

FIRST_ID, END_ID = 1000, 2000  # in a vocabulary that has them
# Most tokenizers have one token for each of these, with its space.
WORDS = """
the of and to in is was for on that with as by at from it an be this which or are not have had has but one all were
they their been its also first new more two who after other when there can into time only over some would these about
most many then them may up out such than so between made used where later under year while during both well through
three part state city world school people because each same work life long high house name group back home water small
great good old day way man game team music film book line area early end left right just like make know take
"""


class Alphabet(Strict, frozen=True, kw_only=True):
    """IDs in [low, high), or words."""

    low: Annotated[int, Meta(ge=0, le=FIRST_ID)] = 0
    high: Annotated[int, Meta(ge=0, le=END_ID)] = 0
    words: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.words) == (self.low < self.high):
            raise ValueError("prompts need one source; give either `words`, or `low` below `high`")

    @classmethod
    def of_ids(cls, vocab_size: int) -> "Alphabet":
        """Special tokens lie at the two ends of a vocabulary, and the 256 bytes near its start."""
        return cls(low=min(FIRST_ID, vocab_size // 2 + 8), high=min(END_ID, vocab_size))

    def stream(self, name: str, start: int, count: int) -> Prompt:
        return self.spell(hashed_words(f"stream {name}", count, start=start).tolist())

    def output_of(self, reply: Reply) -> Prompt:
        """As it would stand in a later prompt."""
        return tuple(reply.texts) if self.words else tuple(reply.tokens)

    def spell(self, numbers: list[int]) -> Prompt:
        if self.words:
            return tuple(self.words[number % len(self.words)] for number in numbers)
        return tuple(self.low + number % (self.high - self.low) for number in numbers)
