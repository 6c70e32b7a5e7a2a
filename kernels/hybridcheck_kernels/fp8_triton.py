"""The kernels for `fp8`, one program to a row.

They round on the bits, because the interpreter's casts to e4m3 and bf16 round differently from a GPU's.
"""

import triton
import triton.language as tl
from torch import Tensor, float64, uint8

from hybridcheck_kernels.fp8 import BLOCK_FLOOR, KEY_FLOOR, Format


@triton.jit
def round_off(bits: tl.tensor, NUM_BITS: tl.constexpr) -> tl.tensor:
    """Drops the low bits, to nearest even."""
    return (bits + ((1 << (NUM_BITS - 1)) - 1) + ((bits >> NUM_BITS) & 1)) >> NUM_BITS


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(x), 448.0)
    normal = round_off(size.to(tl.int32, bitcast=True), 20) - (120 << 3)
    # At 2^14 a float32's last bit is worth 2^-9, the spacing of e4m3's subnormals, so the addition rounds to them.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return tl.where(size < 0.015625, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    code = byte & 0x7F
    bits = tl.where(code == 0x7F, 0x7FC00000, (code + (120 << 3)) << 20)
    size = tl.where(code < 8, code.to(tl.float32) * 0.001953125, bits.to(tl.float32, bitcast=True))
    return size * (1 - 2 * (byte >> 7))


@triton.jit
def convert_row(
    p_data: tl.tensor,
    p_scales: tl.tensor,
    p_pages: tl.tensor,
    p_offsets: tl.tensor,
    p_values: tl.tensor,
    page_bytes: tl.int64,
    DATA_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    FP8_DIMS: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
    FLOOR: tl.constexpr,
    IS_KEY: tl.constexpr,
    TO_POOL: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
) -> None:
    i_row = tl.program_id(0).to(tl.int64)
    page, offset = tl.load(p_pages + i_row) * page_bytes, tl.load(p_offsets + i_row)
    p_data += page + offset * DATA_BYTES
    p_scales += page + offset * SCALE_BYTES
    p_values += i_row * (FP8_DIMS + ROTARY_DIMS)
    p_rotary = (p_data + FP8_DIMS).to(tl.pointer_type(tl.int16))
    p_key_scale = p_scales.to(tl.pointer_type(tl.float32))

    i_block, i_rotary = tl.arange(0, BLOCKS)[:, None], tl.arange(0, BLOCK_ROTARY)
    i_dim = i_block * BLOCK_DIMS + tl.arange(0, BLOCK_DIMS)[None, :]
    in_dims, in_blocks, in_rotary = i_dim < FP8_DIMS, i_block * BLOCK_DIMS < FP8_DIMS, i_rotary < ROTARY_DIMS

    if TO_POOL:
        x = tl.load(p_values + i_dim, mask=in_dims, other=0.0)
        largest = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True), FLOOR)
        if IS_KEY:
            scale = tl.div_rn(largest, 448.0)
            tl.store(p_key_scale + i_block, scale)
        else:
            bits = largest.to(tl.int32, bitcast=True)
            biased = (bits >> 23) - 8 + ((bits & 0x7FFFFF) > 0x600000).to(tl.int32)  # 448 is 1.75 * 2^8
            scale = (biased << 23).to(tl.float32, bitcast=True)
            tl.store(p_scales + i_block, tl.where(in_blocks, biased, 0).to(tl.uint8), mask=i_block < SCALE_BYTES)
        tl.store(p_data + i_dim, to_e4m3(tl.div_rn(x, scale)).to(tl.uint8), mask=in_dims)
        rotary = tl.load(p_values + FP8_DIMS + i_rotary, mask=in_rotary, other=0.0).to(tl.int32, bitcast=True)
        tl.store(p_rotary + i_rotary, round_off(rotary, 16).to(tl.int16), mask=in_rotary)
    else:
        if IS_KEY:
            scale = tl.load(p_key_scale + i_block)
        else:
            biased = tl.load(p_scales + i_block, mask=in_blocks, other=0).to(tl.int32)
            scale = (biased << 23).to(tl.float32, bitcast=True)
        x = from_e4m3(tl.load(p_data + i_dim, mask=in_dims, other=0).to(tl.int32))
        tl.store(p_values + i_dim, x.to(tl.float64) * scale.to(tl.float64), mask=in_dims)
        rotary = tl.load(p_rotary + i_rotary, mask=in_rotary, other=0).to(tl.int32) << 16
        tl.store(p_values + FP8_DIMS + i_rotary, rotary.to(tl.float32, bitcast=True).to(tl.float64), mask=in_rotary)


def _launch(
    data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, form: Format, values: Tensor, *, to_pool: bool
) -> None:
    data, scales, is_key = data.view(uint8), scales.view(uint8), form.block_dims is None
    convert_row[(len(pages),)](
        data,
        scales,
        pages,
        offsets,
        values,
        data.stride(0),
        DATA_BYTES=data.shape[2],
        SCALE_BYTES=scales.shape[2],
        FP8_DIMS=form.fp8_dims,
        ROTARY_DIMS=form.rotary_dims,
        FLOOR=KEY_FLOOR if is_key else BLOCK_FLOOR,
        IS_KEY=is_key,
        TO_POOL=to_pool,
        BLOCKS=1 if is_key else triton.next_power_of_2(scales.shape[2]),
        BLOCK_DIMS=form.block_dims or triton.next_power_of_2(form.fp8_dims),
        BLOCK_ROTARY=triton.next_power_of_2(max(1, form.rotary_dims)),
    )


def store_fp8(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, form: Format, values: Tensor) -> None:
    _launch(data, scales, pages, offsets, form, values.contiguous(), to_pool=True)


def load_fp8(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, form: Format) -> Tensor:
    values = data.new_empty(len(pages), form.fp8_dims + form.rotary_dims, dtype=float64)
    _launch(data, scales, pages, offsets, form, values, to_pool=False)
    return values
