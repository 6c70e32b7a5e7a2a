"""Each compiled kernel against its twin, at the sizes of Qwen3.5-27B, DeepSeek-V3 and DeepSeek-V4-Flash."""

import pytest
import torch
from torch import bfloat16, float32

from hybridcheck_kernels import load_ops
from hybridcheck_kernels.fp8 import Format
from test_kernels import places, random_words, split_pool
from test_model_kernels import TWINS, Inputs, assert_matches_twin

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

MODEL_SIZES = [
    ("causal_conv", (10_240, 4)),
    ("gated_delta", (16, 48, 128, 128)),
    ("paged_attention", (24, 4, 256, 256)),
    ("latent_attention", (128, 512, 64)),
    ("compress", (4, 512, True)),
    ("compress", (4, 128, True)),
    ("compress", (128, 512, False)),
    ("choose_entries", (64, 128, 4, 512)),
    ("sparse_attention", (64, 512, 128, 4, 512)),
]
FORMATS = [(Format(448, 64, 64), (144, 2)), (Format(128, 0, None), (32, 1))]
KV_WORDS, STATE_WORDS = 4 * 256, 48 * 128 * 128
REQUESTS = [(2500, 3), (9, 0), (0, 300), (1023, 1)]


def move_words(ops):
    """Calls every kernel that is not a model's, and returns all that they wrote."""
    rows, written = places([7, 2, 5], 1)[0], []
    for words in (KV_WORDS, STATE_WORDS):
        live, pool = random_words(1, 2, 8, words), random_words(2, 8, 2, words)
        ops.save_checkpoints(live, rows, pool, rows - 1)
        ops.restore_checkpoints(live, rows - 2, pool, rows)
        ops.pack_page(live, rows, pool[:3])
        ops.unpack_page(live, rows, pool[4:7])
        written += [live, pool]
    written.append(ops.paged_read(random_words(1, 2, 8, KV_WORDS), rows, random_words(2, 2, KV_WORDS)))
    for form, words in FORMATS:
        (pool, data, scales), where = split_pool(1, 2, *words), places([31, 4, 17])
        ops.scatter_rows(data, scales, *places([0, 1, 2]), ops.gather_rows(data, scales, *where))
        ops.store_fp8(data[1], scales[1], *where, form, random_words(3, 3, form.fp8_dims + form.rotary_dims) / 2**30)
        written += [pool, ops.load_fp8(data[1], scales[1], *where, form)]
    return written


@pytest.mark.parametrize(("dtype", "tolerance"), [(float32, 1e-4), (bfloat16, 2**-7)], ids=str)
@pytest.mark.parametrize(("name", "sizes"), MODEL_SIZES, ids=str)
def test_a_model_kernel_matches_its_twin(name, sizes, dtype, tolerance):
    assert_matches_twin(name, getattr(Inputs(REQUESTS, dtype), name)(*sizes), tolerance)


def test_the_other_kernels_give_their_twins_bits():
    torch.testing.assert_close(move_words(load_ops("triton")), move_words(TWINS), rtol=0, atol=0)


def test_kernels_reach_past_two_to_the_31_elements():
    ops, far = load_ops("triton"), 2**31 // (8 * 256)
    arguments = Inputs(REQUESTS, bfloat16).paged_attention(24, 4, 256, 256)
    near = torch.cat([arguments["keys"], arguments["values"]], dim=2)
    pool = near.new_empty(far + len(near), 4, 512)
    pool[far:] = near
    arguments |= {"table": arguments["table"] + far, "keys": pool[..., :256], "values": pool[..., 256:]}
    assert_matches_twin("paged_attention", arguments, 2**-7)

    # The copies do not mind the element type, and 16 bits halve the memory that this needs.
    live, rows = pool.view(torch.int16).view(1, len(pool), -1), arguments["table"][0, :64]
    page = live.new_empty(len(rows), 1, live.shape[2])
    ops.pack_page(live, rows, page)
    assert torch.equal(page[:, 0], live[0, rows])
    ops.unpack_page(live, rows.flip(0), page)
    assert torch.equal(page[:, 0], live[0, rows.flip(0)])
