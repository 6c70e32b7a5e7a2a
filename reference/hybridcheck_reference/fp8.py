"""DeepSeek-V4's two storage formats: what a value reads back as, and what stored words stand for.

A KV row is e4m3 bytes, then the rotary values in bfloat16, then a biased exponent byte for each block of e4m3 bytes.
An indexer key is e4m3 bytes, then one float32 scale. Both are little-endian.
"""

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.model import Array
from hybridcheck_reference.weights.deepseek_v4 import V4Shape

E4M3_MAX = 448.0
ROW_FLOOR = 1e-8  # the floors give a block of zeros a scale
KEY_FLOOR = 1e-4
EXPONENT_BIAS = 127


def round_e4m3(x: Array) -> Array:
    """Saturates, because the format has no infinity."""
    return _round(np.clip(x, -E4M3_MAX, E4M3_MAX), fraction_bits=3, min_exponent=-6)


def round_bf16(x: Array) -> Array:
    """For values within bfloat16's range."""
    return _round(x, fraction_bits=7, min_exponent=-126)


def _round(x: Array, fraction_bits: int, min_exponent: int) -> Array:
    """To nearest, ties to even, as float64. Below `min_exponent` the spacing stops shrinking."""
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, min_exponent) - fraction_bits)
    return np.asarray(np.rint(x / step) * step)


def round_rows(rows: Array, shape: V4Shape) -> Array:
    """KV rows [row, lane] as they read back."""
    plain, rotary = np.split(rows.astype(np.float32).astype(np.float64), [shape.fp8_dim], axis=1)
    blocks = plain.reshape(-1, shape.fp8_block)
    # The least power of two that brings a block into range. A logarithm could round to the wrong side of one.
    fraction, exponent = np.frexp(np.maximum(np.abs(blocks).max(1, keepdims=True), ROW_FLOOR))
    top_fraction, top_exponent = np.frexp(E4M3_MAX)
    scale = np.ldexp(1.0, exponent - top_exponent + (fraction > top_fraction))
    return np.concatenate([(round_e4m3(blocks / scale) * scale).reshape(plain.shape), round_bf16(rotary)], axis=1)


def round_keys(keys: Array) -> Array:
    """Indexer keys [row, lane] as they read back. The scale is no power of two, so dividing in float32 matters."""
    keys = keys.astype(np.float32)
    scale = np.maximum(np.abs(keys).max(1, keepdims=True), np.float32(KEY_FLOOR)) / np.float32(E4M3_MAX)
    return np.asarray(round_e4m3(keys / scale) * scale.astype(np.float64))


def decode_e4m3(stored: NDArray[np.uint8]) -> Array:
    bits = stored.astype(np.int32)
    exponent, fraction = (bits >> 3) & 15, bits & 7
    size = np.ldexp((exponent > 0) + fraction / 8, np.maximum(exponent, 1) - 7)
    return np.where(bits & 0x7F == 0x7F, np.nan, np.where(bits & 0x80, -size, size))


def decode_rows(words: NDArray[np.int32], shape: V4Shape) -> Array:
    plain, rotary, scales = np.split(_view(words, "u1"), [shape.fp8_dim, shape.fp8_dim + 2 * shape.rotary_dim], axis=-1)
    exponents = scales[..., : shape.fp8_dim // shape.fp8_block].astype(np.int32) - EXPONENT_BIAS
    scaled = np.ldexp(decode_e4m3(plain), exponents.repeat(shape.fp8_block, axis=-1))
    widened = (_view(rotary, "<u2").astype(np.uint32) << 16).view(np.float32)  # the upper half of a float32
    with np.errstate(invalid="ignore"):  # a damaged row may hold a signalling NaN
        return np.concatenate([scaled, widened.astype(np.float64)], axis=-1)


def decode_keys(words: NDArray[np.int32]) -> Array:
    with np.errstate(invalid="ignore"):  # a damaged scale may be infinite or a signalling NaN
        return np.asarray(decode_e4m3(_view(words[..., :-1], "u1")) * _view(words[..., -1:], "<f4"))


def _view(x: Array, dtype: str) -> Array:
    return np.ascontiguousarray(x).view(dtype)
