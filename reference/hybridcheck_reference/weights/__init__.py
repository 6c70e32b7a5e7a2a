"""The shapes and weights of the models.

Every value comes from an integer hash of its name and index, because a library's random stream may change between
versions and goldens must not.
"""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]

VOCAB_SIZE = 4096
MEDIA_TOKEN = VOCAB_SIZE - 1


def hashed_words(name: str, *shape: int, start: int = 0) -> Words:
    """Words `start`, `start + 1`, ... of the endless stream called `name` (SplitMix64's finalizer)."""
    x = np.arange(start, start + math.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return (x >> np.uint64(32)).astype(np.uint32).reshape(shape)


class Weights(dict[str, NDArray[np.float32]]):
    """A real model's tensors, keyed as transformers keys them."""

    def uniform(self, name: str, *size: int, low: float, high: float) -> None:
        self[name] = (low + (high - low) * (hashed_words(name, *size) / 2.0**32)).astype(np.float32)

    def matrix(self, name: str, outputs: int, inputs: int) -> None:
        limit = math.sqrt(3 / inputs)  # keeps the input's variance
        self.uniform(f"{name}.weight", outputs, inputs, low=-limit, high=limit)
