"""Ragged batches. Request b has tokens [starts[b], starts[b + 1]), which may be none, and starts[0] is 0.

A request without tokens reads and writes nothing. Tokens from starts[-1] on are nobody's, and their output is zeros.
Indexes are int64. Tensors may have any strides, as long as the last dimension's is 1.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor


def requests(starts: Tensor) -> Iterator[tuple[int, slice]]:
    """The index and the tokens of each request that has any."""
    return ((index, slice(*span)) for index, span in enumerate(pairwise(starts.tolist())) if span[0] < span[1])


def widen(x: Tensor) -> Tensor:
    """In the type that sums are kept in."""
    return x if x.dtype == torch.float64 else x.float()
