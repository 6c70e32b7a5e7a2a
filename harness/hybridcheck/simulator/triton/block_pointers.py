"""Triton's block pointers: a window on a tensor of a given shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridcheck.simulator.triton.values import INT64, Pointer, Value


@dataclass(frozen=True)
class BlockPointer:
    base: Pointer
    shape: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: Sequence[int]
    order: Sequence[int]  # which is only a hint

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Sequence[Any]) -> "BlockPointer":
        return replace(self, offsets=[own + more for own, more in zip(self.offsets, offsets, strict=True)])

    def lanes(self, checked_axes: Sequence[int]) -> tuple[Pointer, Any]:
        """A pointer for each element, and which of them lie inside the tensor on those axes."""
        pointer, mask, rank = self.base, None, len(self.block_shape)
        for axis, size in enumerate(self.block_shape):
            steps = np.arange(size, dtype=INT64).reshape(1, *[1] * axis, size, *[1] * (rank - axis - 1))
            indexes = Value(steps) + self.offsets[axis]
            pointer += indexes * self.strides[axis]
            if axis in checked_axes:
                is_inside = (indexes >= 0) & (indexes < self.shape[axis])
                mask = is_inside if mask is None else mask & is_inside
        return pointer, mask
