"""What the kernels over `ragged` batches share.

A request's result must not depend on its batch. So tiles begin where a request does, their sizes follow from the
model's alone, and kernels are not specialised on the arguments that change with the batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from hybridcheck_kernels.fp8_triton import round_off

LEAST_DOT_SIZE = 16


def block(size: int, least: int = 1, most: int = 1 << 20) -> int:
    """The power of two that covers `size`, within bounds that are powers of two."""
    return max(least, min(most, 1 << (max(1, size) - 1).bit_length()))


def count_tiles(starts: Tensor, num_rows: int, block_rows: int) -> int:
    """Enough for any `starts`, since each request wastes less than one."""
    return num_rows // block_rows + len(starts) - 1


def batch(starts: Tensor) -> dict[str, Tensor | int]:
    """A kernel's arguments for `find_tile`."""
    return {"p_starts": starts, "num_requests": len(starts) - 1, "BLOCK_REQUESTS": block(len(starts), least=256)}


@triton.jit
def find_tile(
    p_starts: tl.tensor,
    num_requests: int,
    BLOCK_REQUESTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's request, the request's first token and its end, and the tile's first row, maybe past that end."""
    i_tile, i_next = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_REQUESTS) + 1
    first_tiles = (
        tl.load(p_starts + i_next, mask=i_next < num_requests, other=0) * ROWS_PER_TOKEN // BLOCK_ROWS + i_next
    )
    i_request = tl.sum(((i_next < num_requests) & (first_tiles <= i_tile)).to(tl.int64))
    start = tl.load(p_starts + i_request)
    end = tl.load(p_starts + i_request + 1, mask=i_request < num_requests, other=0)
    first_row = start * ROWS_PER_TOKEN
    return i_request, start, end, first_row + (i_tile - i_request - first_row // BLOCK_ROWS) * BLOCK_ROWS


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In the type that sums are kept in, and zeros outside the mask."""
    x = tl.load(pointers, mask=mask, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def store_rounded(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Rounds to bf16 on the bits, because the interpreter's cast rounds differently from a GPU's."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = tl.where(x == x, round_off(x.to(tl.int32, bitcast=True), 16), 0x7FC0)
        tl.store(pointers, bits.to(tl.int16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, x, mask=mask)
