"""One flipped bit, anywhere that a request can read it, is never served silently."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridcheck_engine.pd.workers import PrefillWorker
from hybridcheck_engine.worker import Worker
from support import DISK, HOST, check, flip, make_case, submit, wrap

REPEAT = [submit("a", 39), "drain"]
bits = st.integers(0, 2**40)


def deepest(worker):
    return max(worker.cache.tree.nodes.values(), key=lambda node: node.end)


def cached_kv(worker, choice):
    slots = [slot for node in worker.cache.tree.nodes.values() for slot in node.slots]
    return worker.stack.kv.rows[:, slots[choice % len(slots)]]


def checkpoint(worker, choice):
    pool = worker.cache.kinds[1]._pool(deepest(worker).end)
    return pool.records[pool.in_tree[deepest(worker)]]


def host_part(kind_index):
    def part(worker, choice):
        pages = list(worker.tiers.pool.pages.values())
        # A restore reads every page's KV, but resumes from the last page's state alone.
        page = pages[choice % len(pages)] if kind_index == 0 else pages[-1]
        kind, [words] = page.parts()[kind_index]
        return words[: kind.page_words(page.end - page.start)]

    return part


def private_kv(worker, choice):
    slots = worker.sequences["b"].slots
    return worker.stack.kv.rows[:, slots[choice % len(slots)]]


def live(part):
    return lambda worker, choice: worker.stack.live.read(worker.sequences["b"])[part]


# Where, the steps before b arrives, b's length, and how many steps b has run by then.
PLACES = {
    "cached kv": (cached_kv, REPEAT, 39, 0),
    "small checkpoint": (checkpoint, REPEAT, 39, 0),
    "big checkpoint": (checkpoint, [submit("a", 33), "drain"], 39, 0),
    "host kv": (host_part(0), [*REPEAT, {"evict": "device"}], 39, 0),
    "host tail state": (host_part(1), [*REPEAT, {"evict": "device"}], 39, 0),
    "host big state": (host_part(1), [submit("a", 33), "drain", {"evict": "device"}], 39, 0),
    "kv in prefill": (private_kv, [], 39, 2),
    "kv in decode": (private_kv, [], 9, 3),
    "conv in prefill": (live(0), [], 39, 2),
    "conv in decode": (live(0), [], 9, 3),
    "ssm in prefill": (live(1), [], 39, 2),
    "ssm in decode": (live(1), [], 9, 3),
}


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=40)
@given(bit=bits, choice=st.integers(0, 99), dtype=st.sampled_from(["float32", "bfloat16"]), mtp=st.sampled_from([0, 2]))
def test_a_flip_in_memory_is_reported(place, bit, choice, dtype, mtp):
    find, history, length, num_steps = PLACES[place]
    b = submit("b", length, max_new_tokens=8, **{"accept": [1]} if mtp else {})
    case = make_case(*history, b, **HOST, linear_att_ssm_data_type=dtype, mtp_step=mtp)
    steps_of_b = []

    def step(original, worker):
        if "b" in worker.sequences:
            if len(steps_of_b) == num_steps:
                flip(find(worker, choice), bit)
            steps_of_b.append(True)
        original(worker)

    with pytest.MonkeyPatch.context() as patch:
        wrap(patch, Worker, "step", step)
        assert "state" in {finding.kind for finding in check(case).findings}


@settings(max_examples=60)
@given(bit=bits, start=st.sampled_from([0, 16, 32, 39]))
def test_a_flip_between_workers_is_reported(bit, start):
    def read_page(original, worker, page):
        words = original(worker, page).clone()
        if page.start == start:
            flip(words, bit)
        return words

    with pytest.MonkeyPatch.context() as patch:
        wrap(patch, PrefillWorker, "read_page", read_page)
        findings = check(make_case(submit("a", 39), pd_kv_page_size=16), mode="pd").findings
    assert findings[0].signature.startswith("state.resumed")


@settings(max_examples=60)
@given(bit=bits)
def test_a_flip_on_disk_is_refused_and_the_prompt_recomputed(bit):
    flush = [{"damage_storage": bit}, {"evict": "device"}, {"evict": "host"}]
    result = check(make_case(*REPEAT, *flush, submit("b", 39, expect={"host": 0, "storage": 0}), **DISK))
    assert result.findings == []
    assert result.paths["damaged file"] == 1
    assert result.answers[0].tokens == result.answers[1].tokens
