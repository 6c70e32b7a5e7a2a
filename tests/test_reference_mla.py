import numpy as np
import pytest
import torch

from hybridcheck_reference.mla import Mla
from hybridcheck_reference.qwen import QUERIES_PER_BLOCK
from hybridcheck_reference.weights import VOCAB_SIZE, hashed_words
from hybridcheck_reference.weights.mla import mla_weights


def tokens(count, name="test"):
    return (hashed_words(name, count) % VOCAB_SIZE).astype(np.int64)


def transformers_mla(shape):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    config = DeepseekV3Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        first_k_dense_replace=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        q_lora_rank=shape.query_rank,
        kv_lora_rank=shape.latent_dim,
        qk_rope_head_dim=shape.rotary_dim,
        qk_nope_head_dim=shape.plain_dim,
        v_head_dim=shape.value_dim,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        rope_interleave=True,
        attention_bias=False,
        rms_norm_eps=shape.eps,
        tie_word_embeddings=False,
    )
    model = DeepseekV3ForCausalLM(config).eval()
    model.load_state_dict({name: torch.tensor(value) for name, value in mla_weights(shape).items()}, strict=True)
    return model


@pytest.mark.parametrize("length", [1, 63, QUERIES_PER_BLOCK + 1, 3000])
def test_mla_matches_transformers(length):
    reference, prompt = Mla(), tokens(length)
    with torch.inference_mode():
        upstream = transformers_mla(reference.shape)(torch.tensor(prompt)[None], use_cache=False).logits[0].numpy()
    ours = reference.logits(reference.run(prompt).final)[:, 0]
    assert ours.std() > 0.5
    assert np.abs(ours - upstream).max() < 2e-4


def test_an_mla_row_is_the_normalised_latent_then_the_rotated_key_in_pairs():
    reference, prompt = Mla(), tokens(200)
    with torch.inference_mode():
        cache = transformers_mla(reference.shape)(torch.tensor(prompt)[None], use_cache=True).cache
    latent = np.stack([layer.keys[0, 0] for layer in cache.layers], axis=1)
    rotary_key = np.stack([layer.values[0, 0] for layer in cache.layers], axis=1)
    # transformers stores all the real parts before the imaginary ones.
    pairs = np.stack(np.split(rotary_key, 2, axis=-1), axis=-1).reshape(rotary_key.shape)
    ours = reference.run(prompt).components["kv"]
    np.testing.assert_allclose(ours, np.concatenate([latent, pairs], axis=-1), rtol=0, atol=2e-4, strict=True)


@pytest.mark.parametrize("position", [0, 7, 40])
def test_mla_notices_one_changed_token_hundreds_back(position):
    model, prompt, changed = Mla(), tokens(300), tokens(300)
    changed[position] = (prompt[position] + 1) % VOCAB_SIZE
    first, second = (model.logits(model.run(sequence).final[-1:]) for sequence in (prompt, changed))
    assert np.abs(first - second).max() > 100 * model.bounds["logits"]
