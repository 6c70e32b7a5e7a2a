"""The kernel for `attention`. A tile's rows are the pairs of a token and a query head that share one KV head.

Products are IEEE float32 and so do without tensor cores: these kernels are meant to be exact rather than fast.
"""

import triton
import triton.language as tl
from torch import Tensor

from hybridcheck_kernels.ragged_triton import (
    LEAST_DOT_SIZE,
    batch,
    block,
    count_tiles,
    find_tile,
    load_wide,
    store_rounded,
)

TILE_ELEMENTS = 8192
MOST_DOT_SIZE = 64


@triton.jit
def dot_rows(
    left: tl.tensor, in_left: tl.tensor, right: tl.tensor, in_right: tl.tensor, DIMS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """[left, right], given pointers to the rows. It takes a block of dimensions at a time, so 576 needs no padding."""
    wide: tl.constexpr = tl.float64 if left.dtype.element_ty == tl.float64 else tl.float32
    products = tl.full([left.shape[0], right.shape[0]], 0, wide)
    for o_dim in range(0, DIMS, BLOCK):
        i_dim = o_dim + tl.arange(0, BLOCK)
        a = load_wide(left[:, None] + i_dim[None, :], in_left[:, None] & (i_dim < DIMS)[None, :])
        b = load_wide(right[None, :] + i_dim[:, None], in_right[None, :] & (i_dim < DIMS)[:, None])
        products = tl.dot(a, b, products, input_precision="ieee", out_dtype=wide)
    return products


@triton.jit
def absorb(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step of the running softmax. Scores of -inf change no bit, once a row has a finite peak."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    shares, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    total = tl.dot(shares, values, total * kept[:, None], input_precision="ieee", out_dtype=total.dtype)
    return new_peak, mass * kept + tl.sum(shares, axis=1), total


@triton.jit(do_not_specialize=["num_requests", "table_stride", "p_table"])
def attend(
    p_query: tl.tensor,
    p_lengths: tl.tensor,
    p_table: tl.tensor,
    p_keys: tl.tensor,
    p_values: tl.tensor,
    p_output: tl.tensor,
    query_stride: tl.int64,
    query_head_stride: tl.int64,
    table_stride: tl.int64,
    key_stride: tl.int64,
    key_head_stride: tl.int64,
    value_stride: tl.int64,
    value_head_stride: tl.int64,
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    i_request, _, end, first = find_tile(p_starts, num_requests, BLOCK_REQUESTS, BLOCK_ROWS, GROUP_HEADS)
    if first >= end * GROUP_HEADS:
        return
    i_group, i_row, i_value = tl.program_id(1).to(tl.int64), first + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_VALUE)
    i_token, i_head = i_row // GROUP_HEADS, i_group * GROUP_HEADS + i_row % GROUP_HEADS
    in_rows, in_value = i_token < end, (i_value < VALUE_DIMS)[None, :]
    queries = p_query + i_token * query_stride + i_head * query_head_stride
    o_position = tl.load(p_lengths + i_request) - end
    num_visible = tl.minimum((first + BLOCK_ROWS - 1) // GROUP_HEADS + 1, end) + o_position

    peak, mass = tl.full([BLOCK_ROWS], float("-inf"), tl.float32), tl.full([BLOCK_ROWS], 0, tl.float32)
    total = tl.full([BLOCK_ROWS, BLOCK_VALUE], 0, tl.float32)
    low = tl.full([], 0, tl.int64)
    while low < num_visible:
        i_position = low + tl.arange(0, BLOCK_ROWS)
        in_slots = i_position < num_visible
        slot = tl.load(p_table + i_request * table_stride + i_position, mask=in_slots, other=0)
        keys = p_keys + slot * key_stride + i_group * key_head_stride
        scores = dot_rows(queries, in_rows, keys, in_slots, KEY_DIMS, BLOCK_KEY) * SCALE
        scores = tl.where(i_position[None, :] <= (i_token + o_position)[:, None], scores, float("-inf"))
        values = p_values + slot[:, None] * value_stride + i_group * value_head_stride + i_value[None, :]
        peak, mass, total = absorb(scores, load_wide(values, in_slots[:, None] & in_value), peak, mass, total)
        low += BLOCK_ROWS
    outputs = p_output + ((i_token * HEADS + i_head) * VALUE_DIMS)[:, None] + i_value[None, :]
    store_rounded(outputs, total / mass[:, None], in_rows[:, None] & in_value)


def dot_block(size: int) -> int:
    return block(size, LEAST_DOT_SIZE, MOST_DOT_SIZE)


def paged_attention(
    query: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    (num_tokens, num_heads, key_dims), (_, num_groups, value_dims) = query.shape, values.shape
    output = query.new_zeros(num_tokens, num_heads, value_dims)
    group_heads, block_value = num_heads // num_groups, block(value_dims, LEAST_DOT_SIZE)
    block_rows = dot_block(TILE_ELEMENTS // block_value)
    attend[count_tiles(starts, num_tokens * group_heads, block_rows), num_groups](
        *(query, lengths, table, keys, values, output),
        *(stride for x in (query, table, keys, values) for stride in x.stride()[:-1]),
        **batch(starts),
        SCALE=scale,
        HEADS=num_heads,
        GROUP_HEADS=group_heads,
        KEY_DIMS=key_dims,
        VALUE_DIMS=value_dims,
        BLOCK_ROWS=block_rows,
        BLOCK_KEY=dot_block(key_dims),
        BLOCK_VALUE=block_value,
        num_warps=8,
        num_stages=1,
    )
    return output


def latent_attention(
    query: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, rows: Tensor, latent_dim: int, scale: float
) -> Tensor:
    return paged_attention(query, starts, lengths, table, rows[:, None], rows[:, None, :latent_dim], scale)
