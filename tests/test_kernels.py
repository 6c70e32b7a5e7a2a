"""Each kernel against its twin: compiled if there is a GPU, and otherwise in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridcheck_kernels import load_ops
from hybridcheck_kernels.fp8 import Format
from support import DEVICE, KERNELS

TWINS = load_ops("torch")
NUM_ROWS = 40

shapes = {
    "layers": st.integers(1, 3),
    "words": st.sampled_from([1, 3, 4, 33, 146, 4100]),
    "padding": st.sampled_from([0, 5]),
    "order": st.permutations(range(NUM_ROWS)),
    "count": st.integers(1, 9) | st.just(NUM_ROWS),
}


def random_words(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31, shape, generator=generator).int().to(DEVICE)


@pytest.mark.parametrize("name", ["save_checkpoints", "restore_checkpoints", "pack_page", "unpack_page"])
@settings(max_examples=12)
@given(**shapes)
def test_copies_move_the_named_rows_and_touch_nothing_else(name, layers, words, padding, order, count):
    rows, is_page = order[:count], name.endswith("page")
    slots = range(count) if is_page else order[::-1][:count]
    start = random_words(1, layers, NUM_ROWS, words + padding), random_words(2, NUM_ROWS, layers, words + padding)

    expected_live, expected_records = (memory.clone() for memory in start)
    for row, slot in zip(rows, slots, strict=True):
        if name in ("save_checkpoints", "pack_page"):
            expected_records[slot, :, padding:] = expected_live[:, row, padding:]
        else:
            expected_live[:, row, padding:] = expected_records[slot, :, padding:]

    for ops in (TWINS, load_ops(KERNELS)):
        live, records = (memory.clone() for memory in start)
        view = records[..., padding:]
        place = [view[:count]] if is_page else [view, torch.tensor(slots, device=DEVICE)]
        getattr(ops, name)(live[..., padding:], torch.tensor(rows, device=DEVICE), *place)
        assert torch.equal(live, expected_live)
        assert torch.equal(records, expected_records)


@settings(max_examples=25)
@given(**shapes)
def test_paged_read_matches_its_twin(layers, words, padding, order, count):
    kv, scale = random_words(1, layers, NUM_ROWS, words + padding)[..., padding:], random_words(2, layers, words)
    slots = torch.tensor(order[:count], device=DEVICE)
    assert torch.equal(load_ops(KERNELS).paged_read(kv, slots, scale), TWINS.paged_read(kv, slots, scale))


def split_pool(seed, layers, data_words, scale_words, rows_per_page=5):
    """A pool of random words with 3 words of padding to a page, and its two views."""
    pool = random_words(seed, layers, NUM_ROWS // rows_per_page, rows_per_page * (data_words + scale_words) + 3)
    data, scales, _ = pool.split([rows_per_page * data_words, rows_per_page * scale_words, 3], dim=2)
    return pool, data.unflatten(2, (rows_per_page, data_words)), scales.unflatten(2, (rows_per_page, scale_words))


def places(rows, rows_per_page=5):
    index = torch.tensor(rows, device=DEVICE)
    return index // rows_per_page, index % rows_per_page


@settings(max_examples=20)
@given(shapes["layers"], st.sampled_from([(3, 1), (144, 2), (32, 1), (2048, 0)]), shapes["order"], shapes["count"])
def test_sidecar_rows_are_split_into_data_and_scales_and_touch_nothing_else(layers, words, order, count):
    data_words, scale_words = words
    rows = random_words(2, layers, count, data_words + scale_words)
    expected = split_pool(1, layers, *words)[0]
    for i, (page, offset) in enumerate(divmod(row, 5) for row in order[:count]):
        expected[:, page, offset * data_words :][:, :data_words] = rows[:, i, :data_words]
        expected[:, page, 5 * data_words + offset * scale_words :][:, :scale_words] = rows[:, i, data_words:]

    for ops in (TWINS, load_ops(KERNELS)):
        pool, data, scales = split_pool(1, layers, *words)
        ops.scatter_rows(data, scales, *places(order[:count]), rows)
        assert torch.equal(pool, expected)
        assert torch.equal(ops.gather_rows(data, scales, *places(order[:count])), rows)


def awkward_values(dims):
    """Random rows of many magnitudes, zeros, every e4m3 halfway point, and largest values around a scale's step."""
    generator = torch.Generator().manual_seed(dims)
    rows = torch.randn(NUM_ROWS, dims, generator=generator) * 2.0 ** torch.arange(-30, 10)[:, None]
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    rows[:9] = ((grid[1:] + grid[:-1]) / 2).repeat(dims)[: 9 * dims].view(9, dims)
    rows[:9, ::16] = 448
    rows[9:12] = 1 + 2.0**-8  # halfway between two bf16 values
    rows[9:12, ::16] = torch.tensor([448.0]).nextafter(torch.tensor([[0.0], [448.0], [500.0]]))
    rows[12] = 0
    return (rows * torch.tensor([1, -1]).repeat(dims // 2)).to(DEVICE)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (Format(448, 64, 64), (144, 2)),
        (Format(32, 8, 16), (12, 1)),
        (Format(128, 0, None), (32, 1)),
        (Format(16, 0, None), (4, 1)),
    ],
)
def test_fp8_kernels_give_their_twins_bits_and_lose_only_rounding(form, words):
    values, where = awkward_values(form.fp8_dims + form.rotary_dims), places(range(NUM_ROWS - 1, -1, -1))
    results = []
    for ops in (TWINS, load_ops(KERNELS)):
        pool, data, scales = split_pool(1, 1, *words)
        ops.store_fp8(data[0], scales[0], *where, form, values)
        results.append((pool, ops.load_fp8(data[0], scales[0], *where, form)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    largest = values.abs().amax(1, keepdim=True).clamp_min(1e-4)
    assert ((results[0][1] - values).abs() <= values.abs() / 16 + largest / 2**17).all()
