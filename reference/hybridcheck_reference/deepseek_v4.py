"""DeepSeek-V4 as its equations: one sequence, float64, from token 0."""

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference import fp8
from hybridcheck_reference.config import DeepseekV4Config
from hybridcheck_reference.model import Array, Model, Pass
from hybridcheck_reference.qwen import sigmoid, silu
from hybridcheck_reference.weights.deepseek_v4 import v4_layout, v4_shape, v4_weights

BOUND = 1e-8  # FP8 rounding and top-k are discontinuous, so both sides run in float64 and must choose alike
QUERIES_PER_BLOCK = 32  # keeps the score matrices small; the result does not depend on it


def softmax(x: Array, axis: int) -> Array:
    share = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(share / share.sum(axis, keepdims=True))


def best(scores: Array, count: int) -> Array:
    """A mask of each row's `count` highest scores. Among equals the lowest index wins.

    The indexer needs that rule: its ReLU makes some scores exactly 0.
    """
    chosen = np.zeros(scores.shape, dtype=bool)
    left, rows = scores.copy(), np.arange(len(scores))
    for _ in range(min(count, scores.shape[1])):
        first_highest = left.argmax(1)
        chosen[rows, first_highest], left[rows, first_highest] = True, -np.inf
    return chosen


def hadamard(x: Array) -> Array:
    """Sylvester's rotation. It keeps dot products, and spreads an outlier over the lanes that share a scale."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < x.shape[-1]:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(x @ matrix / np.sqrt(len(matrix)))


def rotate(x: Array, angles: Array) -> Array:
    """Each neighbouring pair of the last dimensions is one complex number, turned by its angle."""
    plain, rotary = np.split(x, [-2 * angles.shape[-1]], axis=-1)
    turned = np.ascontiguousarray(rotary).view(np.complex128) * np.exp(1j * angles)
    return np.concatenate([plain, turned.view(np.float64)], axis=-1)


class DeepseekV4(Model):
    def __init__(self, config: DeepseekV4Config, quantise: bool = True) -> None:
        self.shape = v4_shape(config)
        self.weights = {name: value.astype(np.float64) for name, value in v4_weights(self.shape).items()}
        self.bounds = dict.fromkeys((*v4_layout(self.shape), "logits"), BOUND)
        self.quantise = quantise

    def run(self, tokens: NDArray[np.int64]) -> Pass:
        s, w = self.shape, self.weights
        layers: dict[str, list[Array]] = {}
        streams = w["model.embed_tokens.weight"][tokens, None].repeat(s.streams, axis=1)  # [token, stream, hidden]
        for index, ratio in enumerate(s.ratios):
            layer = f"model.layers.{index}"
            x, write, kept = self._hyper_connection(streams, f"{layer}.attn_hc")
            mixed, cells = self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", ratio)
            streams = kept + write * mixed[:, None]
            for component, rows in cells.items():
                layers.setdefault(component, []).append(rows)
            x, write, kept = self._hyper_connection(streams, f"{layer}.ffn_hc")
            mixed = self._experts(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
            streams = kept + write * mixed[:, None]
        read = self._rms(streams.reshape(len(tokens), -1)) @ w["model.hc_head.hc_fn"].T
        x = self._collapse(streams, read * w["model.hc_head.hc_scale"] + w["model.hc_head.hc_base"])
        components = {component: np.stack(rows, axis=1) for component, rows in layers.items()}
        strides = {"c4": s.c4_ratio, "key": s.c4_ratio, "c128": s.c128_ratio}
        return Pass(len(tokens), components, self._norm(x, "model.norm"), strides)

    def logits(self, final: Array) -> Array:
        return self._project(final, "lm_head")[:, None]

    def pick(self, logits: Array) -> list[int]:
        return [int(row.argmax()) for row in logits]

    def decode(self, component: str, words: NDArray[np.int32]) -> Array:
        if component in ("window", "c4", "c128"):
            return fp8.decode_rows(words, self.shape)
        if component == "key":
            return fp8.decode_keys(words)
        return np.ascontiguousarray(words).view("<f8")

    def _attention(self, x: Array, name: str, ratio: int) -> tuple[Array, dict[str, Array]]:
        s, count = self.shape, len(x)
        positions = np.arange(count)[:, None]
        angles = positions * self._frequencies(ratio)
        latent = self._norm(self._project(x, f"{name}.q_a_proj"), f"{name}.q_a_norm")
        query = self._rms(self._project(latent, f"{name}.q_b_proj").reshape(count, s.heads, -1))
        query = rotate(query, angles[:, None])
        window = self._stored(rotate(self._norm(self._project(x, f"{name}.kv_proj"), f"{name}.kv_norm"), angles))

        cells, entries, chosen = {"window": window}, window[:0], np.zeros((count, 0), dtype=bool)
        if ratio:
            kind = "c4" if ratio == s.c4_ratio else "c128"
            entries, cells[f"{kind}_ring"] = self._compress(x, f"{name}.compressor", ratio, angles)
            entries = cells[kind] = self._stored(entries)
            chosen = np.arange(len(entries)) < (positions + 1) // ratio
        if ratio == s.c4_ratio:
            indexer = f"{name}.compressor.indexer"
            keys, cells["key_ring"] = self._compress(x, indexer, ratio, angles)
            keys = cells["key"] = fp8.round_keys(hadamard(keys)) if self.quantise else hadamard(keys)
            scores = self._index_scores(x, latent, keys, indexer, angles)
            chosen &= best(np.where(chosen, scores, -np.inf), s.index_topk)

        attended = np.empty_like(query)
        sinks = np.exp(self.weights[f"{name}.sinks"])[:, None]  # each takes a share, and has no value
        for start in range(0, count, QUERIES_PER_BLOCK):
            block = slice(start, start + QUERIES_PER_BLOCK)
            near, far = slice(max(0, start - s.window + 1), block.stop), chosen[block].any(0)
            distance = positions[block] - positions[near].T
            rows = np.concatenate([window[near], entries[far]])  # a row is both key and value
            seen = np.concatenate([(distance >= 0) & (distance < s.window), chosen[block, far]], axis=1)
            # Queries and rows are normalised, so scores are far too small to overflow.
            share = np.exp(query[block] / np.sqrt(s.head_dim) @ rows.T) * seen[:, None]
            attended[block] = share @ rows / (share.sum(-1, keepdims=True) + sinks)

        # The values were rotated too. Turning back leaves only their distance from the query.
        groups = rotate(attended, -angles[:, None]).reshape(count, s.output_groups, -1)
        down = self.weights[f"{name}.o_a_proj.weight"].reshape(s.output_groups, s.output_rank, -1)
        return self._project(np.einsum("tgi,goi->tgo", groups, down).reshape(count, -1), f"{name}.o_b_proj"), cells

    def _compress(self, x: Array, name: str, ratio: int, angles: Array) -> tuple[Array, Array]:
        """One entry per complete group, and every token's raw projections."""
        content, gate = self._project(x, f"{name}.kv_proj"), self._project(x, f"{name}.gate_proj")
        ring = np.concatenate([content, gate], axis=1)
        members = np.arange(len(x) // ratio * ratio).reshape(-1, ratio)  # [group, token in it]
        content, gate = content[members], gate[members] + self.weights[f"{name}.position_bias"]
        if ratio == self.shape.c4_ratio:
            content, gate = self._overlap(content, 0), self._overlap(gate, -np.inf)
        pooled = (softmax(gate, axis=1) * content).sum(1)
        return rotate(self._norm(pooled, f"{name}.kv_norm"), angles[members[:, 0]]), ring

    def _overlap(self, groups: Array, absent: float) -> Array:
        """The first halves of the previous group's tokens, then the second halves of this group's."""
        first, second = np.split(groups, 2, axis=-1)
        return np.concatenate([np.insert(first, 0, absent, axis=0)[:-1], second], axis=1)

    def _index_scores(self, x: Array, latent: Array, keys: Array, name: str, angles: Array) -> Array:
        """[token, entry]. An entry later than the token has an arbitrary score."""
        s = self.shape
        query = self._project(latent, f"{name}.q_b_proj").reshape(len(x), s.index_heads, -1)
        query = hadamard(rotate(query, angles[:, None]))
        weight = self._project(x, f"{name}.scorer.weights_proj") / np.sqrt(s.index_heads * s.index_dim)
        scores = np.zeros((len(x), len(keys)))
        for start in range(0, len(x), QUERIES_PER_BLOCK):
            end = start + QUERIES_PER_BLOCK
            matches = query[start:end] @ keys[: end // s.c4_ratio].T
            scores[start:end, : end // s.c4_ratio] = (weight[start:end, None] @ matches.clip(0, out=matches))[:, 0]
        return scores

    def _stored(self, rows: Array) -> Array:
        return fp8.round_rows(rows, self.shape) if self.quantise else rows

    def _frequencies(self, ratio: int) -> Array:
        s = self.shape
        pairs = s.rotary_dim // 2
        pair = np.arange(pairs)
        if not ratio:
            return np.asarray(s.rope_theta ** (-pair / pairs))
        # YaRN slows the pairs that make few turns in the original length, and spares those that make many.
        turns = np.array([s.yarn_beta_fast, s.yarn_beta_slow])
        fast, slow = pairs * np.log(s.yarn_original_length / (2 * np.pi * turns)) / np.log(s.compress_rope_theta)
        slowdown = np.interp(pair, [np.floor(fast), np.ceil(slow)], [1, 1 / s.yarn_factor])
        return np.asarray(s.compress_rope_theta ** (-pair / pairs) * slowdown)

    def _hyper_connection(self, streams: Array, name: str) -> tuple[Array, Array, Array]:
        """A block's input, how much of its output each stream takes, and the mixed streams that this is added to."""
        s, w, n = self.shape, self.weights, self.shape.streams
        gates = self._rms(streams.reshape(len(streams), -1)) @ w[f"{name}.fn"].T
        gates = gates * w[f"{name}.scale"].repeat([n, n, n * n]) + w[f"{name}.base"]
        read, write, mix = np.split(gates, [n, 2 * n], axis=1)
        mix = softmax(mix.reshape(-1, n, n), axis=2) + s.stream_eps  # [token, from, to]
        # Sinkhorn's iteration, towards a doubly stochastic matrix. The softmax was its first half step.
        for axis in (1, *(2, 1) * (s.sinkhorn_iterations - 1)):
            mix = mix / (mix.sum(axis, keepdims=True) + s.stream_eps)
        return self._collapse(streams, read), 2 * sigmoid(write)[..., None], mix.swapaxes(1, 2) @ streams

    def _collapse(self, streams: Array, read: Array) -> Array:
        return np.asarray(np.einsum("ts,tsh->th", sigmoid(read) + self.shape.stream_eps, streams))

    def _experts(self, x: Array, name: str) -> Array:
        s, w = self.shape, self.weights
        score = np.sqrt(np.logaddexp(0, self._project(x, f"{name}.gate")))
        # The bias takes part in choosing experts, and not in weighing them.
        share = score * best(score + w[f"{name}.gate.e_score_correction_bias"], s.active_experts)
        share *= s.routed_scale / share.sum(1, keepdims=True)
        gate, up = (self._project(x, f"{name}.shared_experts.{part}_proj") for part in ("gate", "up"))
        output = self._project(self._swiglu(gate, up), f"{name}.shared_experts.down_proj")
        for expert in range(s.experts):
            gate, up = np.split(x @ w[f"{name}.experts.gate_up_proj"][expert].T, 2, axis=1)
            output += share[:, expert, None] * self._swiglu(gate, up) @ w[f"{name}.experts.down_proj"][expert].T
        return output

    def _swiglu(self, gate: Array, up: Array) -> Array:
        limit = self.shape.swiglu_limit
        return np.asarray(silu(np.minimum(gate, limit)) * np.clip(up, -limit, limit))

    def _rms(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + self.shape.eps))

    def _norm(self, x: Array, name: str) -> Array:
        return np.asarray(self._rms(x) * self.weights[f"{name}.weight"])

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T)
