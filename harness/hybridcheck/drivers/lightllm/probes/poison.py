"""Overwrites what is freed, or stale bytes could pass for restored ones."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hybridcheck.session import Probe, Wrapper, after, wrap
from hybridcheck_reference.config import FREED

from ..node import Server
from ..pools import Shard
from ..storage import Checkpoints


class Poison(Probe[Server]):
    def attach(self) -> None:
        for rank in self.node.ranks:
            storage = rank.shard.storage
            _watch(storage.allocator, storage.free_slots, partial(_poison_slots, rank.shard))
            after(rank.backend.model.req_manager.req_list, "free", partial(_poison_row, rank.shard))
            for pool in (each for each in rank.shard.checkpoints if each.capacity):
                _watch(pool.allocator, pool.free_slots, partial(_poison_checkpoints, pool))


def _watch(allocator: Any, free_slots: Callable[[], NDArray[Any]], poison: Callable[[NDArray[Any]], None]) -> None:
    """Its free list is read around each of its methods, since a hook on one that is no longer used would be silent."""

    def compare() -> Wrapper:
        earlier = free_slots()
        result = yield
        if len(now := free_slots()) > len(earlier):
            poison(now[~np.isin(now, earlier)])
        return result

    for name, _ in inspect.getmembers(type(allocator), inspect.isfunction):
        if not name.startswith("__"):
            wrap(allocator, name, compare)


def _poison_slots(shard: Shard, slots: NDArray[Any]) -> None:
    shard.poison_slots(shard.checked(slots, "what is freed"))


def _poison_row(shard: Shard, index: int) -> None:
    shard.poison_state(index)


def _poison_checkpoints(pool: Checkpoints, slots: NDArray[Any]) -> None:
    """One that is outside the pool is left for the audit."""
    for part in (part for slot in slots.tolist() if slot in range(pool.capacity) for part in pool.parts(slot)):
        part.view(torch.uint8).view(-1).view(torch.int32).fill_(FREED)


PROBE = Poison
