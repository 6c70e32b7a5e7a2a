"""The `mla` family's host layouts."""

from typing import get_args

import numpy as np
import pytest

from hybridcheck.schedule.files import with_config
from hybridcheck.targets.bundled import Bundled, BundledSession
from hybridcheck_reference.config import HostLayout
from hybridcheck_reference.weights.witness import witness_layout
from support import DEVICE, KERNELS, bundled_case, check, make_mla_case, play, submit, wrap


@pytest.mark.parametrize("layout", get_args(HostLayout))
def test_a_host_page_is_laid_out_as_sglang_lays_it_out(monkeypatch, layout):
    pages = []
    wrap(
        monkeypatch,
        BundledSession,
        "damage_storage",
        lambda _, s, bit: pages.extend(s.engine.tiers.pools[0].pages.values()),
    )
    case = make_mla_case(submit("a", 5, max_new_tokens=1), "drain", {"damage_storage": 0}, hicache_mem_layout=layout)
    rows = play(case).oracle.run("a", ()).components["kv"][:4]
    by_layer, split = rows.swapaxes(0, 1), -witness_layout(case.settings()).rotary_words
    expected = {
        "page_first": [rows],
        "page_first_direct": [by_layer],
        "page_first_kv_split": np.split(by_layer, [split], 2),
    }
    assert [bytes(buffer) for buffer in pages[0].buffers] == [tensor.tobytes() for tensor in expected[layout]]


@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("layout", get_args(HostLayout))
def test_every_tier_gives_the_references_tokens_in_every_layout(layout, mode):
    result = check(with_config(bundled_case("mla/hicache"), {"hicache_mem_layout": layout}), "real", mode)
    assert (result.findings, result.paths["disk restore"] > 0) == ([], True)


@pytest.mark.parametrize("layout", get_args(HostLayout))
def test_the_triton_kernels_take_every_layout(layout):
    steps = [submit("a", 9, max_new_tokens=1), "drain", {"evict": "device"}, submit("b", 9, max_new_tokens=1)]
    result = check(make_mla_case(*steps, hicache_mem_layout=layout), target=Bundled(DEVICE, KERNELS))
    assert (result.findings, result.answers[1].hits.host) == ([], 8)
