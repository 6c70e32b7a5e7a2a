"""The store seam: what a storage backend is told and asked. Plain data, and nothing beyond the standard library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol


@dataclass(frozen=True)
class StoreSpec:
    """One host pool's view of a store. A factory takes this, and raises ValueError for what it does not support."""

    folder: str  # it exists, and all of the store's files belong in it
    tensor_size_list: tuple[int, ...]  # the bytes of each tensor of a shard
    num_shards: int = 1  # in a block
    model: str = ""
    dtype: str = ""
    layout: str = "page_first"
    page_size: int = 1
    is_mla: bool = False
    pool: str = "kv"  # any other is an auxiliary pool
    tp_rank: int = 0  # of two. MLA's ranks all hold the same latents
    options: Mapping[str, Any] = field(default_factory=dict)


class Shard(NamedTuple):
    key: bytes  # 16 bytes that name a prefix. What else sets its bytes is in the spec
    number: int  # within the block
    tensors: Sequence[memoryview]


class Store(Protocol):
    """Calls block until they are done, may come from several threads, and raise OSError or RuntimeError to fail."""

    def lookup(self, keys: Sequence[bytes]) -> list[bool]: ...

    def dump(self, shards: Sequence[Shard]) -> None: ...

    def load(self, shards: Sequence[Shard]) -> None:
        """After a failure, the tensors may hold anything."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Promises:
    """What a factory's optional `promises(options)` returns."""

    overwrite: Literal["first", "last", "either"] = "either"  # which of two dumps of a key a load gives
    is_visible_at_once: bool = True  # or only some time after `dump` returns
    has_shards: bool = False
    detects_corruption: bool = True
    alignment_bytes: int = 1  # of the addresses that it is given
    variants: tuple[Mapping[str, Any], ...] = ({},)  # sets of options that must all read each other's files
    refuses: tuple[Mapping[str, Any], ...] = ()  # sets of options that it must not start with
