"""Rows in pages that keep all of their data first and all of their scales after it, so that no row is contiguous.

`data` and `scales` are two views of one pool, each [layer, page, row, word]. Row i of a call is at `pages[i]` and
`offsets[i]`, both int64. A whole page needs no kernel of its own: it is one row to `copies`.
"""

from hybridcheck_kernels.witness import Words, namespace


def gather_rows(data: Words, scales: Words, pages: Words, offsets: Words) -> Words:
    """[layer, i, word], each row's data and then its scales."""
    rows = data[:, pages, offsets]
    return namespace(rows).concatenate([rows, scales[:, pages, offsets]], 2) if scales.shape[3] else rows


def scatter_rows(data: Words, scales: Words, pages: Words, offsets: Words, rows: Words) -> None:
    """The inverse. No two rows may have the same place."""
    data[:, pages, offsets] = rows[:, :, : data.shape[3]]
    if scales.shape[3]:
        scales[:, pages, offsets] = rows[:, :, data.shape[3] :]
