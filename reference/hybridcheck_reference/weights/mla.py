"""A tiny DeepSeek-V3: multi-head latent attention with dense MLPs."""

from dataclasses import dataclass
from functools import cache

from hybridcheck_reference.config import Layout
from hybridcheck_reference.weights import VOCAB_SIZE, Weights


@dataclass(frozen=True)
class MlaShape:
    """Sizes that could be confused with each other differ."""

    layers: int = 3
    hidden: int = 64
    intermediate: int = 96
    heads: int = 4
    query_rank: int = 24
    latent_dim: int = 20  # kv_lora_rank
    rotary_dim: int = 6  # qk_rope_head_dim
    plain_dim: int = 12  # qk_nope_head_dim
    value_dim: int = 10
    rope_theta: float = 10_000.0
    eps: float = 1e-6


def mla_layout(shape: MlaShape) -> Layout:
    return Layout(shape.layers, shape.latent_dim + shape.rotary_dim, rotary_words=shape.rotary_dim)


@cache
def mla_weights(shape: MlaShape) -> Weights:
    """Attention is sharp, so that a single old row still matters."""
    weights = Weights()
    uniform, matrix = weights.uniform, weights.matrix
    uniform("model.embed_tokens.weight", VOCAB_SIZE, shape.hidden, low=-1, high=1)
    uniform("model.norm.weight", shape.hidden, low=0.8, high=1.2)
    matrix("lm_head", VOCAB_SIZE, shape.hidden)
    for index in range(shape.layers):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            uniform(f"{layer}.{norm}.weight", shape.hidden, low=0.8, high=1.2)
        matrix(f"{layer}.mlp.gate_proj", shape.intermediate, shape.hidden)
        matrix(f"{layer}.mlp.up_proj", shape.intermediate, shape.hidden)
        matrix(f"{layer}.mlp.down_proj", shape.hidden, shape.intermediate)
        mixer = f"{layer}.self_attn"
        matrix(f"{mixer}.q_a_proj", shape.query_rank, shape.hidden)
        matrix(f"{mixer}.q_b_proj", shape.heads * (shape.plain_dim + shape.rotary_dim), shape.query_rank)
        matrix(f"{mixer}.kv_a_proj_with_mqa", shape.latent_dim + shape.rotary_dim, shape.hidden)
        matrix(f"{mixer}.kv_b_proj", shape.heads * (shape.plain_dim + shape.value_dim), shape.latent_dim)
        matrix(f"{mixer}.o_proj", shape.hidden, shape.heads * shape.value_dim)
        uniform(f"{mixer}.q_a_layernorm.weight", shape.query_rank, low=1.7, high=2.3)
        uniform(f"{mixer}.kv_a_layernorm.weight", shape.latent_dim, low=1.0, high=1.4)
    return weights
