"""The witness's paged read: its stand-in for attention."""

from typing import Any

import numpy as np
import torch

# A tensor, or on a CPU the NumPy view of one. At these sizes an operation is all dispatch, and NumPy takes a third
# of the time that torch does. Code that takes these uses only what the two have in common.
Words = Any


def namespace(words: Words) -> Any:
    return np if isinstance(words, np.ndarray) else torch


def ordinals(first: int, end: int, like: Words) -> Words:
    """[position, 1]: each position plus one."""
    if isinstance(like, np.ndarray):
        return np.arange(first + 1, end + 1, dtype=np.int32)[:, None]
    return torch.arange(first + 1, end + 1, dtype=torch.int32, device=like.device)[:, None]


def mix(x: Words) -> Words:
    """A bijection on 32-bit words. A shift brings the sign in, so the mask makes it a logical one."""
    x = x * 0x21F0AAAD
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x735A2D97
    x ^= (x >> 15) & 0x1FFFF
    return x


def rows_at(kv: Words, slots: Words) -> Words:
    """kv[:, slots], which NumPy's indexing copies a word at a time."""
    return kv.take(slots, 1) if isinstance(kv, np.ndarray) and kv.flags.c_contiguous else kv[:, slots]


def paged_read(kv: Words, slots: Words, scale: Words) -> Words:
    """One word per position: the wrapping sum of mix(kv[layer, slots[i], word] + (i + 1) * scale[layer, word])."""
    mixed = mix(rows_at(kv, slots) + ordinals(0, len(slots), kv) * scale[:, None])
    # NumPy's `sum` is several times slower over a short last axis.
    return np.einsum("lpw->p", mixed) if isinstance(kv, np.ndarray) else mixed.sum((0, 2), dtype=kv.dtype)
