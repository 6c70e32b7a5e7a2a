"""Copies between live state, which is layer-first, and records, which are size-first so that each is contiguous.

Live state is [layer, row, word]; a checkpoint pool is [slot, layer, word] and a page [token, layer, word]. Any of them
may be a strided view, as long as words are adjacent. Indexes are int64 and on the live state's device.
"""

from torch import Tensor


def save_checkpoints(live: Tensor, rows: Tensor, pool: Tensor, slots: Tensor) -> None:
    """pool[slots[i]] = live[:, rows[i]]"""
    pool.index_copy_(0, slots.to(pool.device), live.index_select(1, rows).transpose(0, 1).to(pool.device))


def restore_checkpoints(live: Tensor, rows: Tensor, pool: Tensor, slots: Tensor) -> None:
    """live[:, rows[i]] = pool[slots[i]]"""
    unpack_page(live, rows, pool.index_select(0, slots.to(pool.device)))


def pack_page(live: Tensor, rows: Tensor, page: Tensor) -> None:
    """page[i] = live[:, rows[i]]"""
    page.copy_(live.index_select(1, rows).transpose(0, 1))


def unpack_page(live: Tensor, rows: Tensor, page: Tensor) -> None:
    """live[:, rows[i]] = page[i]"""
    live.index_copy_(1, rows, page.transpose(0, 1).to(live.device))
