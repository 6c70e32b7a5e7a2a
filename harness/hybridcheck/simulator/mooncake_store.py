"""Mooncake's distributed store, as one pool for all of a run's clients. A put or a get blocks its thread."""

import ctypes
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from typing import Any

from hybridcheck.simulator.patching import patch
from hybridcheck.simulator.transfers import Kind, Piece, Transfer, is_inside, move
from hybridcheck.simulator.world import world

OK, NO_ROOM, INVALID, NOT_FOUND, TRANSFER_FAILED = 0, -200, -600, -704, -800
LEASE_SECONDS = 5  # for which an object that was looked up or read is not evicted


@dataclass
class _Object:
    content: Any  # a buffer of ctypes
    is_complete: bool = False
    leased_until: float = -1


class _Pool(dict[str, _Object]):
    """The least recently used come first."""

    capacity_bytes = 0

    def lease(self, key: str) -> _Object | None:
        if not (key in self and self[key].is_complete):
            return None
        self[key] = found = self.pop(key)
        found.leased_until = world.now_seconds + LEASE_SECONDS
        return found

    def make_room(self, size: int) -> bool:
        excess = size + sum(len(each.content) for each in self.values()) - self.capacity_bytes
        for key, each in [*self.items()]:
            if excess > 0 and each.is_complete and each.leased_until < world.now_seconds:
                excess -= len(self.pop(key).content)
        return excess <= 0


class ReplicateConfig:
    preferred_segment = ""


class MooncakeDistributedStore:
    def __init__(self) -> None:
        self._pool: _Pool = world.shared(_Pool)
        self._buffers: dict[int, int] = {}

    def setup(self, host: str, metadata_server: str, segment_bytes: int, *others: object, **options: object) -> int:
        self._pool.capacity_bytes += segment_bytes
        return OK

    def register_buffer(self, address: int, size: int) -> int:
        self._buffers[address] = size
        return OK

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        return [int(self._pool.lease(key) is not None) for key in keys]

    def batch_probe_key(self, keys: list[str]) -> list[int]:
        return [int(key in self._pool and self._pool[key].is_complete) for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: list[str], addresses: list[list[int]], sizes: list[list[int]], config: object = None
    ) -> list[int]:
        """A key that exists keeps its first value."""
        results, pieces, new = [OK] * len(keys), list[Piece](), dict[int, _Object]()
        for index, key in enumerate(keys):
            if not self._are_registered(addresses[index], sizes[index]):
                results[index] = INVALID
            elif key not in self._pool and not self._pool.make_room(sum(sizes[index])):
                results[index] = NO_ROOM
            elif key not in self._pool:
                self._pool[key] = new[index] = _Object(ctypes.create_string_buffer(sum(sizes[index])))
                pieces += map(Piece, _starts(new[index], sizes[index]), addresses[index], sizes[index])
        is_ok = _transfer("to host", pieces)
        for index, each in new.items():
            each.is_complete = is_ok
            if not is_ok:
                self._pool.pop(keys[index], None)
                results[index] = TRANSFER_FAILED
        return results

    def batch_get_into_multi_buffers(
        self, keys: list[str], addresses: list[list[int]], sizes: list[list[int]]
    ) -> list[int]:
        """Each result is the number of bytes, or an error."""
        results, pieces, objects = list[int](), list[Piece](), [*map(self._pool.lease, keys)]
        for found, own_addresses, own_sizes in zip(objects, addresses, sizes, strict=True):
            if not found:
                results.append(NOT_FOUND)
            elif sum(own_sizes) != len(found.content) or not self._are_registered(own_addresses, own_sizes):
                results.append(INVALID)
            else:
                results.append(len(found.content))
                pieces += map(Piece, own_addresses, _starts(found, own_sizes), own_sizes)
        if _transfer("to device", pieces):
            return results
        return [min(result, TRANSFER_FAILED) for result in results]

    def remove_all(self, force: bool = False) -> int:
        keys = [key for key, each in self._pool.items() if force or each.leased_until < world.now_seconds]
        return len([self._pool.pop(key) for key in keys if self._pool[key].is_complete])

    def close(self) -> int:
        return OK

    def _are_registered(self, addresses: list[int], sizes: list[int]) -> bool:
        return all(is_inside(self._buffers.items(), *each) for each in zip(addresses, sizes, strict=True))


def _starts(stored: _Object, sizes: list[int]) -> list[int]:
    return [*accumulate(sizes[:-1], initial=ctypes.addressof(stored.content))]


def _transfer(kind: Kind, pieces: list[Piece]) -> bool:
    """The bytes move when its steps have passed. One that fails has moved half of them."""
    if not pieces:
        return True
    (transfer := Transfer(kind, pieces)).announce()
    world.sleep_for_steps(transfer.num_steps)
    transfer.begin()
    move(transfer.halves()[0] if transfer.failure else pieces)
    transfer.end(not transfer.failure)
    return not transfer.failure


def install() -> None:
    """After `mooncake.install`."""
    module = import_module("mooncake.store")
    patch(module, MooncakeDistributedStore=MooncakeDistributedStore, ReplicateConfig=ReplicateConfig)
