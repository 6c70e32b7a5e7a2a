"""The witness over paged memory. Like layers are computed in one operation, since dispatch is most of the cost."""

import numpy as np

from hybridcheck_engine.memory import Hardware
from hybridcheck_engine.models import Output, Rows, Step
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
        self._window_tokens = layout.sliding_window
        self._window = [w[f"window_{part}"][:, None] for part in ("bias", "scale", "read_scale") if self._window_tokens]

    def forward(self, step: Step) -> Output:
        tokens, slots, kv = map(self.hardware.words, (step.tokens, step.slots, step.kv))
        start, count = len(slots) - len(tokens), len(tokens) - step.num_padding
        last = slice(count - step.num_candidates, count)

        prefix = prefix_sums(tokens, start, self._input_scales)
        if start:
            prefix += kv[0, :, 0][slots[start - 1 : start]]

        kv[:, slots[start:]] = self._kv[0] + self._kv[1] * prefix
        output = self.hardware.ops.paged_read(kv, slots, self._read_scale).cumsum(0, dtype=kv.dtype)[start:][last]
        if step.window:
            output = output + self._window_layers(prefix[:count], start, step.window, step.num_candidates)
        if not step.recurrent:
            return sample(output)
        window, ssm = map(self.hardware.words, step.recurrent)
        columns, states = self._linear_layers(prefix, window, ssm, last)
        recurrent = columns[:, : window.shape[1] + count], states
        return sample(output + mix(states + self._ssm[0]).sum((0, 2), dtype=kv.dtype), recurrent)

    def _window_layers(self, prefix: Words, start: int, rows: Rows, num_candidates: int) -> Words:
        bias, scale, read_scale = self._window
        rows.write_words("window", start, bias + scale * prefix)
        end = start + len(prefix)
        stops = range(end - num_candidates + 1, end + 1)
        first = max(0, stops[0] - self._window_tokens)
        read = mix(rows.read_words("window", first, end) + ordinals(first, end, prefix) * read_scale)
        visible = (read[:, : stop - first][:, -self._window_tokens :].reshape(1, -1) for stop in stops)
        return namespace(read).concatenate([words.sum(1, dtype=read.dtype) for words in visible])

    def _linear_layers(self, prefix: Words, window: Words, ssm: Words, last: slice) -> tuple[Words, Words]:
        columns = namespace(window).concatenate([window, self._conv[0] + self._conv[1] * prefix], 1)
        mixed, count = mix(columns), len(prefix)
        convolved = mixed[:, :count] * self._taps[0]
        for offset, tap in enumerate(self._taps[1:], 1):
            convolved += mixed[:, offset : offset + count] * tap
        gain = mix(convolved.sum(2, dtype=ssm.dtype)).cumsum(1, dtype=ssm.dtype)[:, last, None]
        return columns, ssm[:, None] + gain * self._ssm[1]
