"""DeepSeek-V4's quantised rows, in one layer of a pool that is laid out as in `sidecars`.

A row's data is e4m3 values and then bf16 rotary values. Its scales are one power of two for each block, as a byte that
holds the exponent plus 127; or, for an indexer key, a single float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float32, int32, uint8
from torch.nn import functional

E4M3_MAX = 448.0
# The least that a block's largest magnitude counts as, so that zeros get a scale too.
BLOCK_FLOOR, KEY_FLOOR = 1e-8, 1e-4


class Format(NamedTuple):
    fp8_dims: int
    rotary_dims: int
    block_dims: int | None  # a power of two, or None for a key

    @property
    def num_blocks(self) -> int:
        return self.fp8_dims // (self.block_dims or self.fp8_dims)


def store_fp8(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, form: Format, values: Tensor) -> None:
    """Quantises `values`, [row, dim] in float32, to nearest even."""
    blocks = torch.unflatten(values[:, : form.fp8_dims], 1, (form.num_blocks, -1))
    largest = blocks.abs().amax(2)
    if form.block_dims:
        fraction, exponent = largest.clamp_min(BLOCK_FLOOR).frexp()  # a logarithm would round at the boundaries
        biased = exponent - 9 + (fraction > E4M3_MAX / 2**9) + 127
        scale = (biased << 23).view(float32)
        stored = functional.pad(biased.to(uint8), (0, 4 * scales.shape[2] - form.num_blocks))
    else:
        # By a tensor, because CUDA divides by a number through its reciprocal.
        stored = scale = largest.clamp_min(KEY_FLOOR) / largest.new_full((1,), E4M3_MAX)
    quantised = (blocks / scale[..., None]).clamp(-E4M3_MAX, E4M3_MAX).to(float8_e4m3fn).flatten(1)
    rotary = values[:, form.fp8_dims :].to(bfloat16)
    data[pages, offsets] = torch.cat([quantised.view(uint8), rotary.view(uint8)], dim=1).view(int32)
    scales[pages, offsets] = stored.view(int32)


def load_fp8(data: Tensor, scales: Tensor, pages: Tensor, offsets: Tensor, form: Format) -> Tensor:
    """[row, dim] in float64, in which a key's product with its scale is exact."""
    words, stored = data[pages, offsets], scales[pages, offsets]
    if form.block_dims:
        stored = stored.view(uint8)[:, : form.num_blocks].int() << 23
    scale = stored.view(float32).double().repeat_interleave(form.fp8_dims // form.num_blocks, dim=1)
    quantised = words.view(float8_e4m3fn)[:, : form.fp8_dims].double()
    return torch.cat([quantised * scale, words.view(bfloat16)[:, form.fp8_dims // 2 :].double()], dim=1)
