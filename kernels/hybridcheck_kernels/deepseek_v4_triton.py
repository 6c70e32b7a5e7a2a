"""The kernels for `deepseek_v4`'s compressor and attention. The indexer's are in `indexer_triton`."""

import triton
import triton.language as tl
from torch import Tensor

from hybridcheck_kernels.attention_triton import TILE_ELEMENTS, absorb, dot_block, dot_rows
from hybridcheck_kernels.indexer_triton import choose_entries
from hybridcheck_kernels.ragged_triton import (
    LEAST_DOT_SIZE,
    batch,
    block,
    count_tiles,
    find_tile,
    load_wide,
    store_rounded,
)

__all__ = ["choose_entries", "compress", "sparse_attention"]

POOL_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["num_requests", "table_stride", "table_width", "p_table"])
def pool_group(
    p_new: tl.tensor,
    p_lengths: tl.tensor,
    p_table: tl.tensor,
    p_earlier: tl.tensor,
    p_bias: tl.tensor,
    p_output: tl.tensor,
    new_stride: tl.int64,
    table_stride: tl.int64,
    earlier_stride: tl.int64,
    bias_stride: tl.int64,
    table_width: int,
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    # Of RATIO tokens in a row, one completes a group.
    i_request, start, end, first = find_tile(p_starts, num_requests, BLOCK_REQUESTS, RATIO, 1)
    o_position = tl.load(p_lengths + i_request, mask=first < end, other=0) - end
    i_last = first + (RATIO - 1) - (first + o_position) % RATIO
    if (first >= end) | (i_last >= end):
        return
    i_row = tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
    i_dim = (tl.program_id(1).to(tl.int64) * BLOCK_DIMS + tl.arange(0, BLOCK_DIMS))[None, :]
    i_token, i_channel = i_last + 1 - GROUPS * RATIO + i_row, i_row // RATIO * DIMS + i_dim
    in_rows = (i_row < GROUPS * RATIO) & (i_token + o_position >= 0)
    is_earlier, mask = in_rows & (i_token < start), in_rows & (i_dim < DIMS)
    place = (i_token + o_position) % table_width
    slot = tl.load(p_table + i_request * table_stride + place, mask=is_earlier, other=0)

    new, earlier = p_new + i_token * new_stride + i_channel, p_earlier + slot * earlier_stride + i_channel
    in_new, in_earlier = mask & ~is_earlier, mask & is_earlier
    content = load_wide(new, in_new) + load_wide(earlier, in_earlier)
    gate = load_wide(new + GROUPS * DIMS, in_new) + load_wide(earlier + GROUPS * DIMS, in_earlier)
    gate = tl.where(in_rows, gate + load_wide(p_bias + i_row % RATIO * bias_stride + i_channel, mask), float("-inf"))
    shares = tl.exp(gate - tl.max(gate, axis=0, keep_dims=True))
    pooled = tl.sum(shares * content, axis=0, keep_dims=True) / tl.sum(shares, axis=0, keep_dims=True)
    store_rounded(p_output + i_last * DIMS + i_dim, pooled, i_dim < DIMS)


@triton.jit(
    do_not_specialize=[
        *("num_requests", "window_width", "num_chosen", "p_window_table", "p_entry_table", "p_chosen"),
        *("window_table_stride", "entry_table_stride", "chosen_stride"),
    ]
)
def attend_sparsely(
    p_query: tl.tensor,
    p_lengths: tl.tensor,
    p_window_table: tl.tensor,
    p_window_rows: tl.tensor,
    p_entry_table: tl.tensor,
    p_entries: tl.tensor,
    p_chosen: tl.tensor,
    p_sinks: tl.tensor,
    p_output: tl.tensor,
    query_stride: tl.int64,
    query_head_stride: tl.int64,
    window_table_stride: tl.int64,
    window_row_stride: tl.int64,
    entry_table_stride: tl.int64,
    entry_stride: tl.int64,
    chosen_stride: tl.int64,
    window_width: int,
    num_chosen: int,
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    i_request, _, end, i_token = find_tile(p_starts, num_requests, BLOCK_REQUESTS, 1, 1)
    if i_token >= end:
        return
    i_head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    i_value = tl.arange(0, BLOCK_VALUE)[None, :]
    in_heads, queries = i_head < HEADS, p_query + i_token * query_stride + i_head * query_head_stride
    position = tl.load(p_lengths + i_request) - end + i_token
    p_window_table += i_request * window_table_stride
    p_entry_table += i_request * entry_table_stride

    peak = load_wide(p_sinks + i_head, in_heads)
    mass, total = tl.full([BLOCK_HEADS], 1, peak.dtype), tl.full([BLOCK_HEADS, BLOCK_VALUE], 0, peak.dtype)
    low = tl.full([], 0, tl.int64)
    while low < WINDOW + num_chosen:
        age = low + tl.arange(0, BLOCK_SLOTS)  # from WINDOW on, it runs over the chosen entries
        in_window, in_chosen = (age < WINDOW) & (age <= position), (age >= WINDOW) & (age < WINDOW + num_chosen)
        near = tl.load(p_window_table + (position - age) % window_width, mask=in_window, other=0)
        entry = tl.load(p_chosen + i_token * chosen_stride + (age - WINDOW), mask=in_chosen, other=-1)
        far = tl.load(p_entry_table + entry, mask=entry >= 0, other=0)
        rows = tl.where(in_window, p_window_rows + near * window_row_stride, p_entries + far * entry_stride)
        in_rows = in_window | (entry >= 0)
        scores = dot_rows(queries, in_heads, rows, in_rows, DIMS, BLOCK_KEY) * SCALE
        values = load_wide(rows[:, None] + i_value, in_rows[:, None] & (i_value < DIMS))
        peak, mass, total = absorb(tl.where(in_rows[None, :], scores, float("-inf")), values, peak, mass, total)
        low += BLOCK_SLOTS
    outputs = p_output + ((i_token * HEADS + i_head) * DIMS)[:, None] + i_value
    store_rounded(outputs, total / mass[:, None], in_heads[:, None] & (i_value < DIMS))


def compress(
    new: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, earlier: Tensor, bias: Tensor, overlaps: bool
) -> Tensor:
    ratio, num_groups = len(bias), 1 + overlaps
    num_dims, block_rows = bias.shape[1] // num_groups, block(num_groups * ratio)
    output, block_dims = new.new_zeros(len(new), num_dims), block(num_dims, most=POOL_TILE_ELEMENTS // block_rows)
    pool_group[count_tiles(starts, len(new), ratio), triton.cdiv(num_dims, block_dims)](
        *(new, lengths, table, earlier, bias, output),
        *(x.stride(0) for x in (new, table, earlier, bias)),
        max(1, table.shape[1]),
        **batch(starts),
        RATIO=ratio,
        GROUPS=num_groups,
        DIMS=num_dims,
        BLOCK_ROWS=block_rows,
        BLOCK_DIMS=block_dims,
    )
    return output


def sparse_attention(
    query: Tensor,
    starts: Tensor,
    lengths: Tensor,
    window_table: Tensor,
    window_rows: Tensor,
    entry_table: Tensor,
    entries: Tensor,
    chosen: Tensor,
    sinks: Tensor,
    window_tokens: int,
) -> Tensor:
    output, (num_tokens, num_heads, num_dims) = query.new_zeros(query.shape), query.shape
    block_value = block(num_dims, LEAST_DOT_SIZE)
    block_slots = dot_block(TILE_ELEMENTS // block_value)
    block_heads = min(block_slots, dot_block(num_heads))
    attend_sparsely[count_tiles(starts, num_tokens, 1), triton.cdiv(num_heads, block_heads)](
        *(query, lengths, window_table, window_rows, entry_table, entries, chosen, sinks, output),
        *query.stride()[:2],
        *(x.stride(0) for x in (window_table, window_rows, entry_table, entries, chosen)),
        window_table.shape[1],
        chosen.shape[1],
        **batch(starts),
        SCALE=num_dims**-0.5,
        WINDOW=window_tokens,
        HEADS=num_heads,
        DIMS=num_dims,
        BLOCK_HEADS=block_heads,
        BLOCK_SLOTS=block_slots,
        BLOCK_KEY=dot_block(num_dims),
        BLOCK_VALUE=block_value,
        num_warps=8,
        num_stages=1,
    )
    return output
