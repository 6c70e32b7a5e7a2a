"""The reference's Qwen3.5 as a folder that transformers and the engines load."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from hybridcheck_reference.weights import VOCAB_SIZE
from hybridcheck_reference.weights.qwen import QwenShape, qwen_weights

CONTEXT_TOKENS = 1 << 15
END_TOKEN = 0  # which every request is told to ignore


def word_of(token: int) -> str:
    """A PD master takes only text."""
    return f"<{token}>"


def write_checkpoint(folder: Path, shape: QwenShape, nests_text_config: bool) -> None:
    folder.mkdir()
    save_file(qwen_weights(shape) | _draft_head(shape), folder / "model.safetensors", {"format": "pt"})
    config = _text(shape) | {"architectures": ["Qwen3_5ForCausalLM"]}
    if nests_text_config:  # as the published checkpoints are laid out, less their vision tower
        config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
        config |= {"text_config": _text(shape)}
    files = {
        "config.json": config | {"tie_word_embeddings": False, "eos_token_id": END_TOKEN},
        "generation_config.json": {"eos_token_id": END_TOKEN},
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": dict.fromkeys(("eos_token", "pad_token", "unk_token"), word_of(END_TOKEN)),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _draft_head(shape: QwenShape) -> dict[str, Any]:
    """A copy of the last layer. It is untrained, so nearly all of its drafts are rejected."""
    last, identity = f"model.layers.{len(shape.layer_types) - 1}.", np.eye(shape.hidden, dtype=np.float32)
    weights = qwen_weights(shape)
    head = {name.replace(last, "mtp.layers.0."): value for name, value in weights.items() if name.startswith(last)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = weights["model.norm.weight"]
    return head | {"mtp.fc.weight": np.hstack([identity, identity])}


def _text(shape: QwenShape) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": shape.rope_theta}
    rope |= {"partial_rotary_factor": shape.rotary_dim / shape.head_dim}
    rope |= {"mrope_section": [shape.rotary_dim // 2 - 2, 1, 1], "mrope_interleaved": True}  # all alike for text
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": shape.hidden,
        "hidden_act": "silu",
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": len(shape.layer_types),
        "layer_types": shape.layer_types,
        "full_attention_interval": shape.layer_types.index("full_attention") + 1,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "rope_parameters": rope,
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "linear_num_key_heads": shape.key_heads,
        "linear_num_value_heads": shape.value_heads,
        "linear_key_head_dim": shape.key_dim,
        "linear_value_head_dim": shape.value_dim,
        "linear_conv_kernel_dim": shape.conv_kernel,
        "rms_norm_eps": shape.eps,
        "max_position_embeddings": CONTEXT_TOKENS,
        "tie_word_embeddings": False,
        "eos_token_id": END_TOKEN,
    }


def _tokenizer() -> dict[str, Any]:
    """transformers makes any tokenizer of this model's into Qwen's BPE, which leaves only added tokens whole."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {
        "added_tokens": [{"id": token, "content": word_of(token), **flags} for token in range(VOCAB_SIZE)],
        "model": {"type": "BPE", "vocab": {word_of(token): token for token in range(VOCAB_SIZE)}, "merges": []},
    }
