"""A store's case: a geometry, and steps that each name a method of the player."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hybridcheck.core.documents import load_file
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import Name, Strict
from hybridcheck.stores.pages import Geometry
from hybridcheck_reference.config import HostLayout
from hybridcheck_reference.store import Promises

FORMAT = 1
# The player keeps each call's guarded memory until the case ends, which takes about ten times what the call moved.
MAX_MOVED_BYTES = 64 << 20
LEAST_SHARD_BYTES = 8 << 10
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
    blocks: Annotated[tuple[Name, ...], Meta(max_length=128)]


class Transfer(Strict, frozen=True, kw_only=True):
    blocks: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=128)]


class Dump(Transfer, frozen=True, kw_only=True):
    shards: Annotated[tuple[Page, ...], Meta(max_length=8)] = ()  # in this order. Empty means all
    rewrite: bool = False  # with other bytes than last time
    disk: Literal["is full", "is gone", "kills"] | None = None


class Race(Strict, frozen=True, kw_only=True):
    block: Name


class Damage(Race, frozen=True, kw_only=True):
    how: Literal["flip", "truncate", "delete"]
    at: Annotated[int, Meta(ge=0, le=MAX_MOVED_BYTES)]  # a byte, modulo the file's size


class AuxiliaryPool(Strict, frozen=True, kw_only=True):
    trailing: Page
    has: tuple[Page, ...]


class Hybrid(Strict, frozen=True, kw_only=True):
    pages: Annotated[int, Meta(ge=1, le=16)]
    pools: Annotated[tuple[AuxiliaryPool, ...], Meta(max_length=2)]


class Hold(Strict, frozen=True, kw_only=True):
    held: Literal["load", "dump"]
    at: Literal["copy", "file"]
    other: Literal["load", "dump", "lookup"]


class Refuse(Strict, frozen=True, kw_only=True):
    options: dict[str, Any]


class Step(Strict, frozen=True, kw_only=True):
    dump: Dump | None = None
    load: Transfer | None = None
    lookup: Names | None = None
    restart: Restart | None = None
    damage: Damage | None = None
    race: Race | None = None
    hybrid: Hybrid | None = None
    hold: Hold | None = None
    refuse: Refuse | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in msgspec.structs.astuple(self)) != 1:
            raise ValueError(f"a step does exactly one thing; give each `-` one of {', '.join(self.__struct_fields__)}")


class StoreCase(Strict, frozen=True, kw_only=True):
    format: int
    geometry: Shape = Shape()
    variant: dict[str, Any] = msgspec.field(default_factory=dict)  # the store's options at first, unless `--set`
    steps: Annotated[tuple[Step, ...], Meta(max_length=1000)]


def load_store_case(path: Path, promises: Promises) -> StoreCase:
    """A file may choose only among the options that the store itself lists, since others can name paths or code."""
    case = load_file(path, StoreCase, FORMAT)
    if problem := next(problems(case), None):
        raise UsageError(f"{path}: {problem}")
    for variant in (case.variant, *(step.restart.variant for step in case.steps if step.restart)):
        if variant and not _is_among(variant, promises.variants):
            raise UsageError(f"{path}: this store has no variant {variant}; remove it, and give options with --set")
    for options in (step.refuse.options for step in case.steps if step.refuse):
        if not _is_among(options, promises.refuses):
            raise UsageError(f"{path}: this store does not promise to refuse {options}; give the same --set as before")
    return case


def _is_among(options: dict[str, Any], offered: Sequence[Mapping[str, Any]]) -> bool:
    return options in msgspec.json.decode(msgspec.json.encode([*map(dict, offered)]))


def problems(case: StoreCase) -> Iterator[str]:
    """What no single value shows. Each is a cause and its fix."""
    geometry, moved_bytes = Geometry(**msgspec.to_builtins(case.geometry)), 0
    layouts = {geometry.layout}
    for number, step in enumerate(case.steps, 1):
        if step.restart:
            geometry = replace(
                geometry, layers=step.restart.layers or geometry.layers, dtype=step.restart.dtype or geometry.dtype
            )
            layouts.add(step.restart.layout or geometry.layout)
        if step.dump and max(step.dump.shards, default=0) >= geometry.shards:
            yield f"step {number} dumps a shard beyond a block's {geometry.shards}; count from 0, or raise `shards`"
        if step.hybrid and any(page >= step.hybrid.pages for pool in step.hybrid.pools for page in pool.has):
            yield f"a pool in step {number} has a page beyond the {step.hybrid.pages}; count from 0, or raise `pages`"
        moved_bytes += _num_blocks(step) * geometry.shards * max(LEAST_SHARD_BYTES, sum(geometry.tensor_sizes))
    if "page_first_kv_split" in layouts and not geometry.mla:
        yield "only MLA has the layout page_first_kv_split; set `mla: true`, or choose another"
    if moved_bytes > MAX_MOVED_BYTES:
        yield f"the steps move {moved_bytes >> 20} MiB, over the limit of {MAX_MOVED_BYTES >> 20}; use smaller blocks"


def _num_blocks(step: Step) -> int:
    """How many it dumps or loads, at the most."""
    if transfer := step.dump or step.load:
        return len(transfer.blocks)
    if step.hybrid:
        return step.hybrid.pages
    return 4 if step.race or step.hold else 0
