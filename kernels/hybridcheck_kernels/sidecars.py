"""Rows in pages that keep all of their data first and all of their scales after it, so that no row is contiguous.

`data` and `scales` are two views of one pool, each [layer, page, row, word]. Row i of a call is at `pages[i]` and
`offsets[i]`, both int64. A whole page needs no kernel of its own: it is one row to `copies`.
"""

import torch
from torch import Tensor


def gather_rows(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
    """[layer, i, word], each row's data and then its scales."""
    return torch.cat([data[:, pages, offsets], scales[:, pages, offsets]], dim=2)


def scatter_rows(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, rows: Tensor) -> None:
    """The inverse. No two rows may have the same place."""
    data[:, pages, offsets], scales[:, pages, offsets] = rows.tensor_split([data.shape[3]], dim=2)
