"""The slot allocator and the storage that every pool is made of."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hybridcheck_kernels import Backend, Ops
from hybridcheck_kernels.witness import Words
from hybridcheck_reference.config import UNWRITTEN
from hybridcheck_reference.events import Pool

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, np.int64)
MAX_POOL_BYTES = 4 << 30


class PoolTooLarge(Exception):
    pass


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    ops: Ops
    backend: Backend = "torch"

    def device_words(self, *shape: int) -> Tensor:
        return torch.full(_within_limit(shape), UNWRITTEN, dtype=torch.int32, device=self.device)

    def host_words(self, *shape: int) -> Tensor:
        """Pinned beside a GPU, so that kernels can address it."""
        return torch.full(_within_limit(shape), UNWRITTEN, dtype=torch.int32, pin_memory=self.device.type == "cuda")

    def words(self, values: Tensor | NDArray[Any]) -> Words:
        """The same memory as the witness takes it. An array is moved only if that is to a GPU."""
        if self._takes_arrays:
            return values if isinstance(values, np.ndarray) else values.numpy()
        return torch.as_tensor(values, device=self.device)

    def constant(self, values: NDArray[Any]) -> Words:
        return self.words(values.copy())

    @cached_property
    def _takes_arrays(self) -> bool:
        return self._is_cpu and self.backend == "torch"

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Its work follows all that is queued, and has ended when the block does, since the host reads it next."""
        if self._is_cpu:
            yield
            return
        self._side_stream.wait_event(torch.accelerator.current_stream(self.device).record_event())
        with self._side_stream:
            yield
        self.wait_for_side_stream()

    def wait_for_side_stream(self) -> None:
        if not self._is_cpu:
            self._side_stream.record_event().synchronize()

    @cached_property
    def _is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def _side_stream(self) -> torch.Stream:
        return torch.Stream(self.device)

    def index(self, slots: ArrayLike) -> Tensor:
        index = torch.from_numpy(np.asarray(slots, np.int64))
        return index if self._is_cpu else index.to(self.device)


def _within_limit(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Linux would grant the memory, and then kill the process as it is filled."""
    if (num_bytes := 4 * math.prod(shape)) > MAX_POOL_BYTES:
        raise PoolTooLarge(f"a pool of {num_bytes / 2**30:.1f} GiB passes the limit of {MAX_POOL_BYTES >> 30} GiB")
    return shape


def snapshot(words: Words) -> NDArray[np.int32]:
    """A copy that later writes to the pool cannot change."""
    return np.array(words if isinstance(words, np.ndarray) else words.cpu().numpy())


class SlotAllocator:
    """Hands slots out first in, first out, so that a freed slot keeps its poison for as long as possible."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self._free: Slots = np.arange(capacity, dtype=np.int64)
        self._returned: list[Slots] = []  # joined to `_free` only when it runs out, which keeps `free` cheap
        self.num_free = capacity

    def allocate(self, count: int) -> Slots:
        if count > self.num_free:
            raise MemoryError(f"{count} {self.name} are needed and {self.num_free} are free")
        if count > len(self._free):
            self._all_free()
        slots, self._free = self._free[:count].copy(), self._free[count:]
        self.num_free -= count
        return slots

    def allocate_one(self) -> int:
        return int(self.allocate(1)[0])

    def free(self, slots: ArrayLike) -> None:
        self._returned.append(np.array(slots, np.int64, ndmin=1))
        self.num_free += len(self._returned[-1])

    def ledger(self, owners: dict[str, ArrayLike], readers: dict[str, ArrayLike] | None = None) -> Pool:
        return Pool(self.name, self.capacity, {"the free list": self._all_free(), **owners}, readers or {})

    def _all_free(self) -> Slots:
        if self._returned:
            self._free, self._returned = np.concatenate([self._free, *self._returned]), []
        return self._free
