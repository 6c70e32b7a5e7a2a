"""Checks an adapter and what it returns where they come in, so that a slip in one is neither dropped nor ours."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn, get_args

import numpy as np
from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault, UsageError, suggest
from hybridcheck.execution.adapter import Adapter, CacheAdapter, Reuse, V4Adapter
from hybridcheck_reference.config import config_class, policies_of
from hybridcheck_reference.events import Audit, Pool, Retains, Tally, Tier
from hybridcheck_reference.families import FAMILIES


def refuse_if_malformed(cache: Adapter, name: str) -> None:
    known = [family.name for family in FAMILIES.values() if not family.is_opaque]
    if cache.family not in known:
        raise UsageError(f"{name} has the unknown family `{cache.family}`; {suggest(cache.family, known)}")
    if cache.case_policy not in (None, *(policies := policies_of(cache.family))):
        raise UsageError(f"{name} has the unknown policy `{cache.case_policy}`; use {' or '.join(policies)}")
    if (kind := config_class(cache.family)).windowed != isinstance(cache, V4Adapter):
        raise UsageError(f"{name} has the family {cache.family}; only deepseek_v4 derives from V4Adapter")
    for method in ("read_state", "write_state") if kind.recurrent else ():
        if getattr(type(cache), method) is getattr(CacheAdapter, method):
            raise UsageError(f"{name} has the family {cache.family}, and no `{method}`; add it")


def as_count(value: Any, method: str) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        _refuse(method, value, "a number of tokens")


def as_reuse(value: Any) -> Reuse:
    return Reuse(*(as_count(count, "match") for count in (value if isinstance(value, Reuse) else [value])))


def as_audit(value: Any) -> Audit:
    """A copy, since the cache goes on changing its own lists."""
    audit = Audit("main", [], [], [])
    for item in _items(value):
        if isinstance(item, Tally):
            audit.tallies.append(Tally(str(item.name), *(as_count(n, "audit") for n in (item.recorded, item.counted))))
        elif isinstance(item, Pool) and isinstance(item.owners, Mapping):
            owners = {str(owner): _slots(slots) for owner, slots in item.owners.items()}
            audit.pools.append(Pool(str(item.name), as_count(item.capacity, "audit"), owners))
        else:
            _refuse("audit", item, "a Tally, or a Pool with a dict of owners")
    return audit


def as_declarations(value: Any) -> list[Retains]:
    items = _items(() if value is None else value)
    for item in items:
        if not isinstance(item, Retains) or item.tier not in get_args(Tier):
            _refuse("retains", item, "a Retains for the device, the host or storage")
        sizes = (item.page_tokens, 1 if item.every_tokens is None else item.every_tokens)
        counts = (item.margin_tokens, item.min_tokens, item.capacity_tokens or 0, item.capacity_points or 0)
        if not all(isinstance(number, Integral) for number in sizes + counts) or min(sizes) < 1 or min(counts) < 0:
            _refuse("retains", item, "whole numbers, with `page_tokens` and `every_tokens` above 0")
    return [replace(item, worker="main") for item in items]


def _items(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.values()]
    return [*value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _slots(slots: Any) -> Any:
    if hasattr(slots, "__array__"):
        return np.asarray(slots).astype(np.int64).ravel()
    try:
        return np.fromiter(slots, np.int64)
    except (TypeError, ValueError, OverflowError):
        _refuse("audit", slots, "slot numbers for each owner")


def _refuse(method: str, value: object, due: str) -> NoReturn:
    raise TargetFault(f"{method}-type", f"the adapter's `{method}` gave {value!r:.200}; it must give {due}")
