"""Multi-head latent attention (DeepSeek-V3) as its equations: one sequence, float64, from token 0."""

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.model import Array, Model, Pass
from hybridcheck_reference.qwen import QUERIES_PER_BLOCK, silu
from hybridcheck_reference.weights.mla import MlaShape, mla_weights


class Mla(Model):
    def __init__(self) -> None:
        self.shape = MlaShape()
        self.weights = {name: value.astype(np.float64) for name, value in mla_weights(self.shape).items()}
        self.bounds = dict.fromkeys(("kv", "logits"), 2e-4)

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        layers: list[Array] = []
        x = self.weights["model.embed_tokens.weight"][tokens]
        for index in range(self.shape.layers):
            layer = f"model.layers.{index}"
            mixed, rows = self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            layers.append(rows.astype(np.float32))
            x = x + mixed
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = self._project(normed, f"{layer}.mlp.gate_proj"), self._project(normed, f"{layer}.mlp.up_proj")
            x = x + self._project(silu(gate) * up, f"{layer}.mlp.down_proj")
        return Pass(len(tokens), {"kv": np.stack(layers, axis=1)}, self._norm(x, "model.norm"))

    def logits(self, final: Array) -> Array:
        return self._project(final, "lm_head")[:, None]

    def pick(self, logits: Array) -> list[int]:
        return [int(row.argmax()) for row in logits]

    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        return words.view(np.float32)

    def _attention(self, x: Array, name: str) -> tuple[Array, Array]:
        s, count = self.shape, len(x)
        query_latent = self._norm(self._project(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
        query = self._project(query_latent, f"{name}.q_b_proj").reshape(count, s.heads, -1)
        latent, rotary_key = np.split(self._project(x, f"{name}.kv_a_proj_with_mqa"), [s.latent_dim], axis=-1)
        latent, rotary_key = self._norm(latent, f"{name}.kv_a_layernorm"), self._rotate(rotary_key)
        # Servers fold kv_b_proj into the query and the output. Expanding instead checks that algebra too.
        expanded = self._project(latent, f"{name}.kv_b_proj").reshape(count, s.heads, -1)
        plain_key, value = np.split(expanded, [s.plain_dim], axis=-1)

        attended = np.empty_like(value)
        for head in range(s.heads):
            plain_query, rotary_query = np.split(query[:, head], [s.plain_dim], axis=-1)
            scaled = np.hstack([plain_query, self._rotate(rotary_query)]) / np.sqrt(s.plain_dim + s.rotary_dim)
            key = np.hstack([plain_key[:, head], rotary_key])
            for start in range(0, count, QUERIES_PER_BLOCK):
                end = min(count, start + QUERIES_PER_BLOCK)
                # Queries and keys are projections of normalised vectors, so scores are far too small to overflow.
                share = np.exp(scaled[start:end] @ key[:end].T)
                share[:, start:] = np.tril(share[:, start:])
                attended[start:end, head] = share @ value[:end, head] / share.sum(-1, keepdims=True)
        return self._project(attended.reshape(count, -1), f"{name}.o_proj"), np.hstack([latent, rotary_key])

    def _rotate(self, x: Array) -> Array:
        """Dimensions 2i and 2i + 1 are one complex number, turned by an angle that grows with the position."""
        half = self.shape.rotary_dim // 2
        angle = np.arange(len(x))[:, None] * self.shape.rope_theta ** (-np.arange(half) / half)
        turned = (x[:, 0::2] + 1j * x[:, 1::2]) * np.exp(1j * angle)
        return np.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)

    def _norm(self, x: Array, name: str) -> Array:
        unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.shape.eps)
        return np.asarray(unit * self.weights[f"{name}.weight"])

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T)
