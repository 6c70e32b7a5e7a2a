"""The kernels for `deepseek_v4.choose_entries`: one scores the entries, and one ranks them, a pass for each rank."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridcheck_kernels.attention_triton import MOST_DOT_SIZE, dot_block, dot_rows
from hybridcheck_kernels.ragged_triton import batch, block, count_tiles, find_tile, load_wide

RANK_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["num_requests", "table_stride", "width", "p_table"])
def score_entries(
    p_query: tl.tensor,
    p_weights: tl.tensor,
    p_lengths: tl.tensor,
    p_table: tl.tensor,
    p_keys: tl.tensor,
    p_scores: tl.tensor,
    query_stride: tl.int64,
    query_head_stride: tl.int64,
    weight_stride: tl.int64,
    table_stride: tl.int64,
    key_stride: tl.int64,
    width: int,
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    i_request, _, end, first = find_tile(p_starts, num_requests, BLOCK_REQUESTS, BLOCK_TOKENS, 1)
    length, low = (
        tl.load(p_lengths + i_request, mask=first < end, other=0),
        tl.program_id(1).to(tl.int64) * BLOCK_ENTRIES,
    )
    if low >= length // RATIO:
        return
    i_row, i_entry = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS).to(tl.int64), low + tl.arange(0, BLOCK_ENTRIES)
    i_token, i_head = first + i_row // BLOCK_HEADS, i_row % BLOCK_HEADS
    in_rows, in_entries = (i_token < end) & (i_head < HEADS), i_entry < length // RATIO
    keys = p_keys + tl.load(p_table + i_request * table_stride + i_entry, mask=in_entries, other=0) * key_stride
    queries = p_query + i_token * query_stride + i_head * query_head_stride
    products = dot_rows(queries, in_rows, keys, in_entries, DIMS, BLOCK_DIMS)
    weights = load_wide(p_weights + i_token * weight_stride + i_head, in_rows)
    terms = tl.where(products < 0, 0, products) * weights[:, None]
    scores = tl.sum(tl.reshape(terms, [BLOCK_TOKENS, BLOCK_HEADS, BLOCK_ENTRIES]), axis=1)
    scores = tl.where(scores == scores, scores, float("inf"))  # a damaged key is chosen, as `argmax` would

    i_scored = (first + tl.arange(0, BLOCK_TOKENS))[:, None]
    visible = (i_scored < end) & (i_entry[None, :] < (length - end + i_scored + 1) // RATIO)
    tl.store(p_scores + i_scored * width + i_entry[None, :], scores, mask=visible)


@triton.jit(do_not_specialize=["num_tokens", "width"])
def rank_entries(
    p_scores: tl.tensor,
    p_chosen: tl.tensor,
    num_tokens: int,
    width: int,
    COUNT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    i_token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    last_score = tl.full([BLOCK_TOKENS, 1], float("inf"), p_scores.dtype.element_ty)
    last_entry = tl.full([BLOCK_TOKENS, 1], -1, tl.int64)
    for i_rank in range(COUNT):
        # Each lane's best among the entries that rank after the last one chosen.
        best = tl.full([BLOCK_TOKENS, BLOCK_ENTRIES], float("-inf"), last_score.dtype)
        best_entry = tl.full([BLOCK_TOKENS, BLOCK_ENTRIES], -1, tl.int64)
        low = tl.full([], 0, tl.int64)
        while low < width:
            i_entry = (low + tl.arange(0, BLOCK_ENTRIES))[None, :]
            mask = (i_token < num_tokens) & (i_entry < width)
            scores = tl.load(p_scores + i_token * width + i_entry, mask=mask, other=float("-inf"))
            wins = (scores > best) & ((scores < last_score) | ((scores == last_score) & (i_entry > last_entry)))
            best, best_entry = tl.where(wins, scores, best), tl.where(wins, i_entry, best_entry)
            low += BLOCK_ENTRIES
        last_score = tl.max(best, axis=1, keep_dims=True)
        last_entry = tl.min(tl.where(best == last_score, best_entry, width), axis=1, keep_dims=True)
        tl.store(p_chosen + i_token * COUNT + i_rank, last_entry, mask=i_token < num_tokens)


def choose_entries(
    query: Tensor, weights: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, keys: Tensor, ratio: int, count: int
) -> Tensor:
    (num_tokens, num_heads, num_dims), width = query.shape, table.shape[1]
    scores = query.new_full((num_tokens, width), -math.inf, dtype=torch.promote_types(query.dtype, torch.float32))
    block_tokens = max(1, MOST_DOT_SIZE // block(num_heads))
    score_entries[count_tiles(starts, num_tokens, block_tokens), triton.cdiv(width, MOST_DOT_SIZE)](
        *(query, weights, lengths, table, keys, scores),
        *(stride for x in (query, weights, table, keys) for stride in x.stride()[:-1]),
        width,
        **batch(starts),
        RATIO=ratio,
        HEADS=num_heads,
        DIMS=num_dims,
        BLOCK_TOKENS=block_tokens,
        BLOCK_HEADS=block(num_heads),
        BLOCK_ENTRIES=MOST_DOT_SIZE,
        BLOCK_DIMS=dot_block(num_dims),
        num_warps=8,
        num_stages=1,
    )
    # Ranking only compares, so its tiles may follow the batch.
    chosen, block_entries = starts.new_empty(num_tokens, count), block(width, MOST_DOT_SIZE, RANK_TILE_ELEMENTS)
    block_tokens = RANK_TILE_ELEMENTS // block_entries
    rank_entries[(triton.cdiv(num_tokens, block_tokens),)](
        scores, chosen, num_tokens, width, COUNT=count, BLOCK_TOKENS=block_tokens, BLOCK_ENTRIES=block_entries
    )
    return chosen
