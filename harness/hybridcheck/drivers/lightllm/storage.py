"""Where a rank keeps its KV, its recurrent states and their checkpoints: in managers, or in attention states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hybridcheck.session import Undrivable


class Checkpoints(NamedTuple):
    """The big ones, or the small ones."""

    allocator: Any
    capacity: int
    free_list: Callable[[], Iterable[Any]]
    parts: Callable[[Any], Iterable[Tensor]]  # of the one in a slot

    def free_slots(self) -> NDArray[Any]:
        return np.array(as_slots(*self.free_list()), np.int64)


class Storage(ABC):
    allocator: Any  # of KV slots

    @abstractmethod
    def kv(self, layer: int) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def write_kv(self, layer: int, slots: Tensor, rows: Tensor) -> None: ...

    @abstractmethod
    def state(self, layer: int) -> tuple[Tensor, Tensor]:
        """The convolution's and the SSM's."""

    @abstractmethod
    def state_index(self, layer: int) -> Tensor:
        """By request, how many of its drafts were last accepted."""

    @abstractmethod
    def checkpoints(self) -> tuple[Checkpoints, Checkpoints]: ...

    def free_slots(self) -> NDArray[Any]:
        allocator = self.allocator
        if hasattr(allocator, "release_pages") and not hasattr(allocator, "mem_state"):  # it lists each page's first
            firsts = allocator.free_pages[(allocator.size - allocator.can_use_mem_size) // allocator.page_size :]
            return np.ravel(np.add.outer(firsts, np.arange(allocator.page_size)))
        return np.array(allocator.mem_state.numpy()[allocator.mark_start : allocator.mark_end])


class Managers(Storage):
    def __init__(self, backend: Any) -> None:
        self._backend, self._memory, self._rows = backend, backend.model.mem_manager, backend.model.req_manager
        self.allocator = self._memory.allocator

    def kv(self, layer: int) -> Any:
        return self._memory.get_att_input_params(layer)

    def write_kv(self, layer: int, slots: Tensor, rows: Tensor) -> None:
        self._memory.operator.copy_kv_to_mem_manager(layer, slots, rows)

    def state(self, layer: int) -> Any:
        return self._rows.get_mamba_cache(layer)

    def state_index(self, layer: int) -> Any:
        return self._rows.req_to_mtp_state_index

    def checkpoints(self) -> tuple[Checkpoints, Checkpoints]:
        def described(pool: Any) -> Checkpoints:
            return Checkpoints(pool, pool.size - pool.keep_num, lambda: pool.free_list, pool.get_state_cache)

        tree = self._backend.radix_cache
        return described(tree.linear_att_big_page_buffers), described(tree.linear_att_small_page_buffers)


class States(Storage):
    """A draft model has a state of its own, and its layer is numbered after the main model's."""

    def __init__(self, backend: Any) -> None:
        self._manager = backend.model.att_state_manager
        self._full, self._bounded = (
            self._manager.get_full_attention_states(),
            self._manager.get_bounded_attention_states(),
        )
        self.allocator = self._manager.full_att_allocator

    def kv(self, layer: int) -> Any:
        return _owner(self._full, layer).get_layer_view(layer)

    def write_kv(self, layer: int, slots: Tensor, rows: Tensor) -> None:
        _owner(self._full, layer).write_full_att_kv(layer, slots, rows)

    def state(self, layer: int) -> Any:
        return _owner(self._bounded, layer).get_layer_view(layer)

    def state_index(self, layer: int) -> Any:
        return _owner(self._bounded, layer).mtp_state_index

    def checkpoints(self) -> tuple[Checkpoints, Checkpoints]:
        def described(allocator: Any, pools: list[Any]) -> Checkpoints:
            if allocator is None:
                return Checkpoints(None, 0, tuple, lambda slot: ())
            tensors = [tensor for pool in pools for tensor in (pool.conv_state, pool.ssm_state)]
            return Checkpoints(
                allocator, allocator.capacity, lambda: allocator._free, lambda slot: [each[slot] for each in tensors]
            )

        manager, states = self._manager, self._bounded
        big = described(manager.bounded_att_big_page_allocator, [each.big_pages_pool for each in states])
        return big, described(manager.bounded_att_small_page_allocator, [each.small_pages_pool for each in states])


def as_slots(*slots: Any) -> list[int]:
    """Anything but a number is outside every pool."""
    return [slot if isinstance(slot, int | np.integer) else -1 for slot in slots]  # type: ignore[misc]


def _owner(states: Iterable[Any], layer: int) -> Any:
    if len(owners := [state for state in states if state.contains_logical_layer(layer)]) != 1:
        raise Undrivable(f"layer {layer} has {len(owners)} attention states of one kind, and the witness needs one")
    return owners[0]
