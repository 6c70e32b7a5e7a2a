"""What the cache-free models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Pass:
    """Every cell that one sequence produces, from token 0.

    A component is [row, layer, lane], and its last row belongs to the last token. A recurrent one starts with extra
    rows of zeros: what a request holds before its first token.
    """

    num_tokens: int
    components: dict[str, Array]
    final: Array  # [token, ...]: the input of the output head
    strides: Mapping[str, int] = field(default_factory=dict)  # tokens per row, where that is not 1

    def rows(self, component: str, end: int, count: int) -> Array:
        """The last `count` rows that exist after `end` tokens."""
        cells, stride = self.components[component], self.strides.get(component, 1)
        stop = len(cells) - self.num_tokens // stride + end // stride
        return cells[stop - count : stop]


class Model(ABC):
    weights: Mapping[str, Array]
    # The largest error allowed in any element of a component or of "logits". Without an entry, bits must be equal.
    bounds: Mapping[str, float]

    @abstractmethod
    def run(self, tokens: NDArray[np.int64]) -> Pass: ...

    @abstractmethod
    def logits(self, final: Array) -> Array:
        """[token, 1, lane] from rows of `Pass.final`."""

    @abstractmethod
    def pick(self, logits: Array) -> list[int]:
        """The greedy token for each row of `logits`."""

    @abstractmethod
    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        """Stored words as the values that they stand for."""

    def generate(self, prompt: NDArray[np.int64], count: int, guess: Sequence[int] = ()) -> list[int]:
        """The greedy continuation. A guess cannot change it, but a right one takes a single pass instead of `count`."""
        output = list(guess[:count])
        while True:
            fed = output[: count - 1]
            final = self.run(np.concatenate([prompt, np.array(fed, dtype=np.int64)])).final
            picked = self.pick(self.logits(final[len(prompt) - 1 :]))
            agreed = next((i for i, token in enumerate(fed) if token != picked[i]), len(fed))
            output = picked[: agreed + 1]
            if len(output) == count:
                return output
