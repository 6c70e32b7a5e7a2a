"""One flipped bit in any DeepSeek-V4 component, in any tier, is reported, or refused by a checksum and recomputed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridcheck.targets.bundled import BundledSession
from hybridcheck_engine.pd.workers import PrefillWorker
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.events import Hits
from support import COLD_TIERS, HICACHE, check, flip, make_v4_case, submit, wrap

CACHED = [
    *((component, part) for component in ("window", "c4", "key", "c128") for part in ("data", "scales")),
    ("c4_ring", "data"),
    ("key_ring", "data"),
]
ALL = [*CACHED, ("c128_ring", "data")]
bits = st.integers(0, 2**40)


def last_row(worker, record, component, part, offset=-1):
    """Where a host record or a PD page keeps that part of a row of its last page, [layer, word]."""
    kind = worker.stack.kind_of[component]
    pool, names = kind.pools[component], list(kind.pools)
    page = record.view(-1, sum(kind._page_words))[-1].split(kind._page_words)[names.index(component)]
    view = getattr(pool, part)
    start = view.storage_offset() + offset % pool.rows_per_page * view.shape[3]
    return page.view(len(view), -1)[:, start : start + view.shape[3]]


def host_page(worker, component):
    pool = worker.tiers._pool_of[worker.stack.kind_of[component]]
    return max(pool.pages.values(), key=lambda page: page.end)


def assert_reported(result, component):
    found = {finding.signature for finding in result.findings}
    assert found & {f"state.resumed.{component}", f"state.written.{component}"}, found


def flip_before_b(monkeypatch, corrupt):
    def submit_b(original, worker, request):
        if request.id == "b":
            corrupt(worker)
        original(worker, request)

    wrap(monkeypatch, Worker, "submit", submit_b)


@pytest.mark.parametrize(("component", "part"), CACHED)
@settings(max_examples=6)
@given(bit=bits)
def test_on_the_device(component, part, bit):
    def corrupt(worker):
        kind, node = worker.stack.kind_of[component], max(worker.cache.tree.nodes.values(), key=lambda node: node.end)
        row = getattr(kind.pools[component], part)[:, kind.page_of(node), -1]
        flip(row.chunk(2, dim=1)[0] if "ring" in component else row, bit)  # a finished group's B half is never read

    with pytest.MonkeyPatch.context() as monkeypatch:
        flip_before_b(monkeypatch, corrupt)
        result = check(make_v4_case(submit("a", 43), "drain", submit("b", 43)))
    assert_reported(result, component)
    assert any(finding.kind == "token" for finding in result.findings)


@pytest.mark.parametrize(("component", "part"), CACHED)
@settings(max_examples=6)
@given(bit=bits)
def test_on_the_host(component, part, bit):
    def corrupt(worker):
        flip(last_row(worker, host_page(worker, component).parts()[0][1][0], component, part), bit)

    with pytest.MonkeyPatch.context() as monkeypatch:
        flip_before_b(monkeypatch, corrupt)
        result = check(make_v4_case(submit("a", 43), "drain", {"evict": "device"}, submit("b", 43), host_pages=16))
    assert_reported(result, component)


@pytest.mark.parametrize(("component", "part"), CACHED)
def test_in_storage_the_checksum_refuses_it_and_the_prompt_is_recomputed(monkeypatch, component, part):
    def damage(original, session, bit):
        page = host_page(session.engine, component)
        record = page.parts()[0][1][0]
        offset = last_row(session.engine, record, component, part).storage_offset() - record.storage_offset()
        original(session, 32 * offset)

    wrap(monkeypatch, BundledSession, "damage_storage", damage)
    steps = [submit("a", 43), "drain", {"damage_storage": 0}, *COLD_TIERS, submit("b", 43)]
    result = check(make_v4_case(*steps, **HICACHE))
    assert not result.findings
    assert (result.answers[1].hits, result.paths["damaged file"]) == (Hits(), 1)


@pytest.mark.parametrize(("component", "part"), ALL)
@settings(max_examples=4)
@given(bit=bits)
def test_on_the_way_to_the_decode_worker(component, part, bit):
    def read_page(original, worker, page):
        words = original(worker, page).clone()
        kind = worker.stack.kind_of[component]
        if page.kind == kind.page_kind and page.kind != "kv":
            flip(last_row(worker, words, component, part, offset=2), bit)  # position 42's row
        elif page.kind == kind.page_kind and page.start == 0:
            flip(last_row(worker, words, component, part), bit)
        return words

    with pytest.MonkeyPatch.context() as monkeypatch:
        wrap(monkeypatch, PrefillWorker, "read_page", read_page)
        assert_reported(check(make_v4_case(submit("a", 43), pd_kv_page_size=8), mode="pd"), component)


@settings(max_examples=10)
@given(bit=bits)
def test_in_a_running_requests_c128_ring(bit):
    def corrupt(worker):
        ring = worker.stack.kind_of["c128_ring"]
        flip(ring.pools["c128_ring"].data[:, ring._row[worker.sequences["a"]], 1], bit)

    with pytest.MonkeyPatch.context() as monkeypatch:
        flip_before_b(monkeypatch, corrupt)
        result = check(make_v4_case(submit("a", 11, max_new_tokens=9), {"step": 1}, submit("b", 1, "B")))
    assert_reported(result, "c128")  # the entry that is pooled from it
