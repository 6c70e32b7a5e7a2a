"""A run has an audit for each step, and each names every slot. What is in order is kept only as counts."""

from collections import Counter
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hybridcheck.execution.trace import Frame
from hybridcheck_reference.events import Audit, Entry, Pool, Role

NOBODY = ("free", "unused", "the free", "the unused")  # so begin the owners whose slots nobody may read
FEW_SLOTS = 64  # Python sorts these sooner than NumPy takes them in


class CountedPool(Pool, frozen=True):
    """One in which no slot had two owners or a stale reader. An owner's range says only how many it held."""


class Misuse(NamedTuple):
    """What is wrong with a pool, other than that some of its slots have no owner."""

    kind: Literal["range", "two-owners", "stale-read"]
    slot: int  # the first that shows it
    num_slots: int


def num_unowned(pool: Pool) -> int:
    """For a pool with no slot out of range or owned twice."""
    return pool.capacity - sum(map(len, pool.owners.values()))


def misuse_of(pool: Pool) -> Misuse | None:
    if isinstance(pool, CountedPool):
        return None
    if _is_partition(pool):
        return _stale_read(pool)
    owned = np.sort(_joined(pool.owners))
    is_outside = (owned < 0) | (owned >= pool.capacity)
    num_owners = np.bincount(owned[~is_outside], minlength=pool.capacity)
    # The slots that went missing count too, since a slot is often freed in another's place.
    num_slots = int(is_outside.sum() + np.abs(num_owners - 1).sum())
    if is_outside.any():
        return Misuse("range", int(owned[is_outside][0]), num_slots)
    if (num_owners > 1).any():
        return Misuse("two-owners", int((num_owners > 1).argmax()), num_slots)
    return _stale_read(pool)


def _is_partition(pool: Pool) -> bool:
    if pool.capacity <= FEW_SLOTS:
        return sorted(chain.from_iterable(pool.owners.values())) == [*range(pool.capacity)]
    owned, is_owned = _joined(pool.owners), np.zeros(pool.capacity, bool)
    if len(owned) != pool.capacity or not 0 <= owned[owned.argmin()] <= owned[owned.argmax()] < pool.capacity:
        return False
    is_owned[owned] = True
    return bool(np.count_nonzero(is_owned) == pool.capacity)


def unheld_slots(pool: Pool) -> dict[str, Any]:
    return {owner: slots for owner, slots in pool.owners.items() if str(owner).lower().startswith(NOBODY)}


def _stale_read(pool: Pool) -> Misuse | None:
    if not pool.readers:
        return None
    is_unheld = np.zeros(pool.capacity + 2, bool)  # the two ends stand for what lies outside, such as padding
    is_unheld[1:][_joined(unheld_slots(pool))] = True
    if not np.count_nonzero(is_stale := is_unheld.take((read := _joined(pool.readers)) + 1, mode="clip")):
        return None
    return Misuse("stale-read", int(read[is_stale][0]), len(np.unique(read[is_stale])))


def _joined(lists: dict[str, Any]) -> NDArray[np.int64]:
    held = [slots if isinstance(slots, np.ndarray | list) else list(slots) for slots in lists.values()]
    return np.concatenate([np.empty(0, np.int64), *held]).astype(np.int64, copy=False)


class Condenser:
    """A misused pool is left whole if it is worse than it has been, and else left out."""

    def __init__(self) -> None:
        self._worst = Counter[tuple[Role, str, str]]()

    def condense(self, frame: Frame) -> Frame:
        return Frame(frame.step, [self._audit(each) if isinstance(each, Audit) else each for each in frame.events])

    def _audit(self, audit: Audit) -> Audit:
        pools: list[Pool] = []
        for pool in audit.pools:
            if not (misuse := misuse_of(pool)):
                counts = {owner: range(len(slots)) for owner, slots in pool.owners.items()}
                pools.append(CountedPool(pool.name, pool.capacity, counts, dict.fromkeys([*pool.readers][:1], ())))
            elif misuse.num_slots > self._worst[key := (audit.worker, pool.name, misuse.kind)]:
                self._worst[key] = misuse.num_slots
                pools.append(pool)
        miscounted = [tally for tally in audit.tallies if tally.recorded != tally.counted]
        return replace(audit, pools=pools, tallies=miscounted or audit.tallies[:1])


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
