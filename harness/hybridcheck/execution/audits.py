"""A run has an audit for each step, and each names every slot. What is in order is kept only as counts."""

from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hybridcheck.execution.trace import Frame
from hybridcheck_reference.events import Audit, Entry, Pool, Role

NOBODY = ("free", "unused", "the free", "the unused")  # so begin the owners whose slots nobody may read
FEW_SLOTS = 64  # Python sorts these sooner than NumPy takes them in


class CountedPool(Pool, frozen=True):
    """One in which each slot had exactly one owner. An owner's range says only how many it held."""


def owned_slots(pool: Pool) -> NDArray[np.int64]:
    """In order, and each as often as it is owned."""
    return np.sort(_joined(pool.owners))


def is_partition(pool: Pool) -> bool:
    if isinstance(pool, CountedPool):
        return True
    if pool.capacity <= FEW_SLOTS:
        return sorted(chain.from_iterable(pool.owners.values())) == [*range(pool.capacity)]
    owned, is_owned = _joined(pool.owners), np.zeros(pool.capacity, bool)
    if len(owned) != pool.capacity or not 0 <= owned[owned.argmin()] <= owned[owned.argmax()] < pool.capacity:
        return False
    is_owned[owned] = True
    return bool(np.count_nonzero(is_owned) == pool.capacity)


def unheld_slots(pool: Pool) -> dict[str, Any]:
    return {owner: slots for owner, slots in pool.owners.items() if str(owner).lower().startswith(NOBODY)}


def stale_read(pool: Pool) -> tuple[str, int, str] | None:
    """A reader, a slot that it will read, and the owner that shows that nobody holds it. For a partition."""
    if not pool.readers or isinstance(pool, CountedPool):
        return None
    unheld = unheld_slots(pool)
    is_unheld = np.zeros(pool.capacity + 2, bool)  # the two ends stand for what lies outside, such as padding
    is_unheld[1:][_joined(unheld)] = True
    if not np.count_nonzero(is_stale := is_unheld.take((read := _joined(pool.readers)) + 1, mode="clip")):
        return None
    slot = int(read[is_stale][0])
    reader, owner = (next(name for name, slots in each.items() if slot in slots) for each in (pool.readers, unheld))
    return reader, slot, owner


def _joined(lists: dict[str, Any]) -> NDArray[np.int64]:
    held = [slots if isinstance(slots, np.ndarray | list) else list(slots) for slots in lists.values()]
    return np.concatenate([np.empty(0, np.int64), *held]).astype(np.int64, copy=False)


class Condenser:
    """The first audit that is out of order is left whole, and it is the only one that is reported."""

    def __init__(self) -> None:
        self._has_failed = False

    def condense(self, frame: Frame) -> Frame:
        return Frame(frame.step, [self._audit(each) if isinstance(each, Audit) else each for each in frame.events])

    def _audit(self, audit: Audit) -> Audit:
        if self._has_failed:
            return replace(audit, pools=[], tallies=[])
        is_miscounted = any(tally.recorded != tally.counted for tally in audit.tallies)
        if is_miscounted or not all(map(is_partition, audit.pools)) or any(map(stale_read, audit.pools)):
            self._has_failed = True
            return audit
        pools: list[Pool] = [
            CountedPool(
                pool.name,
                pool.capacity,
                {owner: range(len(slots)) for owner, slots in pool.owners.items()},
                dict.fromkeys([*pool.readers][:1], ()),
            )
            for pool in audit.pools
        ]
        return replace(audit, pools=pools, tallies=audit.tallies[:1])


class SharedEntries:
    """Audits that crossed a pipe have each their own copy of what is cached, though it seldom changes."""

    def __init__(self) -> None:
        self._entries: dict[Entry, Entry] = {}
        self._last: dict[Role, list[Entry]] = {}

    def share(self, frame: Frame) -> Frame:
        for index, audit in enumerate(frame.events):
            if isinstance(audit, Audit):
                if audit.entries != self._last.get(audit.worker):
                    self._last[audit.worker] = [self._entries.setdefault(entry, entry) for entry in audit.entries]
                frame.events[index] = replace(audit, entries=self._last[audit.worker])
        return frame
