"""The kernels for `copies`. All four are one tiled copy, with or without an index on the record's side."""

import triton
import triton.language as tl
from torch import Tensor

TILE_WORDS = 4096


@triton.jit(do_not_specialize=["num_rows"])
def copy_rows(
    p_live: tl.tensor,
    p_rows: tl.tensor,
    p_records: tl.tensor,
    p_slots: tl.tensor,
    num_rows: int,
    num_words: int,
    live_layer_stride: tl.int64,
    live_row_stride: tl.int64,
    record_stride: tl.int64,
    record_layer_stride: tl.int64,
    TO_RECORDS: tl.constexpr,
    HAS_SLOTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    # Real pools pass 2^31 words, so every offset is 64-bit. So is every stride: to Triton, `int` means 32 bits.
    i_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    i_word = tl.program_id(1).to(tl.int64) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
    i_layer = tl.program_id(2).to(tl.int64)
    in_rows = i_row < num_rows
    row = tl.load(p_rows + i_row, mask=in_rows, other=0)
    slot = tl.load(p_slots + i_row, mask=in_rows, other=0) if HAS_SLOTS else i_row

    mask = in_rows[:, None] & (i_word < num_words)[None, :]
    live = p_live + i_layer * live_layer_stride + row[:, None] * live_row_stride + i_word[None, :]
    record = p_records + slot[:, None] * record_stride + i_layer * record_layer_stride + i_word[None, :]
    if TO_RECORDS:
        tl.store(record, tl.load(live, mask=mask), mask=mask)
    else:
        tl.store(live, tl.load(record, mask=mask), mask=mask)


def _launch(live: Tensor, rows: Tensor, records: Tensor, slots: Tensor | None, *, to_records: bool) -> None:
    num_layers, _, num_words = live.shape
    block_words = min(TILE_WORDS, triton.next_power_of_2(num_words))
    block_rows = TILE_WORDS // block_words
    grid = (triton.cdiv(len(rows), block_rows), triton.cdiv(num_words, block_words), num_layers)
    copy_rows[grid](
        live,
        rows,
        records,
        rows if slots is None else slots,
        len(rows),
        num_words,
        *live.stride()[:2],
        *records.stride()[:2],
        TO_RECORDS=to_records,
        HAS_SLOTS=slots is not None,
        BLOCK_ROWS=block_rows,
        BLOCK_WORDS=block_words,
    )


def save_checkpoints(live: Tensor, rows: Tensor, pool: Tensor, slots: Tensor) -> None:
    _launch(live, rows, pool, slots, to_records=True)


def restore_checkpoints(live: Tensor, rows: Tensor, pool: Tensor, slots: Tensor) -> None:
    _launch(live, rows, pool, slots, to_records=False)


def pack_page(live: Tensor, rows: Tensor, page: Tensor) -> None:
    _launch(live, rows, page, None, to_records=True)


def unpack_page(live: Tensor, rows: Tensor, page: Tensor) -> None:
    _launch(live, rows, page, None, to_records=False)
