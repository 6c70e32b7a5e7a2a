import dataclasses

import numpy as np
import pytest
import torch

from hybridcheck_reference.config import FullConfig, LinearFullConfig
from hybridcheck_reference.qwen import Qwen
from hybridcheck_reference.weights import VOCAB_SIZE, hashed_words
from hybridcheck_reference.weights.qwen import qwen_shape, qwen_weights
from hybridcheck_reference.witness import Witness

CONFIG = LinearFullConfig()


def tokens(count, name="test"):
    return (hashed_words(name, count) % VOCAB_SIZE).astype(np.int64)


def transformers_qwen(shape):
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    rope = {"rope_type": "default", "rope_theta": shape.rope_theta}
    config = Qwen3_5TextConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=len(shape.layer_types),
        layer_types=list(shape.layer_types),
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        rope_parameters=rope | {"partial_rotary_factor": shape.rotary_dim / shape.head_dim},
        linear_num_key_heads=shape.key_heads,
        linear_num_value_heads=shape.value_heads,
        linear_key_head_dim=shape.key_dim,
        linear_value_head_dim=shape.value_dim,
        linear_conv_kernel_dim=shape.conv_kernel,
        rms_norm_eps=shape.eps,
        tie_word_embeddings=False,
    )
    model = Qwen3_5ForCausalLM(config).eval()
    model.load_state_dict({name: torch.tensor(value) for name, value in qwen_weights(shape).items()}, strict=True)
    return model


@pytest.mark.parametrize("config", [CONFIG, FullConfig()], ids=["linear_full", "full"])
@pytest.mark.parametrize("length", [1, 63, 500])
def test_qwen_matches_transformers(config, length):
    reference, prompt = Qwen(config), tokens(length)
    with torch.inference_mode():
        upstream = transformers_qwen(qwen_shape(config))(torch.tensor(prompt)[None], use_cache=False).logits[0].numpy()
    ours = reference.logits(reference.run(prompt).final)[:, 0]
    assert ours.std() > 0.5
    assert np.abs(ours - upstream).max() < 2e-4


def test_qwen_notices_a_change_a_thousand_tokens_back():
    model, prompt = Qwen(CONFIG), tokens(1100)
    changed = np.concatenate([tokens(100, "other"), prompt[100:]])
    first, second = (model.logits(model.run(sequence).final[-1:]) for sequence in (prompt, changed))
    assert np.abs(first - second).max() > 100 * model.bounds["logits"]


def test_every_witness_cell_depends_on_the_first_token_and_none_on_later_ones():
    model, prompt = Witness(CONFIG), tokens(40)
    whole, shorter, changed = (model.run(x) for x in (prompt, prompt[:25], np.append(prompt[0] + 1, prompt[1:])))
    for component in ("kv", "conv", "ssm"):
        assert (whole.rows(component, 40, 40) != changed.rows(component, 40, 40)).all()
        assert (whole.rows(component, 25, 25) == shorter.rows(component, 25, 25)).all()


def test_no_two_witness_cells_are_alike():
    cells = Witness(CONFIG).run(np.zeros(40, np.int64))
    words = np.concatenate([cells.rows(component, 40, 40).ravel() for component in cells.components])
    assert len(set(words.tolist())) == len(words)


@pytest.mark.parametrize("model", [Witness(CONFIG), Qwen(CONFIG)], ids=["witness", "real"])
def test_a_guess_cannot_change_the_continuation(model):
    prompt, one_by_one = tokens(12), []
    for _ in range(5):
        final = model.run(np.append(prompt, np.array(one_by_one, np.int64))).final
        one_by_one += model.pick(model.logits(final[-1:]))
    for guess in ([], one_by_one, [1, 2, 3, 4, 5, 6], [*one_by_one[:2], 0, *one_by_one[3:]], [*one_by_one[:4], 0]):
        assert model.generate(prompt, 5, guess) == one_by_one


def test_weights_depend_on_their_name_and_not_on_what_else_exists():
    shape = qwen_shape(CONFIG)
    fewer = qwen_weights(dataclasses.replace(shape, layer_types=shape.layer_types[:1]))
    assert all((value == qwen_weights(shape)[name]).all() for name, value in fewer.items())
