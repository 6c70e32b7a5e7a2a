"""Models that keep nothing between calls: all that they know of earlier tokens, they read from the cache."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from hybridcheck_kernels.witness import Words


class Step(NamedTuple):
    """One request's share of a forward pass. Tensors are 32-bit words unless they are indexes."""

    tokens: Words  # the new ones
    slots: Words  # of every position so far, the new ones last
    kv: Words  # [layer, slot, word]; the model writes the new rows
    recurrent: tuple[Words, Words] | None  # the window, [layer, column, word], and the SSM matrix, [layer, word]
    num_candidates: int  # how many of the last positions need logits and a state
    window: "Rows | None" = None
    num_padding: int = 0  # of the tokens and of the slots, the last belong to no position


class Output(NamedTuple):
    logits: Words  # [candidate, word]
    tokens: list[int]
    recurrent: tuple[Words, Words] | None = None  # the window and the new columns, and [layer, candidate, word]


class Rows(Protocol):
    """A request's rows of each component, numbered from its first token or entry."""

    def read_words(self, name: str, start: int, end: int) -> Words:
        """[layer, row, word]"""

    def write_words(self, name: str, start: int, rows: Words) -> None: ...


R = TypeVar("R", bound=Rows, covariant=True)


class RowStep(NamedTuple, Generic[R]):
    """A `Step` of DeepSeek-V4."""

    tokens: Words
    start: int
    rows: R
    num_candidates: int
