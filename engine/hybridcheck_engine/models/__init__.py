"""Models that keep nothing between calls: all that they know of earlier tokens, they read from the cache."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Step(NamedTuple):
    """One request's share of a forward pass. Tensors are 32-bit words unless they are indexes."""

    tokens: Tensor  # the new ones
    slots: Tensor  # of every position so far, the new ones last
    kv: Tensor  # [layer, slot, word]; the model writes the new rows
    recurrent: tuple[Tensor, Tensor] | None  # the window, [layer, column, word], and the SSM matrix, [layer, word]
    num_candidates: int  # how many of the last positions need logits and a state


class Output(NamedTuple):
    logits: Tensor  # [candidate, word]
    tokens: list[int]
    recurrent: tuple[Tensor, Tensor] | None  # the window and the new columns, and [layer, candidate, word]


class PagedModel(Protocol):
    def forward(self, step: Step) -> Output: ...
