"""A walk from the anchor against a walk from the root."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridcheck.schedule.files import with_config
from hybridcheck.schedule.generate import cases
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.tree import PageNode
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.events import Audit, Cells, Hits, Matched, Moved
from support import check, events_of, make_v4_case, play, submit, wrap

# Recency is what may differ, so there is room enough for it never to matter.
AMPLE = {"device_tokens": 1 << 15, "window_tokens": None, "page_size": 8, "compress_ratios": [2, 8]}


def tainted_anchors(cache, sequence):
    """Nodes that are gone, spell other tokens or another namespace, or are not held by this request."""
    gone = [
        PageNode(node.key, None, node.start, node.end, node.slots, node.units, node.origin) for node in sequence.path
    ]
    return gone + [node for node in cache.tree.nodes.values() if node not in sequence.path]


def observe(case, mode, choices=()):
    """Hits, and after every step each slot's owner, the tree's contents and the lock counts."""
    insert, remaining = EagerCoordinator.insert, list(choices)

    def taint_and_insert(cache, sequence, end):
        if remaining and (candidates := tainted_anchors(cache, sequence)):
            sequence.anchor = candidates[remaining.pop() % len(candidates)]
        insert(cache, sequence, end)

    with mock.patch.object(EagerCoordinator, "insert", taint_and_insert):
        run = play(case, mode=mode)
    assert not run.trace.failure
    books = [
        (
            [{owner: np.asarray(slots).tolist() for owner, slots in pool.owners.items()} for pool in audit.pools],
            sorted(audit.tallies, key=repr),
            sorted(audit.entries, key=repr),
        )
        for audit in events_of(run, Audit)
    ]
    cells = [{name: words.tobytes() for name, words in event.components.items()} for event in events_of(run, Cells)]
    return events_of(run, Matched), books, cells


@settings(max_examples=40)
@given(
    cases("deepseek_v4", frozenset({"pause", "namespace", "mtp"}), AMPLE),
    st.sampled_from(["normal", "pd"]),
    st.lists(st.integers(0, 99), max_size=12),
)
def test_anchored_and_root_walks_agree_even_if_the_anchor_is_invalid(case, mode, choices):
    from_root = observe(with_config(case, {"anchored_walk": "never"}), mode)
    assert observe(with_config(case, {"anchored_walk": "always"}), mode, choices) == from_root


def test_an_anchor_that_is_not_revalidated_would_be_noticed(monkeypatch):
    case = make_v4_case(submit("a", 43), "drain", submit("b", 20, "B"), anchored_walk="always")
    from_root = observe(case, "normal")
    assert observe(case, "normal", [7] * 9) == from_root
    monkeypatch.setattr(EagerCoordinator, "_anchor", lambda cache, sequence: sequence.anchor)
    with pytest.raises(AssertionError):
        assert observe(case, "normal", [7] * 9) == from_root


@pytest.mark.parametrize(("walk", "is_touched"), [("always", False), ("never", True)])
def test_inserts_from_an_anchor_leave_the_reused_prefix_alone(monkeypatch, walk, is_touched):
    seen = []

    def note(original, worker, *arguments):
        original(worker, *arguments)
        seen.append([(node.last_used, node.num_hits) for node in worker.cache.tree.nodes.values() if node.end <= 40])

    for method in ("_start", "audit"):
        wrap(monkeypatch, Worker, method, note)
    config = {"anchored_walk": walk, "host_pages": 16, "hicache_write_policy": "write_through_selective"}
    run = play(make_v4_case(submit("a", 43), "drain", submit("b", 60, max_new_tokens=1), **config))
    after_the_match = seen[-5]
    assert (seen[-1] != after_the_match) == is_touched
    assert bool(events_of(run, Moved)) == is_touched


def test_the_window_above_an_anchor_still_counts():
    """With a window of two pages, a tombstone just above the anchor's page rules that page out."""
    steps = [submit("a", 49), "drain", submit("b", 33), "drain", submit("c", 33)]
    result = check(make_v4_case(*steps, sliding_window=12, chunked_prefill_size=64, anchored_walk="always"))
    assert not result.findings
    assert [answer.hits for answer in result.answers] == [Hits(), Hits(), Hits(32)]
