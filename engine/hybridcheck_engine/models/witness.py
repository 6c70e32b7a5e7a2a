"""The witness over paged memory. Like layers are computed in one operation, since dispatch is most of the cost."""

import numpy as np

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, Step
from hybridcheck_kernels.witness import Words, mix, namespace, ordinals
from hybridcheck_reference.config import Layout
from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.witness import witness_weights


def prefix_sums(tokens: Words, start: int, scales: Words) -> Words:
    """[token, 1]: what the new tokens add to the sum that the last cached row carries."""
    words = namespace(tokens).asarray(tokens[:, None], dtype=scales.dtype)
    return mix(words * scales[:1] + ordinals(start, start + len(tokens), scales) * scales[1:]).cumsum(
        0, dtype=scales.dtype
    )


def sample(output: Words, recurrent: tuple[Words, Words] | None = None) -> Output:
    words = mix(output)
    tokens = [(word & 0xFFFFFFFF) % VOCAB_SIZE for word in words.tolist()]
    return Output(words[:, None], tokens, recurrent)


class PagedWitness:
    def __init__(self, layout: Layout, hardware: Hardware) -> None:
        self.hardware = hardware
        w = {name: hardware.constant(words.view(np.int32)) for name, words in witness_weights(layout).items()}
        self._input_scales, self._read_scale = w["input_scale"], w["read_scale"]
        self._taps = list(w["tap_scale"][:, :, None])  # each [layer, 1, word]
        # Each is (bias, scale), as [layer, 1, word].
        self._kv, self._conv, self._ssm = (
            (w[f"{name}_bias"][:, None], w[f"{name}_scale"][:, None]) for name in ("kv", "conv", "ssm")
        )

    def forward(self, step: Step) -> Output:
        tokens, slots, kv = map(self.hardware.words, (step.tokens, step.slots, step.kv))
        start, last = len(slots) - len(tokens), slice(-step.num_candidates, None)

        prefix = prefix_sums(tokens, start, self._input_scales)
        if start:
            prefix += kv[0, :, 0][slots[start - 1 : start]]

        kv[:, slots[start:]] = self._kv[0] + self._kv[1] * prefix
        output = self.hardware.ops.paged_read(kv, slots, self._read_scale).cumsum(0, dtype=kv.dtype)[last]
        if not step.recurrent:
            return sample(output)
        window, ssm = map(self.hardware.words, step.recurrent)
        columns, states = self._linear_layers(prefix, window, ssm, last)
        return sample(output + mix(states + self._ssm[0]).sum((0, 2), dtype=kv.dtype), (columns, states))

    def _linear_layers(self, prefix: Words, window: Words, ssm: Words, last: slice) -> tuple[Words, Words]:
        columns = namespace(window).concatenate([window, self._conv[0] + self._conv[1] * prefix], 1)
        mixed, count = mix(columns), len(prefix)
        convolved = mixed[:, :count] * self._taps[0]
        for offset, tap in enumerate(self._taps[1:], 1):
            convolved += mixed[:, offset : offset + count] * tap
        gain = mix(convolved.sum(2, dtype=ssm.dtype)).cumsum(1, dtype=ssm.dtype)[:, last, None]
        return columns, ssm[:, None] + gain * self._ssm[1]
