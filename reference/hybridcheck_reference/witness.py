"""The witness: an integer model with the dataflow of a hybrid one, in which nothing decays and nothing rounds.

All arithmetic wraps at 32 bits. Each read goes through a bijection before it is summed, so one wrong bit in any cell
that a position reads always changes that position's output word.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Compressed, Config
from hybridcheck_reference.model import Array, Model, Pass
from hybridcheck_reference.weights import VOCAB_SIZE, Words
from hybridcheck_reference.weights.witness import v4_witness_weights, witness_layout, witness_weights


def mix(x: Words) -> Words:
    x = x * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x735A2D97)
    return x ^ (x >> np.uint32(15))


def total(x: Words, axis: int | tuple[int, ...]) -> Words:
    return np.asarray(x.sum(axis, dtype=np.uint32))


def running_total(x: Words) -> Words:
    return x.cumsum(0, dtype=np.uint32)


def ordinals(count: int) -> Words:
    return np.arange(1, count + 1, dtype=np.uint32)[:, None, None]


def after_zeros(x: Words, num_rows: int) -> Words:
    return np.concatenate([np.zeros((num_rows, *x.shape[1:]), np.uint32), x])


class IntegerModel(Model):
    def logits(self, final: Array) -> Array:
        return final[:, None, None]

    def pick(self, logits: Array) -> list[int]:
        return [word % VOCAB_SIZE for word in logits.ravel().tolist()]

    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        return words.view(np.uint32)

    def _prefix_sums(self, tokens: NDArray[np.int64]) -> Words:
        """[token, 1, 1]: a word that depends on every token so far and on its place."""
        token_scale, ordinal_scale = self.weights["input_scale"]
        inputs = tokens.astype(np.uint32) * token_scale + ordinals(len(tokens))[:, 0, 0] * ordinal_scale
        return running_total(mix(inputs))[:, None, None]


class Witness(IntegerModel):
    def __init__(self, config: Config) -> None:
        self.layout = witness_layout(config)
        self.weights = witness_weights(self.layout)
        self.bounds = {}

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        w, count = self.weights, len(tokens)
        prefix, ordinal = self._prefix_sums(tokens), ordinals(count)

        # Full attention: a sum over all rows so far, which also depends on where each row was found.
        kv = prefix * w["kv_scale"] + w["kv_bias"]
        output = running_total(total(mix(kv + ordinal * w["read_scale"]), (1, 2)))
        components = {"kv": kv}

        # A sliding window: the same sum over rows of its own, less those that have left it.
        if size := self.layout.sliding_window:
            window = components["window"] = prefix * w["window_scale"] + w["window_bias"]
            so_far = running_total(total(mix(window + ordinal * w["window_read_scale"]), (1, 2)))
            output = output + so_far - after_zeros(so_far, min(size, count))[:count]

        # Linear attention: a convolution over the last few columns feeds a state that only ever adds.
        if self.layout.linear_layers:
            conv = after_zeros(prefix * w["conv_scale"] + w["conv_bias"], self.layout.conv_columns)
            mixed = mix(conv)
            convolved = total(reduce(np.add, (mixed[i : i + count] * tap for i, tap in enumerate(w["tap_scale"]))), 2)
            ssm = running_total(mix(convolved))[:, :, None] * w["ssm_scale"]
            output = output + total(mix(ssm + w["ssm_bias"]), (1, 2))
            components |= {"conv": conv, "ssm": after_zeros(ssm, 1)}

        return Pass(count, components, mix(output))


class V4Witness(IntegerModel):
    def __init__(self, config: Compressed) -> None:
        fine, coarse = config.compress_ratios
        self.window, self.ratios = config.sliding_window, {"c4": fine, "key": fine, "c128": coarse}
        self.weights = v4_witness_weights()
        self.bounds = {}

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        count, prefix = len(tokens), self._prefix_sums(tokens)
        cells = {"window": self._project("window", prefix)}
        so_far = running_total(total(self._read("window", cells), (1, 2)))
        output = so_far - after_zeros(so_far, self.window)[:count]

        for name, ratio in self.ratios.items():
            ring, num_entries = f"{name}_ring", count // ratio
            cells[ring] = self._project(ring, prefix)
            raw = self._read(ring, cells)[: num_entries * ratio]
            groups = total(raw.reshape(num_entries, ratio, *raw.shape[1:]), 1)
            if name != "c128":  # an entry pools the A halves of the group before with the B halves of its own
                a, b = np.split(groups, 2, axis=2)
                groups = after_zeros(a, 1)[:num_entries] + b
            cells[name] = self._project(name, mix(total(groups, 2))[:, :, None])
            # The indexer could choose any entry, so all that are complete are read.
            visible = after_zeros(running_total(total(self._read(name, cells), (1, 2))), 1)
            output = output + visible[np.arange(1, count + 1) // ratio]
        return Pass(count, cells, mix(output), self.ratios)

    def _project(self, name: str, x: Words) -> Words:
        return np.asarray(x * self.weights[f"{name}_scale"] + self.weights[f"{name}_bias"])

    def _read(self, name: str, cells: dict[str, Words]) -> Words:
        return mix(cells[name] + ordinals(len(cells[name])) * self.weights[f"{name}_read"])
