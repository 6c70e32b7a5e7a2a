"""What a kind of state tells the rest of the engine. The defaults suit state that is kept per token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck_engine.memory import Slots
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.tree import PageNode
from hybridcheck_reference.events import Entry, Pool, Tally

Copying = dict[str, list[tuple["StateKind", PageNode]]]  # the pages that each copy is going to read


class StateKind(ABC):
    page_kind: str
    per_token: bool  # whether it comes with the token slots. PD sends such state as it is computed, and the rest last
    is_cached = True  # whether it ever enters the tree
    before_eviction: Callable[["StateKind", PageNode], None] = staticmethod(lambda kind, node: None)

    # The tree

    def has(self, node: PageNode) -> bool:
        """Whether the node has a page of this kind."""
        return True

    def first_needed(self, end: int) -> int:
        """Resuming at `end` needs this kind's pages from there on."""
        return 0

    def can_resume(self, node: PageNode) -> bool:
        """Whether a request could continue from the node's end."""
        return True

    def resume(self, sequence: Sequence, node: PageNode | None) -> None:
        """Sets up the sequence's live state as of the node's end, or of token 0."""
        return

    def can_publish(self, sequence: Sequence, end: int) -> bool:
        """Whether to insert the sequence's first `end` tokens when it is released."""
        return True

    def publish(self, sequence: Sequence, node: PageNode) -> None:
        """Hands the node whatever the sequence owns for the node's end, unless the node has its own."""
        return

    def release(self, sequence: Sequence) -> None:
        """Frees whatever the sequence still owns."""
        return

    def evict(self, node: PageNode) -> None:
        return

    def pin(self, node: PageNode) -> None:
        """Keeps the page of a held node until `unpin`, if it could be evicted on its own."""
        return

    def unpin(self, node: PageNode) -> None:
        return

    # A pool of its own that can run out, counted in pages

    has_own_pool = False

    def supply(self) -> int:
        """What is free, or could be evicted."""
        return 0

    def demand(self, sequence: Sequence, end: int) -> int:
        """What the sequence's next step takes, if it runs to `end`."""
        return 0

    def peak_demand(self, sequence: Sequence) -> int:
        """The most that it will come to need beyond what it has, on its way through the tokens known so far."""
        return 0

    def extend(self, sequence: Sequence) -> None:
        """Allocates what goes with the slots that the sequence has just been given."""
        return

    def slide(self, sequence: Sequence, position: int) -> None:
        """Gives up what lies too far before `position`, the last that was computed."""
        return

    def skip_to(self, sequence: Sequence, position: int) -> None:
        """The tokens before `position` will be copied in rather than computed, so it needs only what that one reads."""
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

    def after_decode(self, sequence: Sequence, start: int) -> None:
        """The step began at `start`."""
        return

    def resume_point(self, sequence: Sequence) -> int:
        """The furthest that another request could resume, if this one ended now."""
        return sequence.position

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        """Whether it still has what the token at `position` reads."""
        return True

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

    host_layout = "page_first"
    host_pool_name = "host pages"

    def host_words(self, num_tokens: int) -> list[int]:
        """The size of each tensor of a host page."""
        return [self.page_words(num_tokens)]

    def to_host(self, node: PageNode, tensors: list[Tensor]) -> None:
        raise NotImplementedError

    def from_host(self, sequence: Sequence, start: int, end: int, tensors: list[Tensor]) -> None:
        self.unpack(sequence, start, end, *tensors)

    def last_pages(self, num_tokens: int) -> list[tuple[int, int]]:
        """The spans that PD sends once the whole prompt is computed."""
        return []

    # Inspection

    @abstractmethod
    def cells(self, sequence: Sequence, start: int) -> dict[str, NDArray[np.int32]]:
        """The state of positions [start, sequence.position), as the model would read it."""

    def contents(self, nodes: Iterable[PageNode]) -> Iterator[tuple[str, int, int, Tensor]]:
        """The request, span and words of each page that it has for these nodes, or is keeping for a node to come."""
        yield from ()

    def ledgers(self, copying: Copying) -> list[Pool]:
        return []

    def tallies(self) -> list[Tally]:
        return []

    def entries(self) -> list[Entry]:
        """Its pages in the tree, if they can be evicted apart from their nodes."""
        return []
