"""Checks what an adapter returns where it comes in, so that a mistake in one is neither dropped nor ours."""

from collections.abc import Container, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, NoReturn, get_args

import numpy as np
from msgspec.structs import replace

from hybridcheck.core.errors import TargetFault
from hybridcheck.execution.adapter import Reuse
from hybridcheck_reference.events import Audit, Held, Pool, Retains, Role, Tally, Tier


def as_count(value: Any, method: str) -> int:
    try:
        return int(value)
    except (TypeError, ValueError):
        _refuse(method, value, "a number of tokens")


def as_reuse(value: Any) -> Reuse:
    return Reuse(*(as_count(count, "match") for count in (value if isinstance(value, Reuse) else [value])))


def as_audit(value: Any, role: Role) -> Audit:
    """A copy, since the cache goes on changing its own lists."""
    audit = Audit(role, [], [], [])
    for item in _items(value):
        if isinstance(item, Tally):
            audit.tallies.append(Tally(str(item.name), *(as_count(n, "audit") for n in (item.recorded, item.counted))))
        elif isinstance(item, Pool) and isinstance(item.owners, Mapping) and isinstance(item.readers, Mapping):
            owners, readers = (
                {str(name): _slots(slots) for name, slots in each.items()} for each in (item.owners, item.readers)
            )
            audit.pools.append(Pool(str(item.name), as_count(item.capacity, "audit"), owners, readers))
        else:
            _refuse("audit", item, "a Tally, or a Pool with a dict of owners")
    return audit


def as_declarations(value: Any, role: Role) -> list[Retains]:
    items = _items(() if value is None else value)
    for item in items:
        if not isinstance(item, Retains) or item.tier not in get_args(Tier):
            _refuse("retains", item, "a Retains for the device, the host or storage")
        sizes = (
            item.page_tokens,
            *(size for size in (item.every_tokens, item.decode_every_tokens) if size is not None),
        )
        counts = (item.margin_tokens, item.min_tokens, item.capacity_tokens or 0, item.capacity_points or 0)
        if not all(isinstance(number, Integral) for number in sizes + counts) or min(sizes) < 1 or min(counts) < 0:
            _refuse("retains", item, "whole numbers, with `page_tokens` and `every_tokens` above 0")
    return [replace(item, worker=role) for item in items]


def as_contents(value: Any, role: Role, requests: Container[str], page_kinds: Container[str]) -> Iterator[Held]:
    for item in _items(value):
        if not (
            isinstance(item, Held)
            and item.request in requests
            and item.page_kind in page_kinds
            and item.tier in get_args(Tier)
        ):
            _refuse("show_pages", item, "a Held with a request's id, a tier, and a kind of page that the family has")
        start, end = (as_count(position, "show_pages") for position in (item.start, item.end))
        if not (isinstance(item.words, np.ndarray) and item.words.nbytes % 4 == 0 and 0 <= start <= end):
            _refuse("show_pages", item, "a span of tokens, and an array of whole 32-bit words")
        yield replace(item, worker=role, start=start, end=end, words=np.frombuffer(item.words.tobytes(), np.int32))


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


def _refuse(method: str, value: object, expected: str) -> NoReturn:
    raise TargetFault(f"{method}-type", f"the adapter's `{method}` gave {value!r:.200}; it must give {expected}")
