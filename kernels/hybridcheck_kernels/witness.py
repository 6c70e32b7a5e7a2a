"""The witness's paged read: its stand-in for attention."""

import torch
from torch import Tensor

# Tensors, because torch takes twice as long to dispatch an operation on a Python number.
_FIRST, _SECOND, _SHIFT, _LOW_BITS = torch.tensor([0x21F0AAAD, 0x735A2D97, 15, (1 << 17) - 1], dtype=torch.int32)


def mix(x: Tensor) -> Tensor:
    """A bijection on 32-bit words. torch shifts the sign in, so the mask makes the shift a logical one."""
    for multiplier in (_FIRST, _SECOND):
        x = x.mul(multiplier)
        x.bitwise_xor_(x.bitwise_right_shift(_SHIFT).bitwise_and_(_LOW_BITS))
    return x


def paged_read(kv: Tensor, slots: Tensor, scale: Tensor) -> Tensor:
    """One word per position: the wrapping sum of mix(kv[layer, slots[i], word] + (i + 1) * scale[layer, word])."""
    ordinal = torch.arange(1, len(slots) + 1, dtype=torch.int32, device=kv.device)
    rows = kv.index_select(1, slots).addcmul_(ordinal.unsqueeze(1), scale.unsqueeze(1))
    return mix(rows).sum((0, 2), dtype=torch.int32)
