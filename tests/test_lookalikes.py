"""Prompts that nearly collide: what a case can say, what is generated, and the weak keys that they show."""

import shutil
from collections import Counter
from pathlib import Path
from random import Random

import msgspec
import numpy as np
import pytest

from hybridcheck.checks.oracle import Oracle
from hybridcheck.schedule.case import MAX_VOCAB_SIZE, Verbatim
from hybridcheck.schedule.features import FEATURES, features_of, models_of
from hybridcheck.schedule.generate import FamilyGenerator
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.lookalikes import LOOKALIKE_BYTES, lookalikes
from hybridcheck.schedule.generate.recipe import small_recipe
from support import EXAMPLE, ROOT, make_full_case

PAGE = "tokens[end - self.block_size : end]"
WEAK_KEYS = {
    "no order": f"sorted({PAGE})",
    "16 bits": f"[token & 0xFFFF for token in {PAGE}]",
    "no first token": f"{PAGE}[1:]",
    "no last token": f"{PAGE}[:-1]",
}


def case_of(*prompts):
    prompts = msgspec.to_builtins(prompts)
    return make_full_case(
        *({"submit": {"id": str(index), "prompt": each, "max_new_tokens": 1}} for index, each in enumerate(prompts))
    )


def tokens_of(*prompts):
    return [request.prompt for request in Oracle(case_of(*prompts), "witness").requests.values()]


def test_a_stream_can_be_read_from_another_position_and_raised():
    moved, raised = {"stream": "A", "start": 0, "length": 3}, {"stream": "A", "length": 2, "plus": 1 << 16}
    plain, edited = tokens_of([["A", 8]], [["A", 3], moved, raised])
    assert edited.tolist() == [*plain[:3], *plain[:3], *plain[6:] + (1 << 16)]


def test_only_the_witness_takes_large_ids_and_an_engine_is_with_change_them():
    small, large = case_of([{"tokens": [4095]}]), case_of([{"tokens": [MAX_VOCAB_SIZE - 1]}])
    assert ("large-ids" in features_of(small), models_of(large)) == (False, ("witness",))
    assert [Oracle(case, "witness").plan("normal").vocab_size for case in (small, large)] == [4096, MAX_VOCAB_SIZE]


@pytest.mark.parametrize(
    "segment",
    [{"stream": "A"}, {"tokens": [1], "plus": 1}, {"media": "x", "length": 2, "start": 0}, {"tokens": [1 << 18]}],
)
def test_a_segment_that_says_too_little_or_too_much_is_refused(segment):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(segment, Verbatim)


@pytest.mark.parametrize("page", [1, 2, 5])
def test_each_differs_in_one_page_that_could_be_hit(page):
    random, prompt, counts = Random(page), (("A", 12), Verbatim(media="x", length=3), ("B", 9)), Counter()
    for _ in range(20):
        alike = [*lookalikes(prompt, {}, page, Choices(random.randbytes(LOOKALIKE_BYTES)), True)]
        original, *others = tokens_of(prompt, *alike)
        for other in others:
            [edited] = {*(np.flatnonzero(original != other) // page)}
            assert (edited + 1) * page < len(original)
        counts[len(others)] += 1
    assert max(counts) == (4 if page > 1 else 3)


def test_large_ids_are_drawn_only_for_a_target_that_has_them():
    random = Random(0)
    recipes = [small_recipe(random) for _ in range(100)]
    for features in (FEATURES, FEATURES - {"large-ids"}):
        drawn = {feature for each in recipes for feature in features_of(FamilyGenerator("full", features).build(each))}
        assert ("large-ids" in drawn) == ("large-ids" in features)


@pytest.mark.parametrize("key", WEAK_KEYS.values(), ids=WEAK_KEYS)
def test_the_written_case_and_a_search_each_find_a_weak_key(cli, key):
    for name in ("block_cache.py", "block_adapter.py"):
        shutil.copy(EXAMPLE / name, name)
    text = Path("block_cache.py").read_text()
    assert PAGE in text
    Path("block_cache.py").write_text(text.replace(PAGE, key))
    target = ("--target", "block_adapter:BlockAdapter")
    status, output = cli("verify", ROOT / "cases/full/lookalikes.yaml", *target)
    assert (status, "hit.undue.device" in output) == (1, True), output
    status, output = cli("fuzz", *target, "--seed", 0, "--schedules", 100, "--stop-at-first")
    assert status == 1, output
