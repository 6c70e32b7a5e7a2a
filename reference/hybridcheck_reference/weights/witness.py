"""The witness's sizes and constants."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from hybridcheck_reference.config import Config, Layout, MlaConfig, RowShape, Windowed
from hybridcheck_reference.events import Request
from hybridcheck_reference.weights import VOCAB_SIZE, Words, hashed_words


def witness_layout(config: Config) -> Layout:
    if isinstance(config, MlaConfig):
        return Layout(kv_layers=3 + (config.mtp_step > 0), kv_words=7, rotary_words=2)
    *_, (linear_layers, ssm_words) = config.state_shapes or [(0, 8)]
    return Layout(
        kv_layers=2 + (config.mtp_step > 0),  # the draft model's layer follows the main ones
        kv_words=4,
        linear_layers=linear_layers,
        conv_columns=config.linear_conv_kernel_dim - 1,
        conv_words=sum(config.conv_words),
        ssm_words=ssm_words,
        conv_arrays=config.conv_words,
        sliding_window=config.sliding_window if isinstance(config, Windowed) else 0,
    )


def model_inputs(request: Request) -> NDArray[np.int64]:
    """The prompt as the model takes it in. Every cell follows from these, so only equal inputs may share a cache.

    A media item has an embedding for each placeholder, and an adapter changes the first input, and so all cells.
    """
    if not (request.lora or request.media):
        return request.prompt
    inputs = request.prompt.copy()
    for item in request.media:
        inputs[item.start : item.start + item.length] = _embedding(f"media {item.name} {item.length}", item.length)
    if request.lora:
        inputs[:1] += _embedding(f"adapter {request.lora}", 1)
    return inputs


def _embedding(name: str, count: int) -> NDArray[np.int64]:
    """Never a token's ID, and two add up to less than 2^31."""
    return (hashed_words(name, count) >> np.uint32(3)).astype(np.int64) + VOCAB_SIZE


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
    if layout.sliding_window:
        shapes |= dict.fromkeys(("window", "window_read"), shapes["kv"])
    weights = {f"{name}_scale": hashed_words(f"{name}_scale", *shape) | np.uint32(1) for name, shape in shapes.items()}
    stored = [name for name in ("kv", "conv", "ssm", "window") if name in shapes]
    weights |= {f"{name}_bias": hashed_words(f"{name}_bias", *shapes[name]) for name in stored}
    if layout.sliding_window:  # so that a golden goes stale with it
        weights["window_tokens"] = np.array([layout.sliding_window], np.uint32)
    # A KV row's first word is the prefix sum itself, so a cached run can pick the sum up from the last row.
    weights["kv_scale"][0, 0], weights["kv_bias"][0, 0] = 1, 0
    return weights


V4_WITNESS_LAYOUT = {
    "window": RowShape(4, 3, 1),
    "c4": RowShape(2, 3, 1),
    "key": RowShape(2, 2, 1),
    "c128": RowShape(1, 3, 1),
    "c4_ring": RowShape(2, 4),  # half A, then half B
    "key_ring": RowShape(2, 2),
    "c128_ring": RowShape(1, 2),
}


@cache
def v4_witness_weights() -> dict[str, Words]:
    weights = {"input_scale": hashed_words("input_scale", 2) | np.uint32(1)}
    for name, component in V4_WITNESS_LAYOUT.items():
        for part in ("scale", "read", "bias"):
            weights[f"{name}_{part}"] = hashed_words(f"{name}_{part}", component.layers, component.words) | np.uint32(
                part != "bias"
            )
    weights["window_scale"][0, 0], weights["window_bias"][0, 0] = 1, 0  # as for a KV row
    return weights
