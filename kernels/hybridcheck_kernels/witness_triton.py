"""The kernel for `witness`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_WORDS = 4096


@triton.jit(do_not_specialize=["num_tokens"])
def read_rows(
    p_kv: tl.tensor,
    p_slots: tl.tensor,
    p_scale: tl.tensor,
    p_sums: tl.tensor,
    num_tokens: int,
    num_words: int,
    row_words: int,
    layer_stride: tl.int64,
    slot_stride: tl.int64,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    i_token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    i_lane = tl.arange(0, BLOCK_WORDS)  # runs over the words of all layers
    in_tokens, in_row = i_token < num_tokens, i_lane < row_words
    mask = in_tokens[:, None] & in_row[None, :]

    slot = tl.load(p_slots + i_token, mask=in_tokens, other=0)
    o_lane = (i_lane // num_words).to(tl.int64) * layer_stride + i_lane % num_words
    cells = tl.load(p_kv + slot[:, None] * slot_stride + o_lane[None, :], mask=mask, other=0)
    scale = tl.load(p_scale + i_lane, mask=in_row, other=0)

    x = (cells + (i_token + 1)[:, None] * scale[None, :]).to(tl.uint32, bitcast=True) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    x = (x ^ (x >> 15)).to(tl.int32, bitcast=True)
    tl.store(p_sums + i_token, tl.sum(tl.where(mask, x, 0), axis=1), mask=in_tokens)


def paged_read(kv: Tensor, slots: Tensor, scale: Tensor) -> Tensor:
    sums = torch.empty(len(slots), dtype=torch.int32, device=kv.device)
    block_words = triton.next_power_of_2(scale.numel())
    block_tokens = max(1, TILE_WORDS // block_words)
    read_rows[(triton.cdiv(len(slots), block_tokens),)](
        kv,
        slots,
        scale.contiguous(),
        sums,
        len(slots),
        kv.shape[2],
        scale.numel(),
        *kv.stride()[:2],
        BLOCK_TOKENS=block_tokens,
        BLOCK_WORDS=block_words,
    )
    return sums
