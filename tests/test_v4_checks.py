"""The DeepSeek-V4 checks can fail: each planted fault breaks one invariant, and is named for it."""

import pytest

from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.compressed import Compressed
from hybridcheck_engine.kinds.request_ring import RequestRing
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.tiers.hicache import HiCache
from support import COLD_TIERS, HICACHE, make_v4_case, signatures, submit, wrap

WARM = [submit("a", 43), "drain"]
REPEAT = make_v4_case(*WARM, submit("b", 43))
BRANCH = make_v4_case(*WARM, submit("b", 20), "drain", submit("c", 20), chunked_prefill_size=64)
FROM_HOST = make_v4_case(*WARM, {"evict": "device"}, submit("b", 43), host_pages=16)
FROM_STORAGE = make_v4_case(
    *WARM,
    *COLD_TIERS,
    submit("b", 43, delay={"prefetch": [9]}),
    **HICACHE,
    hicache_storage_prefetch_policy="wait_complete",
)
SLOW_OFFLOAD = make_v4_case(submit("a", 43, delay={"offload": [9]}), host_pages=16, window_tokens=40)


def skip(original, *arguments):
    return None


def forgetting_the_branch_point(original, cache, sequence):
    sequence.branch_point = 0
    return original(cache, sequence)


def resuming_from_a_tombstone(original, cache, sequence):
    cache._admit(sequence, cache.tree.walk(sequence, sequence.num_tokens - 1))


FAULTS = {
    "hit.undue.device": (BRANCH, "normal", EagerCoordinator, "match", resuming_from_a_tombstone),
    "hit.kept.device": (FROM_HOST, "normal", EagerCoordinator, "flush", skip),
    "hit.resumable.device": (BRANCH, "normal", EagerCoordinator, "after_prefill", forgetting_the_branch_point),
    "hit.dropped.host": (FROM_HOST, "normal", HiCache, "_write_through", skip),
    "hit.promise": (FROM_STORAGE, "pd", HiCache, "promise", lambda promise, *arguments: promise(*arguments) + 8),
    "state.resumed.c4": (FROM_HOST, "normal", Compressed, "unpack", skip),
    "state.resumed.window": (REPEAT, "pd", Window, "unpack", skip),
    "state.resumed.c128_ring": (REPEAT, "pd", RequestRing, "unpack", skip),
    "accounting.handoff": (REPEAT, "pd", RequestRing, "last_pages", lambda *arguments: []),
    "accounting.leak.window-pages": (REPEAT, "normal", Window, "_free", skip),
    "accounting.leak.request-rows": (REPEAT, "normal", RequestRing, "release", lambda _, ring, who: ring._row.pop(who)),
    "accounting.overcommitted": (FROM_STORAGE, "normal", HiCache, "is_waiting", skip),
    "accounting.count.references-to-window-page": (
        SLOW_OFFLOAD,
        "normal",
        Window,
        "unpin",
        lambda _, kind, node: kind._pinned.pop(),
    ),
}


@pytest.mark.parametrize("signature", FAULTS)
def test_a_planted_fault_is_named(monkeypatch, signature):
    case, mode, owner, method, replacement = FAULTS[signature]
    assert signatures(case, mode=mode) == []
    wrap(monkeypatch, owner, method, replacement)
    assert signature in signatures(case, mode=mode)
