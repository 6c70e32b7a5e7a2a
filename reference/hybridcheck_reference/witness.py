"""The witness: an integer model with the dataflow of a hybrid one, in which nothing decays and nothing rounds.

All arithmetic wraps at 32 bits. Each read goes through a bijection before it is summed, so one wrong bit in any cell
that a position reads always changes that position's output word.
"""

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Config
from hybridcheck_reference.model import Array, Model, Pass
from hybridcheck_reference.weights import VOCAB_SIZE, Words
from hybridcheck_reference.weights.witness import witness_layout, witness_weights


def mix(x: Words) -> Words:
    x = x * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x735A2D97)
    return x ^ (x >> np.uint32(15))


def total(x: Words, axis: int | tuple[int, ...]) -> Words:
    return np.asarray(x.sum(axis, dtype=np.uint32))


def running_total(x: Words) -> Words:
    return x.cumsum(0, dtype=np.uint32)


def after_zeros(x: Words, num_rows: int) -> Words:
    return np.concatenate([np.zeros((num_rows, *x.shape[1:]), np.uint32), x])


class Witness(Model):
    def __init__(self, config: Config) -> None:
        self.layout = witness_layout(config)
        self.weights = witness_weights(self.layout)
        self.bounds = {}

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        w, count = self.weights, len(tokens)
        ordinal = np.arange(1, count + 1, dtype=np.uint32)
        prefix = running_total(mix(tokens.astype(np.uint32) * w["input_scale"][0] + ordinal * w["input_scale"][1]))
        prefix, ordinal = prefix[:, None, None], ordinal[:, None, None]

        # Full attention: a sum over all rows so far, which also depends on where each row was found.
        kv = prefix * w["kv_scale"] + w["kv_bias"]
        output = running_total(total(mix(kv + ordinal * w["read_scale"]), (1, 2)))
        components = {"kv": kv}

        # Linear attention: a convolution over the last few columns feeds a state that only ever adds.
        if self.layout.linear_layers:
            conv = after_zeros(prefix * w["conv_scale"] + w["conv_bias"], self.layout.conv_columns)
            mixed = mix(conv)
            convolved = total(np.stack([mixed[i : i + count] * tap for i, tap in enumerate(w["tap_scale"])]), (0, 3))
            ssm = running_total(mix(convolved))[:, :, None] * w["ssm_scale"]
            output = output + total(mix(ssm + w["ssm_bias"]), (1, 2))
            components |= {"conv": conv, "ssm": after_zeros(ssm, 1)}

        return Pass(count, components, mix(output))

    def logits(self, final: Array) -> Array:
        return final[:, None, None]

    def pick(self, logits: Array) -> list[int]:
        return [word % VOCAB_SIZE for word in logits.ravel().tolist()]

    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        return words.view(np.uint32)
