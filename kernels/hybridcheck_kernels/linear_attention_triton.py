"""The kernels for `linear_attention`. The delta rule goes token by token, with a tile of the state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from hybridcheck_kernels.ragged_triton import batch, block, count_tiles, find_tile, load_wide, store_rounded

TILE_ELEMENTS = 4096
CONV_BLOCK_TOKENS = 16


@triton.jit(do_not_specialize=["num_requests"])
def convolve(
    p_x: tl.tensor,
    p_columns: tl.tensor,
    p_rows: tl.tensor,
    p_offsets: tl.tensor,
    p_weight: tl.tensor,
    p_output: tl.tensor,
    x_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    weight_stride: tl.int64,
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    i_request, start, end, first = find_tile(p_starts, num_requests, BLOCK_REQUESTS, BLOCK_TOKENS, 1)
    if first >= end:
        return
    i_token = (first + tl.arange(0, BLOCK_TOKENS))[:, None]
    i_channel = (tl.program_id(1).to(tl.int64) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    mask = (i_token < end) & (i_channel < CHANNELS)
    p_columns += tl.load(p_rows + i_request) * row_stride
    o_column = tl.load(p_offsets + i_request) + (TAPS - 1) - start

    total = tl.full([BLOCK_TOKENS, BLOCK_CHANNELS], 0, tl.float32)
    for i_tap in tl.static_range(TAPS):
        i_input = i_token + (i_tap - (TAPS - 1))
        new = load_wide(p_x + i_input * x_stride + i_channel, mask & (i_input >= start))
        earlier = load_wide(p_columns + (o_column + i_input) * column_stride + i_channel, mask & (i_input < start))
        total += (new + earlier) * load_wide(p_weight + i_channel * weight_stride + i_tap, i_channel < CHANNELS)
    store_rounded(p_output + i_token * CHANNELS + i_channel, total / (1 + tl.exp(-total)), mask)


@triton.jit
def scan(
    p_query: tl.tensor,
    p_key: tl.tensor,
    p_value: tl.tensor,
    p_beta: tl.tensor,
    p_log_decay: tl.tensor,
    p_starts: tl.tensor,
    p_states: tl.tensor,
    p_read_rows: tl.tensor,
    p_write_rows: tl.tensor,
    p_output: tl.tensor,
    query_stride: tl.int64,
    query_head_stride: tl.int64,
    key_stride: tl.int64,
    key_head_stride: tl.int64,
    value_stride: tl.int64,
    value_head_stride: tl.int64,
    beta_stride: tl.int64,
    decay_stride: tl.int64,
    state_stride: tl.int64,
    state_head_stride: tl.int64,
    state_key_stride: tl.int64,
    HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    i_request = tl.program_id(0).to(tl.int64)
    i_token, end = tl.load(p_starts + i_request), tl.load(p_starts + i_request + 1)
    if i_token >= end:
        return
    i_head = (tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None, None]
    i_key = tl.arange(0, BLOCK_KEY).to(tl.int64)[None, :, None]
    i_value = (tl.program_id(2).to(tl.int64) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[None, None, :]
    in_heads = i_head < HEADS
    in_key, in_value = in_heads & (i_key < KEY_DIMS), in_heads & (i_value < VALUE_DIMS)

    queries = p_query + i_head // GROUP_HEADS * query_head_stride + i_key
    keys = p_key + i_head // GROUP_HEADS * key_head_stride + i_key
    values = p_value + i_head * value_head_stride + i_value
    outputs = p_output + i_head * VALUE_DIMS + i_value
    cells = p_states + i_head * state_head_stride + i_key * state_key_stride + i_value
    state = load_wide(cells + tl.load(p_read_rows + i_request) * state_stride, in_key & in_value)
    while i_token < end:
        query = tl.load(queries + i_token * query_stride, mask=in_key, other=0.0).to(tl.float32)
        key = tl.load(keys + i_token * key_stride, mask=in_key, other=0.0).to(tl.float32)
        value = tl.load(values + i_token * value_stride, mask=in_value, other=0.0).to(tl.float32)
        beta = tl.load(p_beta + i_token * beta_stride + i_head, mask=in_heads, other=0.0).to(tl.float32)
        log_decay = tl.load(p_log_decay + i_token * decay_stride + i_head, mask=in_heads, other=0.0).to(tl.float32)
        state *= tl.exp(log_decay)
        state += key * (beta * (value - tl.sum(key * state, axis=1, keep_dims=True)))
        store_rounded(outputs + i_token * (HEADS * VALUE_DIMS), tl.sum(query * state, axis=1, keep_dims=True), in_value)
        row = tl.load(p_write_rows + i_token)
        if row >= 0:
            store_rounded(cells + row * state_stride, state, in_key & in_value)
        i_token += 1


def causal_conv(x: Tensor, starts: Tensor, columns: Tensor, rows: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    output, (num_channels, num_taps) = x.new_zeros(x.shape), weight.shape
    block_channels = block(num_channels, most=TILE_ELEMENTS // CONV_BLOCK_TOKENS)
    convolve[count_tiles(starts, len(x), CONV_BLOCK_TOKENS), triton.cdiv(num_channels, block_channels)](
        x,
        columns,
        rows,
        offsets,
        weight,
        output,
        x.stride(0),
        *columns.stride()[:2],
        weight.stride(0),
        **batch(starts),
        CHANNELS=num_channels,
        TAPS=num_taps,
        BLOCK_TOKENS=CONV_BLOCK_TOKENS,
        BLOCK_CHANNELS=block_channels,
    )
    return output


def gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    starts: Tensor,
    states: Tensor,
    read_rows: Tensor,
    write_rows: Tensor,
) -> Tensor:
    output, (_, num_heads, key_dims, value_dims) = value.new_zeros(value.shape), states.shape
    block_key = block(key_dims)
    block_value = block(value_dims, most=TILE_ELEMENTS // block_key)
    block_heads = block(num_heads, most=TILE_ELEMENTS // (block_key * block_value))
    scan[len(starts) - 1, triton.cdiv(num_heads, block_heads), triton.cdiv(value_dims, block_value)](
        *(query, key, value, beta, log_decay, starts, states, read_rows, write_rows, output),
        *(stride for x in (query, key, value, beta, log_decay, states) for stride in x.stride()[:-1]),
        HEADS=num_heads,
        GROUP_HEADS=num_heads // key.shape[1],
        KEY_DIMS=key_dims,
        VALUE_DIMS=value_dims,
        BLOCK_HEADS=block_heads,
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
    )
    return output
