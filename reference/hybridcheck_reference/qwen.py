"""Qwen3.5 as its equations: one sequence, float64, from token 0."""

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Config
from hybridcheck_reference.model import Array, Model, Pass
from hybridcheck_reference.weights.qwen import qwen_shape, qwen_weights

# Worst-element bounds by the dtype of the SSM cache. docs/checks.md gives the measurements behind them.
BOUNDS = {"float32": 2e-4, "bfloat16": 0.25}

QUERIES_PER_BLOCK = 128  # keeps the score matrix small; the result does not depend on it


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))


class Qwen(Model):
    def __init__(self, config: Config) -> None:
        self.shape = qwen_shape(config)
        self.weights = {name: value.astype(np.float64) for name, value in qwen_weights(self.shape).items()}
        self.bounds = dict.fromkeys(("kv", "conv", "ssm", "logits"), BOUNDS[config.ssm_dtype])
        self.ssm_dtype = config.ssm_dtype

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        layers: dict[str, list[Array]] = {}
        x = self.weights["model.embed_tokens.weight"][tokens]
        for index, layer_type in enumerate(self.shape.layer_types):
            layer = f"model.layers.{index}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            if layer_type == "full_attention":
                mixed, cells = self._attention(normed, f"{layer}.self_attn")
            else:
                mixed, cells = self._gated_delta_net(normed, f"{layer}.linear_attn")
            for component, rows in cells.items():
                layers.setdefault(component, []).append(rows.reshape(len(rows), -1).astype(np.float32))
            x = x + mixed
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = self._project(normed, f"{layer}.mlp.gate_proj"), self._project(normed, f"{layer}.mlp.up_proj")
            x = x + self._project(silu(gate) * up, f"{layer}.mlp.down_proj")
        components = {component: np.stack(rows, axis=1) for component, rows in layers.items()}
        return Pass(len(tokens), components, self._norm(x, "model.norm"))

    def logits(self, final: Array) -> Array:
        return self._project(final, "lm_head")[:, None]

    def pick(self, logits: Array) -> list[int]:
        return [int(row.argmax()) for row in logits]

    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        if component == "ssm" and self.ssm_dtype == "bfloat16":  # the upper half of a float32
            return (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return words.view(np.float32)

    def _attention(self, x: Array, name: str) -> tuple[Array, dict[str, Array]]:
        s, count = self.shape, len(x)
        query, gate = np.split(self._project(x, f"{name}.q_proj").reshape(count, s.heads, -1), 2, axis=-1)
        query = self._rotate(self._norm(query, f"{name}.q_norm"))
        key = self._project(x, f"{name}.k_proj").reshape(count, s.kv_heads, -1)
        key = self._rotate(self._norm(key, f"{name}.k_norm"))
        value = self._project(x, f"{name}.v_proj").reshape(count, s.kv_heads, -1)

        attended = np.empty_like(query)
        for head in range(s.heads):
            kv_head = head * s.kv_heads // s.heads
            for start in range(0, count, QUERIES_PER_BLOCK):
                end = min(count, start + QUERIES_PER_BLOCK)
                # Queries and keys are normalised, so scores are far too small to overflow.
                share = np.exp(query[start:end, head] / np.sqrt(s.head_dim) @ key[:end, kv_head].T)
                share[:, start:] = np.tril(share[:, start:])
                attended[start:end, head] = share @ value[:end, kv_head] / share.sum(-1, keepdims=True)
        output = self._project((attended * sigmoid(gate)).reshape(count, -1), f"{name}.o_proj")
        return output, {"kv": np.concatenate([key, value], axis=1)}

    def _gated_delta_net(self, x: Array, name: str) -> tuple[Array, dict[str, Array]]:
        s, w, count = self.shape, self.weights, len(x)
        columns = np.pad(self._project(x, f"{name}.in_proj_qkv"), [(s.conv_kernel - 1, 0), (0, 0)])
        taps = w[f"{name}.conv1d.weight"][:, 0].T
        convolved = silu(np.sum([columns[i : i + count] * tap for i, tap in enumerate(taps)], axis=0))
        query, key, value = np.split(convolved, [s.key_heads * s.key_dim, 2 * s.key_heads * s.key_dim], axis=-1)
        query, key = self._unit_heads(query) / np.sqrt(s.key_dim), self._unit_heads(key)
        value = value.reshape(count, s.value_heads, 1, s.value_dim)
        beta = sigmoid(self._project(x, f"{name}.in_proj_b"))[:, :, None, None]
        time_step = np.logaddexp(0, self._project(x, f"{name}.in_proj_a") + w[f"{name}.dt_bias"])
        decay = np.exp(-np.exp(w[f"{name}.A_log"]) * time_step)[:, :, None, None]

        # The delta rule: move what the state recalls for this key towards this value.
        states = np.zeros((count + 1, s.value_heads, s.key_dim, s.value_dim))
        for t in range(count):
            state = decay[t] * states[t]
            states[t + 1] = state + key[t].swapaxes(1, 2) * beta[t] * (value[t] - key[t] @ state)

        read = self._rms((query @ states[1:])[:, :, 0]) * w[f"{name}.norm.weight"]
        gated = read.reshape(count, -1) * silu(self._project(x, f"{name}.in_proj_z"))
        return self._project(gated, f"{name}.out_proj"), {"conv": columns, "ssm": states}

    def _unit_heads(self, x: Array) -> Array:
        """[token, value head, 1, key dim], each of length 1. Neighbouring value heads share a key head."""
        s = self.shape
        x = x.reshape(len(x), s.key_heads, 1, s.key_dim).repeat(s.value_heads // s.key_heads, axis=1)
        return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))

    def _rotate(self, x: Array) -> Array:
        """Dimensions i and i + half are one complex number, turned by an angle that grows with the position."""
        half = self.shape.rotary_dim // 2
        angle = np.arange(len(x))[:, None, None] * self.shape.rope_theta ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)

    def _rms(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + self.shape.eps))

    def _norm(self, x: Array, name: str) -> Array:
        return np.asarray(self._rms(x) * (1 + self.weights[f"{name}.weight"]))

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T)
