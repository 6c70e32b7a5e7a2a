"""Causal attention over slot tables, for prefill and decode, over batches as in `ragged`.

Request b has lengths[b] positions, its new tokens last, and position i lies in slot table[b, i]. No other slot is read.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hybridcheck_kernels.ragged import requests


def paged_attention(
    query: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """`query` is [token, head, dim], and `keys` and `values` [slot, KV head, dim]. Neighbours share a KV head."""
    output = query.new_zeros(*query.shape[:2], values.shape[2])
    for index, tokens in requests(starts):
        slots = table[index, : int(lengths[index])]
        output[tokens] = _attend(query[tokens], keys[slots], values[slots], scale)
    return output


def latent_attention(
    query: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, rows: Tensor, latent_dim: int, scale: float
) -> Tensor:
    """MLA: all heads share `rows`, [slot, dim], as keys, and a row's first `latent_dim` elements are its value."""
    output = query.new_zeros(*query.shape[:2], latent_dim)
    for index, tokens in requests(starts):
        cached = rows[table[index, : int(lengths[index])], None]
        # Whole rows, since the fused kernel wants values as wide as keys.
        output[tokens] = _attend(query[tokens], cached, cached, scale)[..., :latent_dim]
    return output


def _attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    positions = torch.arange(len(keys), device=query.device)
    visible = positions <= positions[-len(query) :, None]
    # Copies, since CUDA's fused attention needs rows that are aligned to 16 bytes, and does not check.
    query, keys, values = (x.new_empty(x.shape, dtype=torch.float32).copy_(x) for x in (query, keys, values))
    query, keys, values = (x.transpose(0, 1)[None] for x in (query, keys, values))
    attended = functional.scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1)
