"""What a kind of state tells the rest of the engine. The defaults suit state that is kept per token."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.memory import Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import Node
from hybridcheck_reference.events import Pool


class StateKind(ABC):
    # How PD sends it: in pages as the prompt is computed, or as one page at the end.
    page_kind: str
    per_token: bool

    # The tree

    def can_resume(self, node: Node) -> bool:
        """Whether a request could continue from the node's end."""
        return True

    def resume(self, sequence: Sequence, node: Node | None) -> None:
        """Sets up the sequence's live state as of the node's end, or of token 0."""
        return

    def can_publish(self, sequence: Sequence, end: int) -> bool:
        """Whether to insert the sequence's first `end` tokens when it is released."""
        return True

    def publish(self, sequence: Sequence, node: Node) -> None:
        """Hands the node whatever the sequence owns for the node's end, unless the node has its own."""
        return

    def release(self, sequence: Sequence) -> None:
        """Frees whatever the sequence still owns."""
        return

    def evict(self, node: Node) -> None:
        return

    # Token slots

    def duplicate(self, source: Slots, target: Slots) -> None:
        return

    def poison(self, slots: Slots) -> None:
        return

    # Steps

    def cut(self, sequence: Sequence, end: int) -> int:
        """Where a prefill chunk that could run to `end` must stop."""
        return end

    def after_prefill(self, sequence: Sequence) -> Literal["big", "small"] | None:
        """Takes the snapshot that is due at the sequence's position, and says which."""
        return None

    def accept(self, sequence: Sequence, num_accepted: int) -> None:
        """Keeps the first `num_accepted` candidate positions of the last forward pass."""
        return

    # Pages, for the host tier and for PD

    @abstractmethod
    def page_words(self, num_tokens: int) -> int: ...

    def can_pack(self, sequence: Sequence, end: int) -> bool:
        return True

    @abstractmethod
    def pack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        """Writes what a request that has [0, start) needs in order to have [0, end)."""

    @abstractmethod
    def unpack(self, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        """The inverse. Leaves alone the tokens that the sequence already has in place."""

    # Inspection

    @abstractmethod
    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        """The state of positions [start, sequence.position), as the model would read it."""

    def ledgers(self) -> list[Pool]:
        return []
