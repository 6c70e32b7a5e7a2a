"""The shapes and weights of the models.

Every value comes from an integer hash of its name and index, because a library's random stream may change between
versions and goldens must not.
"""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Config, Layout

Words = NDArray[np.uint32]

VOCAB_SIZE = 4096


def hashed_words(name: str, *shape: int, start: int = 0) -> Words:
    """Words `start`, `start + 1`, ... of the endless stream called `name` (SplitMix64's finalizer)."""
    x = np.arange(start, start + math.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return (x >> np.uint64(32)).astype(np.uint32).reshape(shape)


def witness_layout(config: Config) -> Layout:
    return Layout(
        kv_layers=2 + (config.mtp_step > 0),  # the draft model's layer follows the main ones
        kv_words=4,
        linear_layers=4 if config.recurrent else 0,
        conv_columns=3,
        conv_words=4,
        ssm_words=8 if config.ssm_dtype == "float32" else 4,
    )


@cache
def witness_weights(layout: Layout) -> dict[str, Words]:
    """A scale is odd, so that multiplying by it loses no bit."""
    shapes = {
        "input": (2,),
        "kv": (layout.kv_layers, layout.kv_words),
        "read": (layout.kv_layers, layout.kv_words),
        "conv": (layout.linear_layers, layout.conv_words),
        "tap": (layout.conv_columns + 1, layout.linear_layers, layout.conv_words),
        "ssm": (layout.linear_layers, layout.ssm_words),
    }
    weights = {f"{name}_scale": hashed_words(f"{name}_scale", *shape) | np.uint32(1) for name, shape in shapes.items()}
    weights |= {f"{name}_bias": hashed_words(f"{name}_bias", *shapes[name]) for name in ("kv", "conv", "ssm")}
    # A KV row's first word is the prefix sum itself, so a cached run can pick the sum up from the last row.
    weights["kv_scale"][0, 0], weights["kv_bias"][0, 0] = 1, 0
    return weights


@dataclass(frozen=True)
class QwenShape:
    """A tiny Qwen3.5. Sizes that could be confused with each other differ."""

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
def qwen_weights(shape: QwenShape) -> dict[str, NDArray[np.float32]]:
    """Keyed as transformers keys them. Decay is slow and attention is sharp, so that old state still matters."""
    weights: dict[str, NDArray[np.float32]] = {}

    def uniform(name: str, *size: int, low: float, high: float) -> None:
        weights[name] = (low + (high - low) * (hashed_words(name, *size) / 2.0**32)).astype(np.float32)

    def matrix(name: str, outputs: int, inputs: int) -> None:
        limit = math.sqrt(3 / inputs)  # keeps the input's variance
        uniform(f"{name}.weight", outputs, inputs, low=-limit, high=limit)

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
