"""The cache adapter seam: a handful of calls into a cache. The harness adds the scheduler and the witness."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridcheck.schedule.features import Feature
from hybridcheck_reference.config import Config, DeepseekV4Config
from hybridcheck_reference.events import Held, Media, Pool, Retains, StoredComponent, Tally

Bytes = NDArray[np.uint8]


class Reuse(NamedTuple):
    """The tokens put in place from each tier, beyond the tier before it."""

    device: int
    host: int = 0
    storage: int = 0
    promised: int = 0  # what the storage tier said beforehand that it could add
    failed: int = 0  # what it set out to load, and could not


class Adapter(ABC):
    """A request lives from `match` to `release`. One that is paused is released, and later matched again."""

    family: str
    features: frozenset[Feature] = frozenset()  # "host", "storage", "overlap", "lora", "media", "state-shapes"
    case_policy: str | None = None  # "lightllm" or "sglang", to get its config keys and be held to its cases' `expect`
    not_shown: Mapping[str, str] = {}  # {"slots": "why"} lets a cache with an empty audit pass
    follows_until_eviction = False  # whether its hits must be exactly its family's policy's while it has room
    num_evictions = 0  # how often it has run short of room; only counted by a cache that is held to a policy

    @abstractmethod
    def match(self, request: str, tokens: list[int], namespace: str) -> int | Reuse:
        """Admits the request. Returns how many of its tokens are already in place, which must be fewer than all."""

    @abstractmethod
    def allocate(self, request: str, end: int) -> bool:
        """Makes room for the request's first `end` tokens, evicting if need be. False if it cannot."""

    def commit(self, request: str, tokens: list[int]) -> None:
        """Follows every forward pass. `tokens` are all those whose state is now in place."""
        return

    def finish(self, request: str) -> None:
        """Comes before `release` if the request ran to its end."""
        return

    @abstractmethod
    def release(self, request: str) -> None:
        """The request has finished, or was aborted or paused."""

    @abstractmethod
    def flush(self) -> None:
        """Drops from the device everything that no request holds."""

    @abstractmethod
    def audit(self) -> Iterable[Pool | Tally]:
        """Who owns each slot, and each reference count beside a recount. With no Pool, the verdict is inconclusive."""

    def retains(self, config: Config) -> Retains | Iterable[Retains]:
        """Where each tier can resume a prompt. Without it, hits are required only of plain KV on the device."""
        return ()

    def cut(self, request: str, start: int, end: int) -> int:
        """Where a prefill chunk from `start` must stop, for a cache that takes checkpoints only at chunk ends."""
        return end

    def flush_host(self) -> None:
        return

    def flush_storage(self) -> None:
        return

    def storage_files(self, component: StoredComponent | None = None) -> list[Path]:
        """The storage tier's files, or those that hold the component, for the harness to damage or delete."""
        return []

    def close(self) -> None:
        """Ends whatever `reset` started."""
        return

    # Each of the rest is optional. Schedules use what it stands for only if it is overridden.

    def show_pages(self) -> Iterable[Held]:
        """What is cached, so that damage is seen although nobody reads it again. Each has all rows of its span."""
        return ()

    def announce_keys(self, request: str, lora: str, media: tuple[Media, ...]) -> None:
        """Comes before each `match`, with the features "lora" or "media". No token tells these apart."""
        return

    def reject_drafts(self, request: str, count: int) -> None:
        """Comes between a step with drafts and its `commit`. The last `count` positions go, which may be none."""
        raise NotImplementedError

    def rewind_to(self, request: str, position: int) -> bool:
        """Keeps only the first `position` tokens in place. False if it cannot, and the request is then paused."""
        raise NotImplementedError

    def fail_host_load(self, request: str) -> None:
        """The `match` that follows must see its copy from the host fail, and say so in `Reuse.failed`."""
        raise NotImplementedError

    def pin_session(self, request: str, session: str) -> None:
        """Comes between `finish` and `release`. Keeps what the next turn will hit, in place of the last turn's."""
        raise NotImplementedError

    def close_session(self, session: str) -> None:
        """One that has been pinned. The scheduler also closes one when a request needs the room."""
        raise NotImplementedError

    def has_session(self, session: str) -> bool:
        """For a cache that drops a pin by itself when it is short of room."""
        return True

    def decode_cache(self) -> "Adapter":
        """For PD: another cache, for the decode worker. It is reset and closed like this one."""
        raise NotImplementedError

    def decode_retains(self, config: Config) -> Retains | Iterable[Retains]:
        """What that cache keeps."""
        return ()

    def reserve_prompt(self, request: str, tokens: list[int], namespace: str) -> int | Reuse:
        """The decode worker's `match` for a prompt that it will be sent. Returns how many tokens need not be."""
        return self.match(request, tokens, namespace)

    def send_rows(self, request: str, start: int, end: int) -> object:
        """A copy of those tokens' rows. The page that ends the prompt has its window, state and rings too."""
        raise NotImplementedError

    def receive_rows(self, request: str, start: int, end: int, page: Any) -> None:
        """Takes what `send_rows` gave. Pages come in any order, and `commit` follows when all have."""
        raise NotImplementedError


class CacheAdapter(Adapter):
    """For a cache with one row of KV for each token."""

    family = "full"  # or one with "linear" or "window" in its name, for a cache that has those methods too

    @abstractmethod
    def reset(self, config: Config, row_bytes: int, state_bytes: int) -> None:
        """Starts empty, with room for `config.device_tokens` rows in pages of `config.page_tokens`."""

    @abstractmethod
    def write(self, request: str, start: int, rows: Bytes) -> None:
        """Stores `rows`, [token, row_bytes], from position `start` on."""

    @abstractmethod
    def read(self, request: str, end: int) -> Bytes:
        """The rows of positions [0, end), found as attention would find them."""

    def read_state(self, request: str) -> Bytes:
        """The request's live recurrent state, [state_bytes]. After a miss it is all zeros."""
        raise NotImplementedError("a linear_full adapter needs read_state")

    def write_state(self, request: str, state: Bytes) -> None:
        """Replaces it after each forward pass. That comes before `commit`, where a checkpoint may copy it."""
        raise NotImplementedError("a linear_full adapter needs write_state")

    def write_draft_states(self, request: str, states: Bytes) -> None:
        """In its place after a step with drafts: [position, state_bytes]. `reject_drafts` then says which stands."""
        raise NotImplementedError

    def write_window(self, request: str, start: int, rows: Bytes) -> None:
        """As `write`, for the sliding-window layers. Only the last `sliding_window + mtp_step` are read."""
        raise NotImplementedError

    def read_window(self, request: str, start: int, end: int) -> Bytes:
        raise NotImplementedError


class V4Adapter(Adapter):
    """For DeepSeek-V4. `window` and the three rings have a row for each token, and the rest one for each entry."""

    family = "deepseek_v4"

    @abstractmethod
    def reset(self, config: DeepseekV4Config, row_shapes: dict[str, tuple[int, int]]) -> None:
        """Starts empty. `row_shapes` gives each component's layers, and its bytes in each."""

    @abstractmethod
    def write(self, request: str, component: str, start: int, rows: Bytes) -> None:
        """Stores `rows`, [row, layer, byte], from row `start` on. In a ring, later rows overwrite earlier ones."""

    @abstractmethod
    def read(self, request: str, component: str, start: int, end: int) -> Bytes:
        """Rows [start, end). Only rows that the real model could still read are asked for."""
