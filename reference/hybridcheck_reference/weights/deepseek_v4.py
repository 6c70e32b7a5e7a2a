"""A tiny DeepSeek-V4."""

import math
from dataclasses import dataclass
from functools import cache

from hybridcheck_reference.config import DeepseekV4Config, RowShape
from hybridcheck_reference.weights import VOCAB_SIZE, Weights


@dataclass(frozen=True)
class V4Shape:
    """Sizes that could be confused with each other differ, where the storage format leaves a choice."""

    ratios: tuple[int, ...]  # tokens per compressed entry, by layer; 0 where there is only the window
    window: int
    hidden: int = 64
    eps: float = 1e-6

    heads: int = 6
    head_dim: int = 40
    rotary_dim: int = 8  # the last dimensions of a head, an indexer's included
    query_rank: int = 24
    output_groups: int = 2
    output_rank: int = 14  # per group

    index_heads: int = 16
    index_dim: int = 16
    index_topk: int = 4

    fp8_block: int = 16
    state_bytes: int = 8  # per value in a ring: float64 here, float32 upstream

    rope_theta: float = 10_000.0  # of window-only layers, which have no YaRN
    compress_rope_theta: float = 160_000.0
    yarn_factor: float = 16.0
    yarn_original_length: int = 65_536
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0

    # Every layer routes by score. Upstream's first three look their experts up by token ID, which caches nothing.
    experts: int = 5
    active_experts: int = 2
    expert_dim: int = 20
    routed_scale: float = 1.5
    swiglu_limit: float = 2.0  # upstream's 10 would never be reached

    streams: int = 4
    sinkhorn_iterations: int = 3  # upstream's 20 would be most of a tiny step's operations
    stream_eps: float = 1e-6

    @property
    def c4_ratio(self) -> int:
        return min(ratio for ratio in self.ratios if ratio)

    @property
    def c128_ratio(self) -> int:
        return max(self.ratios)

    @property
    def fp8_dim(self) -> int:
        return self.head_dim - self.rotary_dim


def v4_shape(config: DeepseekV4Config) -> V4Shape:
    c4, c128 = config.compress_ratios
    return V4Shape((0, c4, c128, c4), config.sliding_window)


def v4_layout(shape: V4Shape) -> dict[str, RowShape]:
    c4_layers, c128_layers = shape.ratios.count(shape.c4_ratio), shape.ratios.count(shape.c128_ratio)
    data_words = (shape.fp8_dim + 2 * shape.rotary_dim) // 4
    scale_words = math.ceil(shape.fp8_dim // shape.fp8_block / 4)
    ring_words = 2 * shape.state_bytes // 4  # per channel: a content and a gate
    return {
        "window": RowShape(len(shape.ratios), data_words, scale_words),
        "c4": RowShape(c4_layers, data_words, scale_words),
        "key": RowShape(c4_layers, shape.index_dim // 4, 1),
        "c4_ring": RowShape(c4_layers, 2 * shape.head_dim * ring_words),
        "key_ring": RowShape(c4_layers, 2 * shape.index_dim * ring_words),
        "c128": RowShape(c128_layers, data_words, scale_words),
        "c128_ring": RowShape(c128_layers, shape.head_dim * ring_words),
    }


@cache
def v4_weights(shape: V4Shape) -> Weights:
    """Attention is sharp, and nothing that transformers starts at 0 is 0, so that every stored row matters."""
    weights = Weights()
    uniform, matrix = weights.uniform, weights.matrix
    hidden, streams = shape.hidden, shape.streams

    def bare_matrix(name: str, *size: int) -> None:
        limit = math.sqrt(3 / size[-1])
        uniform(name, *size, low=-limit, high=limit)

    def norm(name: str, size: int, gain: float = 1) -> None:
        uniform(f"{name}.weight", size, low=0.8 * gain, high=1.2 * gain)

    def stream_mixer(prefix: str, outputs: int, scales: int) -> None:
        bare_matrix(f"{prefix}fn", outputs, streams * hidden)
        uniform(f"{prefix}base", outputs, low=-1, high=1)
        uniform(f"{prefix}scale", scales, low=0.3, high=0.8)

    def compressor(name: str, ratio: int, dim: int) -> None:
        width = 2 * dim if ratio == shape.c4_ratio else dim
        matrix(f"{name}.kv_proj", width, hidden)
        matrix(f"{name}.gate_proj", width, hidden)
        uniform(f"{name}.position_bias", ratio, width, low=-1, high=1)
        norm(f"{name}.kv_norm", dim, gain=2)

    uniform("model.embed_tokens.weight", VOCAB_SIZE, hidden, low=-2, high=2)
    stream_mixer("model.hc_head.hc_", streams, 1)
    norm("model.norm", hidden)
    matrix("lm_head", VOCAB_SIZE, hidden)
    for index, ratio in enumerate(shape.ratios):
        layer = f"model.layers.{index}"
        for name in ("attn_hc", "ffn_hc"):
            stream_mixer(f"{layer}.{name}.", (2 + streams) * streams, 3)
        for name in ("input_layernorm", "post_attention_layernorm"):
            norm(f"{layer}.{name}", hidden)

        mlp = f"{layer}.mlp"
        matrix(f"{mlp}.gate", shape.experts, hidden)
        uniform(f"{mlp}.gate.e_score_correction_bias", shape.experts, low=-0.1, high=0.1)
        bare_matrix(f"{mlp}.experts.gate_up_proj", shape.experts, 2 * shape.expert_dim, hidden)
        bare_matrix(f"{mlp}.experts.down_proj", shape.experts, hidden, shape.expert_dim)
        matrix(f"{mlp}.shared_experts.gate_proj", shape.expert_dim, hidden)
        matrix(f"{mlp}.shared_experts.up_proj", shape.expert_dim, hidden)
        matrix(f"{mlp}.shared_experts.down_proj", hidden, shape.expert_dim)

        attention = f"{layer}.self_attn"
        grouped, all_heads = shape.output_groups * shape.output_rank, shape.heads * shape.head_dim
        matrix(f"{attention}.q_a_proj", shape.query_rank, hidden)
        norm(f"{attention}.q_a_norm", shape.query_rank)
        matrix(f"{attention}.q_b_proj", all_heads, shape.query_rank)
        matrix(f"{attention}.kv_proj", shape.head_dim, hidden)
        norm(f"{attention}.kv_norm", shape.head_dim, gain=2)  # a query has no gain, so this sets the sharpness
        uniform(f"{attention}.sinks", shape.heads, low=1, high=4)
        matrix(f"{attention}.o_a_proj", grouped, all_heads // shape.output_groups)
        matrix(f"{attention}.o_b_proj", hidden, grouped)
        if ratio:
            compressor(f"{attention}.compressor", ratio, shape.head_dim)
        if ratio == shape.c4_ratio:
            indexer = f"{attention}.compressor.indexer"
            compressor(indexer, ratio, shape.index_dim)
            matrix(f"{indexer}.q_b_proj", shape.index_heads * shape.index_dim, shape.query_rank)
            matrix(f"{indexer}.scorer.weights_proj", shape.index_heads, hidden)
    return weights
