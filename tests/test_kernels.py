"""Each kernel against its twin: compiled if there is a GPU, and otherwise in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridcheck_kernels import load_ops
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

    due_live, due_records = (memory.clone() for memory in start)
    for row, slot in zip(rows, slots, strict=True):
        if name in ("save_checkpoints", "pack_page"):
            due_records[slot, :, padding:] = due_live[:, row, padding:]
        else:
            due_live[:, row, padding:] = due_records[slot, :, padding:]

    for ops in (TWINS, load_ops(KERNELS)):
        live, records = (memory.clone() for memory in start)
        view = records[..., padding:]
        place = [view[:count]] if is_page else [view, torch.tensor(slots, device=DEVICE)]
        getattr(ops, name)(live[..., padding:], torch.tensor(rows, device=DEVICE), *place)
        assert torch.equal(live, due_live)
        assert torch.equal(records, due_records)


@settings(max_examples=25)
@given(**shapes)
def test_paged_read_matches_its_twin(layers, words, padding, order, count):
    kv, scale = random_words(1, layers, NUM_ROWS, words + padding)[..., padding:], random_words(2, layers, words)
    slots = torch.tensor(order[:count], device=DEVICE)
    assert torch.equal(load_ops(KERNELS).paged_read(kv, slots, scale), TWINS.paged_read(kv, slots, scale))
