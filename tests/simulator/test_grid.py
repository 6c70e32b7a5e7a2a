"""A grid that is run at once gives what Triton's interpreter does. The engines' own kernels are in their tests."""

import weakref

import pytest
import torch
import triton
import triton.language as tl

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.triton import grid
from support import KERNELS

pytestmark = pytest.mark.skipif(KERNELS != "interpreted", reason="needs Triton's interpreter")
ROWS, WIDTH = 5, 8


@triton.jit
def masked_gather(p_in, p_out, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(p_in + (4 - row) * WIDTH + columns, columns <= row, other=-1)
    tl.store(p_out + row * WIDTH + columns, values, columns != 2)


@triton.jit
def branch_after_a_store(p_in, p_out, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    tl.store(p_out + row * WIDTH, tl.load(p_out + row * WIDTH) + 1)
    if tl.load(p_in + row) < 0:
        return
    tl.store(p_out + row * WIDTH + 1, row)


@triton.jit
def unequal_trips(p_in, p_out, WIDTH: tl.constexpr):
    row, total = tl.program_id(0), 0
    for column in range(row, WIDTH, 2):
        total += tl.load(p_in + row * WIDTH + column)
    tl.store(p_out + row, total)


@triton.jit
def negative_division(p_in, p_out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(p_in + places)
    tl.store(p_out + places, values // 7 * 100 + values % 7 + (values >> 1) + values * 0x7FFFFFF)


@triton.jit
def reductions(p_in, p_out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(p_in + places)
    whole = tl.sum(values > 0) + tl.max(values) * tl.argmax(values, 0)
    tl.store(p_out + places, tl.where(values > 0, tl.cumsum(values), whole))


@triton.jit
def two_dimensions(p_in, p_out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :]
    values = tl.load(p_in + places)
    tl.store(p_out + places, values - tl.min(values, 1)[:, None])


@triton.jit
def random_numbers(p_in, p_out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(p_out + places, tl.rand(1234, places).to(tl.int32, bitcast=True))


@triton.jit
def counts(p_in, p_out, WIDTH: tl.constexpr):
    values = tl.load(p_in + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))
    tl.atomic_add(p_out + (values & 3), 1, values > 0)
    tl.atomic_add(p_out + WIDTH, 2)


@triton.jit
def product_of_blocks(p_in, p_out, WIDTH: tl.constexpr):
    row = 2 * tl.program_id(0)
    block = tl.make_block_ptr(p_in, (5, WIDTH - 1), (WIDTH, 1), (row, 0), (2, WIDTH), (1, 0))
    left = tl.load(block, boundary_check=(0, 1), padding_option="zero").to(tl.float32)
    right = tl.load(tl.advance(block, (-1, 0)), boundary_check=(0, 1), padding_option="zero").to(tl.float32)
    values = tl.sum(left[:, None, :] * right[None, :, :], 2) + 100 * tl.sigmoid(tl.sqrt(tl.abs(tl.sum(left, 1))))
    place = tl.make_block_ptr(p_out, (5, WIDTH), (WIDTH, 1), (row, 1), (2, 2), (1, 0))
    tl.store(place, tl.trans(values).to(tl.int32), boundary_check=(0,))


@triton.jit
def both_bounds(p_in, p_out, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(p_out + row * WIDTH + columns, 1, row > 0 and columns >= row and (columns < 5 or columns == 7))


@triton.jit
def unknown_operation(p_in, p_out, WIDTH: tl.constexpr):
    tl.store(p_out + 1 + tl.program_id(0), tl.load(p_out + 1 + tl.program_id(0)) + 1)
    tl.atomic_max(p_out, tl.program_id(0) + 1)


@triton.jit
def long_rows(p_in, p_out, skipped_bytes, length, WIDTH: tl.constexpr):
    p_words = (p_in + skipped_bytes).to(tl.pointer_type(tl.int32))
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(p_out + places, tl.load(p_words + places, places < length, other=-1))


def buffers():
    values = torch.randint(-50, 50, (ROWS, WIDTH), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    return values, torch.zeros_like(values)


@pytest.mark.parametrize(
    "kernel",
    [
        masked_gather,
        branch_after_a_store,
        unequal_trips,
        negative_division,
        reductions,
        two_dimensions,
        random_numbers,
        counts,
        product_of_blocks,
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_it_leaves_the_interpreters_bytes(kernel):
    ours, upstream = buffers(), buffers()
    grid.run_at_once(kernel, (ROWS,), ours, {"WIDTH": WIDTH})
    kernel[(ROWS,)](*upstream, WIDTH=WIDTH)
    assert ours[1].tolist() == upstream[1].tolist() and ours[1].any()


@pytest.mark.parametrize(("skipped_bytes", "length"), [(0, 2048), (4, 1500), (1, 2048)])
def test_long_rows_are_read_whole_in_part_and_from_an_odd_address(skipped_bytes, length):
    data = torch.randint(256, (8200,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    out = torch.zeros(2048, dtype=torch.int32)
    grid.run_at_once(long_rows, (2,), (data, out, skipped_bytes, length), {"WIDTH": 1024})
    words = data[skipped_bytes:][: 4 * length].clone().view(torch.int32)
    assert out.tolist() == words.tolist() + [-1] * (2048 - length)


def test_and_and_or_act_on_each_lane_as_when_compiled_which_the_interpreter_gets_wrong():
    values, out = buffers()
    grid.run_at_once(both_bounds, (ROWS,), (values, out), {"WIDTH": WIDTH})
    assert (out[0].tolist(), out[3].tolist()) == ([0] * WIDTH, [0, 0, 0, 1, 1, 0, 0, 1])


def test_a_kernel_that_needs_more_is_undone_and_interpreted():
    values, out = buffers()
    grid.run_kernel(unknown_operation, (ROWS,), (values, out), {"WIDTH": WIDTH})
    assert out[0].tolist() == [5, 1, 1, 1, 1, 1, 0, 0]


def test_a_width_that_triton_refuses_is_refused_in_its_words(monkeypatch):
    monkeypatch.setattr(grid, "_interpreted", set())
    with pytest.raises(Exception, match="arange's range must be a power of 2"):
        grid.run_kernel(reductions, (ROWS,), buffers(), {"WIDTH": WIDTH - 1})


def test_a_kernel_that_counts_as_running_keeps_its_arguments():
    values, out = buffers()
    written, kept = grid.run_kernel(reductions, (ROWS,), (values, out), {"WIDTH": WIDTH}), weakref.ref(out)
    del out
    assert kept() is not None and written()


def test_a_store_past_an_argument_is_a_finding():
    values, out = buffers()
    with pytest.raises(TargetFault, match="reductions writes byte 156 of its argument p_out, which has 128 bytes"):
        grid.run_kernel(reductions, (ROWS,), (values, out[:4]), {"WIDTH": WIDTH})
