"""The witness over paged memory. Like layers are computed in one operation, since dispatch is most of the cost."""

import numpy as np
import torch
from torch import Tensor, int32

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, Step
from hybridcheck_kernels.witness import mix
from hybridcheck_reference.config import Layout
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import witness_weights


def prefix_sums(tokens: Tensor, start: int, token_scale: Tensor, ordinal_scale: Tensor) -> Tensor:
    """[token, 1]: what the new tokens add to the sum that the last cached row carries."""
    ordinal = torch.arange(start + 1, start + 1 + len(tokens), dtype=int32, device=tokens.device)
    return mix(ordinal.mul_(ordinal_scale).addcmul_(tokens.int(), token_scale)).cumsum(0, dtype=int32).unsqueeze(1)


def sample(output: Tensor, recurrent: tuple[Tensor, Tensor] | None = None) -> Output:
    words = mix(output)
    return Output(words.unsqueeze(1), [(word & 0xFFFFFFFF) % VOCAB_SIZE for word in words.tolist()], recurrent)


class PagedWitness:
    def __init__(self, layout: Layout, hardware: Hardware) -> None:
        self.hardware = hardware
        w = {
            name: torch.tensor(v.view(np.int32), device=hardware.device) for name, v in witness_weights(layout).items()
        }
        self._input_scales = tuple(w["input_scale"])
        self._read_scale = w["read_scale"]
        self._taps = w["tap_scale"].permute(1, 2, 0)[:, None].contiguous()  # [layer, 1, word, column]
        # Each is (bias, scale), as [layer, 1, word].
        self._kv, self._conv, self._ssm = (
            (w[f"{name}_bias"][:, None], w[f"{name}_scale"][:, None]) for name in ("kv", "conv", "ssm")
        )

    def forward(self, step: Step) -> Output:
        end, count = len(step.slots), len(step.tokens)
        start, last = end - count, slice(-step.num_candidates, None)
        prefix = prefix_sums(step.tokens, start, *self._input_scales)
        if start:
            prefix += step.kv[0, :, 0].index_select(0, step.slots[start - 1 : start])

        step.kv.index_copy_(1, step.slots[start:], torch.addcmul(*self._kv, prefix))
        output = self.hardware.ops.paged_read(step.kv, step.slots, self._read_scale).cumsum(0, dtype=int32)[last]

        recurrent = None
        if step.recurrent:
            recurrent = self._linear_layers(prefix, *step.recurrent, last)
            output += mix(recurrent[1] + self._ssm[0]).sum((0, 2), dtype=int32)
        return sample(output, recurrent)

    def _linear_layers(self, prefix: Tensor, window: Tensor, ssm: Tensor, last: slice) -> tuple[Tensor, Tensor]:
        columns = torch.cat([window, torch.addcmul(*self._conv, prefix)], dim=1)
        convolved = mix(columns).unfold(1, self._taps.shape[-1], 1).mul(self._taps).sum((2, 3), dtype=int32)
        gain = mix(convolved).cumsum(1, dtype=int32)[:, last, None]
        return columns, torch.addcmul(ssm.unsqueeze(1), gain, self._ssm[1])
