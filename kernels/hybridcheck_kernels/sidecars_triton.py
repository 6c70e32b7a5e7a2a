"""The kernel for `sidecars`."""

import triton
import triton.language as tl
from torch import Tensor

TILE_WORDS = 4096


@triton.jit(do_not_specialize=["num_rows"])
def move_rows(
    p_data: tl.tensor,
    p_scales: tl.tensor,
    p_pages: tl.tensor,
    p_offsets: tl.tensor,
    p_rows: tl.tensor,
    num_rows: int,
    data_words: int,
    scale_words: int,
    layer_stride: tl.int64,
    page_stride: tl.int64,
    TO_POOL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    i_row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    i_layer = tl.program_id(1).to(tl.int64)
    i_word = tl.arange(0, BLOCK_WORDS)[None, :]
    in_rows = i_row < num_rows
    page = i_layer * layer_stride + tl.load(p_pages + i_row, mask=in_rows, other=0) * page_stride
    offset = tl.load(p_offsets + i_row, mask=in_rows, other=0)

    data, in_data = p_data + page + offset * data_words + i_word, in_rows & (i_word < data_words)
    scales, in_scales = p_scales + page + offset * scale_words + i_word, in_rows & (i_word < scale_words)
    row = p_rows + (i_layer * num_rows + i_row) * (data_words + scale_words) + i_word
    if TO_POOL:
        tl.store(data, tl.load(row, mask=in_data), mask=in_data)
        tl.store(scales, tl.load(row + data_words, mask=in_scales), mask=in_scales)
    else:
        tl.store(row, tl.load(data, mask=in_data), mask=in_data)
        tl.store(row + data_words, tl.load(scales, mask=in_scales), mask=in_scales)


def _launch(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, rows: Tensor, *, to_pool: bool) -> None:
    block_words = triton.next_power_of_2(max(data.shape[3], scales.shape[3]))
    block_rows = max(1, TILE_WORDS // block_words)
    move_rows[(triton.cdiv(len(pages), block_rows), len(data))](
        data,
        scales if scales.numel() else data,  # an empty tensor has no address
        pages,
        offsets,
        rows,
        len(pages),
        data.shape[3],
        scales.shape[3],
        *data.stride()[:2],
        TO_POOL=to_pool,
        BLOCK_ROWS=block_rows,
        BLOCK_WORDS=block_words,
    )


def gather_rows(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
    rows = data.new_empty(len(data), len(pages), data.shape[3] + scales.shape[3])
    _launch(data, scales, pages, offsets, rows, to_pool=False)
    return rows


def scatter_rows(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, rows: Tensor) -> None:
    _launch(data, scales, pages, offsets, rows.contiguous(), to_pool=True)
