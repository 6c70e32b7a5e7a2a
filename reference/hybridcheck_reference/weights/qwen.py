"""A tiny Qwen3.5."""

from dataclasses import dataclass
from functools import cache

from hybridcheck_reference.config import Config, Layout
from hybridcheck_reference.weights import VOCAB_SIZE, Weights


@dataclass(frozen=True)
class QwenShape:
    """Sizes that could be confused with each other differ."""

    layer_types: tuple[str, ...]
    hidden: int = 64
    intermediate: int = 96
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 32
    rotary_dim: int = 8
    rope_theta: float = 10_000.0
    key_heads: int = 2
    value_heads: int = 4
    key_dim: int = 8
    value_dim: int = 16
    conv_kernel: int = 4
    eps: float = 1e-6

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


def qwen_shape(config: Config) -> QwenShape:
    return QwenShape(("linear_attention", "full_attention") * 2 if config.recurrent else ("full_attention",) * 2)


def qwen_layout(config: Config) -> Layout:
    shape = qwen_shape(config)
    ssm_elements = shape.value_heads * shape.key_dim * shape.value_dim
    return Layout(
        kv_layers=shape.layer_types.count("full_attention"),
        kv_words=2 * shape.kv_heads * shape.head_dim,
        linear_layers=shape.layer_types.count("linear_attention"),
        conv_columns=shape.conv_kernel - 1,
        conv_words=shape.conv_channels,
        ssm_words=ssm_elements if config.ssm_dtype == "float32" else ssm_elements // 2,
    )


@cache
def qwen_weights(shape: QwenShape) -> Weights:
    """Decay is slow and attention is sharp, so that old state still matters."""
    weights = Weights()
    uniform, matrix = weights.uniform, weights.matrix
    uniform("model.embed_tokens.weight", VOCAB_SIZE, shape.hidden, low=-1, high=1)
    uniform("model.norm.weight", shape.hidden, low=-0.2, high=0.2)
    matrix("lm_head", VOCAB_SIZE, shape.hidden)
    for index, layer_type in enumerate(shape.layer_types):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            uniform(f"{layer}.{norm}.weight", shape.hidden, low=-0.2, high=0.2)
        matrix(f"{layer}.mlp.gate_proj", shape.intermediate, shape.hidden)
        matrix(f"{layer}.mlp.up_proj", shape.intermediate, shape.hidden)
        matrix(f"{layer}.mlp.down_proj", shape.hidden, shape.intermediate)
        if layer_type == "full_attention":
            mixer = f"{layer}.self_attn"
            matrix(f"{mixer}.q_proj", 2 * shape.heads * shape.head_dim, shape.hidden)
            matrix(f"{mixer}.k_proj", shape.kv_heads * shape.head_dim, shape.hidden)
            matrix(f"{mixer}.v_proj", shape.kv_heads * shape.head_dim, shape.hidden)
            matrix(f"{mixer}.o_proj", shape.hidden, shape.heads * shape.head_dim)
            for norm in ("q_norm", "k_norm"):
                uniform(f"{mixer}.{norm}.weight", shape.head_dim, low=0.3, high=0.9)
        else:
            mixer = f"{layer}.linear_attn"
            matrix(f"{mixer}.in_proj_qkv", shape.conv_channels, shape.hidden)
            matrix(f"{mixer}.in_proj_z", shape.value_heads * shape.value_dim, shape.hidden)
            matrix(f"{mixer}.in_proj_a", shape.value_heads, shape.hidden)
            matrix(f"{mixer}.in_proj_b", shape.value_heads, shape.hidden)
            matrix(f"{mixer}.out_proj", shape.hidden, shape.value_heads * shape.value_dim)
            uniform(f"{mixer}.conv1d.weight", shape.conv_channels, 1, shape.conv_kernel, low=-0.9, high=0.9)
            uniform(f"{mixer}.A_log", shape.value_heads, low=-8, high=-5)
            uniform(f"{mixer}.dt_bias", shape.value_heads, low=-1, high=1)
            uniform(f"{mixer}.norm.weight", shape.value_dim, low=0.8, high=1.2)
    return weights
