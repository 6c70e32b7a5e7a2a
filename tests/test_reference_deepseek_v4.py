import dataclasses

import numpy as np
import pytest
import torch

from hybridcheck_reference import fp8
from hybridcheck_reference.config import FREED, UNWRITTEN, DeepseekV4Config
from hybridcheck_reference.deepseek_v4 import DeepseekV4, best, hadamard
from hybridcheck_reference.weights import VOCAB_SIZE, hashed_words
from hybridcheck_reference.weights.deepseek_v4 import v4_layout, v4_shape, v4_weights

TINY = DeepseekV4Config(page_size=32, sliding_window=16, compress_ratios=(4, 16))
ODD = DeepseekV4Config(page_size=18, sliding_window=7, compress_ratios=(3, 9))
REAL = DeepseekV4Config()
SHAPE = v4_shape(TINY)


def tokens(count):
    return (hashed_words("test", count) % VOCAB_SIZE).astype(np.int64)


def values(name, *size):
    return hashed_words(name, *size) / 2.0**31 - 1


def logits(model, count=100):
    return model.logits(model.run(tokens(count)).final)[:, 0]


def transformers_logits(shape, count):
    import transformers

    rates = {"compressed_sparse_attention": shape.c4_ratio, "heavily_compressed_attention": shape.c128_ratio}
    layer_types = {0: "sliding_attention"} | {ratio: name for name, ratio in rates.items()}
    rotary = {"partial_rotary_factor": shape.rotary_dim / shape.head_dim}
    yarn = {
        "factor": shape.yarn_factor,
        "original_max_position_embeddings": shape.yarn_original_length,
        "beta_fast": shape.yarn_beta_fast,
        "beta_slow": shape.yarn_beta_slow,
        "attention_factor": 1.0,
    }
    config = transformers.DeepseekV4Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=shape.hidden,
        rms_norm_eps=shape.eps,
        num_hidden_layers=len(shape.ratios),
        layer_types=[layer_types[ratio] for ratio in shape.ratios],
        compress_rates=rates,
        sliding_window=shape.window,
        num_attention_heads=shape.heads,
        head_dim=shape.head_dim,
        q_lora_rank=shape.query_rank,
        o_groups=shape.output_groups,
        o_lora_rank=shape.output_rank,
        index_n_heads=shape.index_heads,
        index_head_dim=shape.index_dim,
        index_topk=shape.index_topk,
        rope_parameters={
            "main": {"rope_type": "default", "rope_theta": shape.rope_theta} | rotary,
            "compress": {"rope_type": "yarn", "rope_theta": shape.compress_rope_theta} | rotary | yarn,
        },
        mlp_layer_types=["moe"] * len(shape.ratios),
        n_routed_experts=shape.experts,
        num_experts_per_tok=shape.active_experts,
        moe_intermediate_size=shape.expert_dim,
        routed_scaling_factor=shape.routed_scale,
        swiglu_limit=shape.swiglu_limit,
        hc_mult=shape.streams,
        hc_sinkhorn_iters=shape.sinkhorn_iterations,
        hc_eps=shape.stream_eps,
    )
    model = transformers.DeepseekV4ForCausalLM(config).eval()
    model.load_state_dict({name: torch.tensor(value) for name, value in v4_weights(shape).items()}, strict=True)
    with torch.inference_mode():
        return model(torch.tensor(tokens(count))[None], use_cache=False).logits[0].numpy()


@pytest.mark.parametrize(
    ("config", "length"), [(TINY, 1), (TINY, 4), (TINY, 17), (TINY, 150), (ODD, 150), (REAL, 127), (REAL, 400)]
)
def test_v4_matches_transformers(config, length):
    ours = logits(DeepseekV4(config, quantise=False), length)
    assert ours.std() > 0.5
    assert np.abs(ours - transformers_logits(v4_shape(config), length)).max() < 2e-4


@pytest.mark.parametrize(
    ("ours", "dtype", "bits", "finite_codes"),
    [(fp8.round_e4m3, torch.float8_e4m3fn, torch.uint8, 0x7F), (fp8.round_bf16, torch.bfloat16, torch.int16, 0x7F80)],
    ids=["e4m3", "bf16"],
)
def test_rounding_equals_torch(ours, dtype, bits, finite_codes):
    exact = torch.arange(finite_codes).to(bits).view(dtype).double().numpy()
    halfway = ((exact[:-1] + exact[1:]) / 2).astype(np.float32)
    beside = [np.nextafter(halfway, np.float32(limit)) for limit in (0, np.inf)]
    random = 448 * values("size", 20_000) ** 7
    x = np.concatenate([exact, halfway, *beside, random]).astype(np.float32)
    for signed in (x, -x):
        assert (ours(signed) == torch.tensor(signed).to(dtype).double().numpy()).all()


def test_every_e4m3_byte_decodes_as_in_torch():
    stored = np.arange(256, dtype=np.uint8)
    upstream = torch.tensor(stored).view(torch.float8_e4m3fn).double().numpy()
    np.testing.assert_array_equal(fp8.decode_e4m3(stored), upstream)


def as_bytes(x, dtype):
    return x.to(dtype).view(torch.uint8).numpy().tobytes()


def stored_row(row):
    plain, rotary = torch.tensor(row).float().split(SHAPE.fp8_dim)
    data, scales = b"", b""
    for block in plain.split(SHAPE.fp8_block):
        exponent = next(e for e in range(-127, 128) if 448 * 2.0**e >= max(block.abs().max().item(), 1e-8))
        data += as_bytes(block / 2.0**exponent, torch.float8_e4m3fn)
        scales += bytes([exponent + 127])
    return data + as_bytes(rotary, torch.bfloat16) + scales.ljust(4, b"\0")


def stored_key(key):
    key = torch.tensor(key).float()
    scale = key.abs().max().clamp(min=1e-4)[None] / torch.tensor([448.0])
    return as_bytes((key / scale).clamp(-448, 448), torch.float8_e4m3fn) + as_bytes(scale, torch.float32)


@pytest.mark.parametrize(
    ("component", "lanes", "store", "ours"),
    [
        ("window", SHAPE.head_dim, stored_row, lambda rows: fp8.round_rows(rows, SHAPE)),
        ("key", SHAPE.index_dim, stored_key, fp8.round_keys),
    ],
    ids=["row", "key"],
)
def test_what_torch_stores_decodes_to_what_the_reference_reads(component, lanes, store, ours):
    rows = values("rows", 200, lanes) * np.logspace(-13, 3, 200)[:, None]
    rows[0] = 0
    # Around a change of scale, and only float32 rounding away from one. The small lanes show which scale was taken.
    rows[1:5] = values("small", 4, lanes) / 1e4
    rows[1:5, 0] = 3.5 + np.array([-1e-6, 0, 1e-9, 1e-6])
    words = np.stack([np.frombuffer(store(row), np.int32) for row in rows])
    assert words.shape[1] == v4_layout(SHAPE)[component].words
    assert (DeepseekV4(TINY).decode(component, words) == ours(rows)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("component", v4_layout(SHAPE))
def test_decode_takes_any_shape_and_any_bits(component):
    model, layout = DeepseekV4(TINY), v4_layout(SHAPE)[component]
    words = hashed_words("noise", 2000, layout.layers, layout.words).view(np.int32)
    lanes = model.decode(component, words)
    assert lanes.dtype == np.float64
    assert lanes.shape[1:] == model.run(tokens(1)).components[component].shape[1:]
    np.testing.assert_array_equal(model.decode(component, np.asfortranarray(words)), lanes)
    for part in (np.s_[3, 0], np.s_[:0], np.s_[::2]):
        np.testing.assert_array_equal(model.decode(component, words[part]), lanes[part], strict=True)
    for poison in (UNWRITTEN, FREED):
        assert np.isnan(model.decode(component, np.full(layout.words, poison, np.int32))).any()


def test_the_layout_at_the_real_dimensions_is_sglangs():
    real = dataclasses.replace(v4_shape(REAL), head_dim=512, rotary_dim=64, fp8_block=64, index_dim=128, state_bytes=4)
    assert {name: (row.layers, 4 * row.data_words, 4 * row.scale_words) for name, row in v4_layout(real).items()} == {
        "window": (4, 576, 8),
        "c4": (2, 576, 8),
        "key": (2, 128, 4),
        "c4_ring": (2, 4 * 2048, 0),
        "key_ring": (2, 4 * 512, 0),
        "c128": (1, 576, 8),
        "c128_ring": (1, 4 * 1024, 0),
    }


def test_a_row_exists_once_its_group_is_complete_and_ignores_later_tokens():
    model = DeepseekV4(TINY)
    whole, shorter = model.run(tokens(200)), model.run(tokens(47))
    for component in v4_layout(SHAPE):
        count = {"c4": 11, "key": 11, "c128": 2}.get(component, 47)
        assert len(shorter.components[component]) == count
        assert np.abs(whole.rows(component, 47, count) - shorter.components[component]).max() < model.bounds[component]


def test_the_rows_of_a_pass_are_as_read_back():
    cells = DeepseekV4(TINY).run(tokens(40)).components
    for component in ("window", "c4", "c128"):
        assert (fp8.round_bf16(cells[component]) == cells[component]).all()
    steps = cells["key"] * 448 / np.abs(cells["key"]).max(-1, keepdims=True)
    assert np.abs(fp8.round_e4m3(steps) - steps).max() < 1e-9


def test_a_ring_row_is_content_then_gate_without_the_bias():
    model, name = DeepseekV4(TINY), "model.layers.1.self_attn.compressor"
    before = model.run(tokens(9)).components["c4_ring"][:, 0]
    model.weights[f"{name}.gate_proj.weight"] *= 2
    after = model.run(tokens(9)).components["c4_ring"][:, 0]
    assert np.abs(after - before * np.repeat([1, 2], 2 * SHAPE.head_dim)).max() < 1e-12


def test_the_key_rotation_is_sylvesters():
    signs = [[(-1) ** (row & column).bit_count() for column in range(16)] for row in range(16)]
    assert (4 * hadamard(np.eye(16)) == signs).all()


def test_the_lowest_index_wins_a_tie():
    scores = np.zeros((2, 300))
    scores[0, [0, 2, 250]] = -1, -0.0, 1
    scores[1, 100::7] = 1
    assert [np.flatnonzero(row).tolist() for row in best(scores, 4)] == [[1, 2, 3, 250], [100, 107, 114, 121]]


def test_an_indexer_that_scores_all_alike_reads_only_the_first_entries():
    model, prompt = DeepseekV4(TINY), tokens(200)
    for name, weight in model.weights.items():
        if "weights_proj" in name or name == "model.layers.2.self_attn.o_b_proj.weight":  # the C128 layer reads all
            weight[:] = 0

    def change_from(position):
        changed = np.where(np.arange(200) == position, prompt ^ 1, prompt)
        return np.abs(model.run(changed).final[-1] - model.run(prompt).final[-1]).max()

    assert change_from(15) > 1e-4
    assert change_from(16) < model.bounds["logits"]


def test_quantisation_changes_the_logits():
    assert np.abs(logits(DeepseekV4(TINY)) - logits(DeepseekV4(TINY, quantise=False))).max() > 0.05


@pytest.mark.parametrize(
    "name", [name for name in v4_weights(SHAPE) if name.endswith(("weights_proj.weight", "sinks", "position_bias"))]
)
def test_the_indexers_choice_sinks_and_position_biases_change_the_logits(name):
    model = DeepseekV4(TINY, quantise=False)  # rounding would magnify any small change
    before = logits(model)
    model.weights[name][:] = 0
    assert np.abs(logits(model) - before).max() > 0.05
