"""The cache adapter seam: a handful of calls into a cache. The harness adds the scheduler and the witness."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Pool, Tally

__all__ = ["Bytes", "CacheAdapter", "Config", "Pool", "Tally"]

Bytes = NDArray[np.uint8]


class CacheAdapter(ABC):
    """A request lives from `match` to `release`. One that is paused is released, and later matched again."""

    family = "full"  # or "linear_full", for a cache that also has `read_state` and `write_state`

    @abstractmethod
    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        """Starts empty, with room for `config.device_tokens` rows in pages of `config.page_tokens`."""

    @abstractmethod
    def match(self, request: str, tokens: list[int], namespace: str) -> int:
        """Admits the request. Returns how many of its tokens are already in place, which must be fewer than all."""

    @abstractmethod
    def allocate(self, request: str, end: int) -> bool:
        """Makes room for the request's first `end` tokens, evicting if need be. False if it cannot."""

    @abstractmethod
    def write(self, request: str, start: int, rows: Bytes) -> None:
        """Stores `rows`, [token, row_bytes], from position `start` on."""

    @abstractmethod
    def read(self, request: str, end: int) -> Bytes:
        """The rows of positions [0, end), found as attention would find them."""

    def commit(self, request: str, tokens: list[int]) -> None:
        """Follows every forward pass. `tokens` are all those whose state is now in place."""
        return

    @abstractmethod
    def release(self, request: str) -> None:
        """The request has finished, or was aborted or paused."""

    @abstractmethod
    def flush(self) -> None:
        """Drops everything that no request holds."""

    @abstractmethod
    def audit(self) -> list[Pool | Tally]:
        """Who owns each slot, and each reference count beside a recount. Without these, a leak shows only as a hang."""

    def cut(self, request: str, start: int, end: int) -> int:
        """Where a prefill chunk from `start` must stop, for a cache that takes checkpoints only at chunk ends."""
        return end

    def read_state(self, request: str) -> Bytes:
        """The request's live recurrent state, [state_bytes]. After a miss it is all zeros."""
        raise NotImplementedError("a linear_full adapter needs read_state")

    def write_state(self, request: str, state: Bytes) -> None:
        raise NotImplementedError("a linear_full adapter needs write_state")
