"""A store's case: a geometry, and steps that each name a method of the player."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hybridcheck.case import Name, Strict
from hybridcheck.documents import load_file
from hybridcheck_reference.config import HostLayout

FORMAT = 1
Blocks = Annotated[tuple[Name, ...], Meta(max_length=128)]
Few = Annotated[int, Meta(ge=1, le=8)]
Page = Annotated[int, Meta(ge=0, le=16)]
Width = Annotated[int, Meta(ge=1, le=1024)]
Dtype = Literal["bfloat16", "float16", "float8_e4m3fn"]


class Restart(Strict, frozen=True, kw_only=True):
    """What changes. The keys are those of `pages.Geometry`, which has their defaults."""

    layout: HostLayout | None = None
    model: Name | None = None
    dtype: Dtype | None = None
    tp_rank: Literal[0, 1] | None = None
    layers: Few | None = None
    variant: dict[str, Any] | None = None


class Shape(Strict, frozen=True, kw_only=True):
    mla: bool | None = None
    layout: HostLayout | None = None
    dtype: Dtype | None = None
    layers: Few | None = None
    page_size: Annotated[int, Meta(ge=1, le=64)] | None = None
    latent: Width | None = None
    rotary: Width | None = None
    shards: Few | None = None
    misalign: Annotated[int, Meta(ge=0, lt=4096)] | None = None


class Names(Strict, frozen=True, kw_only=True):
    blocks: Blocks


class Dump(Names, frozen=True, kw_only=True):
    shards: Annotated[tuple[Page, ...], Meta(max_length=8)] = ()  # in this order. Empty means all
    rewrite: bool = False  # with other bytes than last time
    disk: Literal["is full", "is gone", "kills"] | None = None


class Race(Strict, frozen=True, kw_only=True):
    block: Name


class Damage(Race, frozen=True, kw_only=True):
    how: Literal["flip", "truncate", "delete"]
    at: Annotated[int, Meta(ge=0)]  # a byte, modulo the file's size


class AuxiliaryPool(Strict, frozen=True, kw_only=True):
    trailing: Page
    has: tuple[Page, ...]


class Hybrid(Strict, frozen=True, kw_only=True):
    pages: Page
    pools: Annotated[tuple[AuxiliaryPool, ...], Meta(max_length=2)]


class Hold(Strict, frozen=True, kw_only=True):
    held: Literal["load", "dump"]
    at: Literal["copy", "file"]
    other: Literal["load", "dump", "lookup"]


class Step(Strict, frozen=True, kw_only=True):
    dump: Dump | None = None
    load: Names | None = None
    lookup: Names | None = None
    restart: Restart | None = None
    damage: Damage | None = None
    race: Race | None = None
    hybrid: Hybrid | None = None
    hold: Hold | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in msgspec.structs.astuple(self)) != 1:
            raise ValueError(f"a step does exactly one thing; give each `-` one of {', '.join(self.__struct_fields__)}")


class StoreCase(Strict, frozen=True, kw_only=True):
    format: int
    geometry: Shape = Shape()
    variant: dict[str, Any] = msgspec.field(
        default_factory=dict
    )  # the store's options at first. `--set` overrides them
    steps: Annotated[tuple[Step, ...], Meta(max_length=1000)]


def load_store_case(path: Path) -> StoreCase:
    return load_file(path, StoreCase, FORMAT)
