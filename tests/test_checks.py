"""Each check, in a run where it must fail. Faults are planted from outside; the same case passes without them."""

import dataclasses

import msgspec
import pytest
import torch

from hybridcheck.checks import lockstep
from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.memory import SlotAllocator
from hybridcheck_engine.pd.workers import PrefillWorker
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.stack import KVStack
from hybridcheck_engine.store.posix import PosixStage
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from hybridcheck_engine.tiers.host_pool import HostPool
from hybridcheck_engine.tree import PageTree
from hybridcheck_engine.worker import Worker
from hybridcheck_reference.events import Finished, Hits
from support import DISK, HOST, check, make_case, signatures, submit, wrap

REPEAT = make_case(submit("a", 39), "drain", submit("b", 39))
FROM_HOST = make_case(submit("a", 39), "drain", {"evict": "device"}, submit("b", 39), **HOST)
FROM_DISK = make_case(submit("a", 39), "drain", {"evict": "device"}, {"evict": "host"}, submit("b", 39), **DISK)
DAMAGED = make_case(submit("a", 39), "drain", {"damage_storage": 0}, *FROM_DISK.steps[2:], **DISK)
CROWDED = make_case(*[step for name in "abcd" for step in (submit(name, 39, name), "drain")])


def skip(original, *arguments):
    return None


def fail(original, *arguments):
    raise OSError("planted")


def altering(kind, **changes):
    def take_events(original, worker):
        return [msgspec.structs.replace(e, **changes) if isinstance(e, kind) else e for e in original(worker)]

    return take_events


def changing_tokens(original, *arguments):
    return [output._replace(tokens=[token ^ 1 for token in output.tokens]) for output in original(*arguments)]


def changing_first_token(original, worker):
    return [dataclasses.replace(page, first_token=page.first_token and 1) for page in original(worker)]


def losing_conv(original, live, sequence, *arguments):
    original(live, sequence, *arguments)
    live.read(sequence)[0].zero_()


def reading_in_reverse(original, stack, *arguments):
    ops, hardware = stack.hardware.ops, stack.model.hardware
    wrong = dataclasses.replace(ops, paged_read=lambda kv, slots, scale: ops.paged_read(kv, slots[::-1], scale))
    stack.model.hardware = dataclasses.replace(hardware, ops=wrong)
    return original(stack, *arguments)


def freeing_twice(original, allocator, slots):
    original(allocator, slots)
    original(allocator, slots)


def evicting_early(original, cache, sequence, count):
    cache.flush()
    original(cache, sequence, count)


def evicting_newest(original, tree, is_useful):
    return original(tree, lambda node: -node.last_used)


def stopping_early(original, sequence, tokens):
    original(sequence, tokens)
    sequence.reason = "length"


def giving_up(original, sequence, tokens):
    sequence.reason = "error"


def pausing_for_ever(original, worker):
    original(worker)
    for name in worker.sequences:
        worker.pause(name)


def sending_twice(original, worker):
    pages = original(worker)
    for page in pages:
        worker.sequences[page.request].num_in_flight += 1
    return pages * 2


def loading_unchecked(original, *arguments):
    original(*arguments)
    return True


def not_waiting(original, tiers, sequence):
    original(tiers, sequence)
    tiers.transfers.in_flight.clear()
    sequence.num_in_flight = 0


FAULTS = {
    "token.reference": (REPEAT, KVStack, "forward", changing_tokens),
    "token.first-token-handoff": (REPEAT, PrefillWorker, "take_pages", changing_first_token),
    "token.count": (REPEAT, Sequence, "append", stopping_early),
    "state.resumed.kv": (REPEAT, FullKV, "duplicate", skip),
    "state.resumed.conv": (REPEAT, LinearState, "restore", losing_conv),
    "state.written.conv": (REPEAT, LinearState, "write", skip),
    "state.written.logits": (REPEAT, KVStack, "forward", reading_in_reverse),
    "hit.lost.device": (REPEAT, PageTree, "walk", lambda original, *arguments: []),
    "hit.lost.host": (FROM_HOST, HostPool, "is_ready", skip),
    "hit.dropped.device": (CROWDED, Coordinator, "extend", evicting_early),
    "hit.dropped.host": (
        FROM_HOST,
        HostPool,
        "unpin",
        lambda original, pool, pages: [original(pool, pages), pool.flush()],
    ),
    "hit.kept.device": (FROM_HOST, Coordinator, "flush", skip),
    "hit.resumable.device": (REPEAT, Recurrent, "publish", skip),
    "hit.chunk": (REPEAT, Recurrent, "cut", lambda original, kind, sequence, end: end),
    "hit.checkpoint": (REPEAT, Recurrent, "_find_small_slot", skip),
    "hit.reported.device.too-high": (REPEAT, Worker, "take_events", altering(Finished, hits=Hits(36))),
    "hit.reported.host.too-low": (FROM_HOST, Worker, "take_events", altering(Finished, hits=Hits())),
    "hit.split": (FROM_DISK, Worker, "take_events", altering(Finished, hits=Hits(host=36))),
    "hit.prefetch-verdict": (DAMAGED, PosixStage, "_read_shard", loading_unchecked),
    "hit.backup-verdict": (FROM_DISK, PosixStage, "write", fail),
    "hit.missing-backup": (make_case(submit("a", 39), **DISK), CpuCache, "_back_up", skip),
    "hit.unfinished-offload": (FROM_HOST, CpuCache, "offload", not_waiting),
    "accounting.leak.KV-slots": (REPEAT, Coordinator, "_free", skip),
    "accounting.leak.request-rows": (REPEAT, SlotAllocator, "free", skip),
    "accounting.two-owners.KV-slots": (REPEAT, SlotAllocator, "free", freeing_twice),
    "accounting.range.KV-slots": (REPEAT, SlotAllocator, "free", lambda original, pool, slots: original(pool, -1)),
    "accounting.count.references-to-node": (REPEAT, PageTree, "let_go", skip),
    "accounting.count.references-to-host-page": (FROM_HOST, HostPool, "unpin", skip),
    "accounting.handoff": (REPEAT, PrefillWorker, "take_pages", sending_twice),
    "crash.OSError.test_checks.py:fail.95c2": (REPEAT, Coordinator, "release", fail),
    "crash.ended.error": (REPEAT, Sequence, "append", giving_up),
    "hang.no-progress": (REPEAT, Worker, "step", pausing_for_ever),
    "hang.lost": (REPEAT, Worker, "submit", skip),
}


@pytest.mark.parametrize("signature", FAULTS)
def test_the_check_fails(signature, monkeypatch):
    case, *fault = FAULTS[signature]
    mode = "pd" if fault[0] is PrefillWorker else "normal"
    assert signatures(case, mode=mode) == []
    wrap(monkeypatch, *fault)
    assert signature in signatures(case, mode=mode)


def test_a_cache_that_never_hits_has_perfect_tokens_and_does_not_pass(monkeypatch):
    healthy = check(REPEAT)
    wrap(monkeypatch, Recurrent, "can_publish", skip)
    forgetful = check(REPEAT)
    assert [answer.tokens for answer in forgetful.answers] == [answer.tokens for answer in healthy.answers]
    assert [finding.kind for finding in forgetful.findings] == ["hit"]


def test_the_wrong_victim_is_a_finding_before_anyone_misses_it(monkeypatch):
    wrap(monkeypatch, PageTree, "pop_leaf", evicting_newest)
    [finding] = check(CROWDED).findings
    assert finding.message == "the device tier lacks request c's page that ends at 32, which the policy keeps"


def test_a_pool_larger_than_the_config_says_is_a_finding(monkeypatch):
    def roomy(original, worker, options):
        original(
            worker, dataclasses.replace(options, config=msgspec.structs.replace(options.config, device_tokens=999))
        )

    wrap(monkeypatch, Worker, "__init__", roomy)
    assert signatures(make_case(submit("a", 90), submit("b", 90, "B"))) == ["accounting.overcommitted"]


def test_sharing_across_namespaces_is_a_finding(monkeypatch):
    def anonymous(original, worker, request):
        original(worker, msgspec.structs.replace(request, namespace=""))

    wrap(monkeypatch, Worker, "submit", anonymous)
    assert signatures(make_case(submit("a", 39), "drain", submit("b", 39, namespace="x"))) == ["hit.undue.device"]


@pytest.mark.parametrize(("mode", "key"), [("normal", "expect"), ("pd", "expect"), ("pd", "expect_decode")])
def test_an_unmet_expectation_is_a_hit_finding(mode, key):
    case = make_case(submit("a", 39), "drain", submit("b", 39, **{key: {"device": 32}}))
    assert signatures(case, mode=mode) == ["hit.expect.device"]


@pytest.mark.parametrize(
    ("fault", "content"),
    [
        ((FullKV, "duplicate", skip), "memory that was never written"),
        ((LinearState, "restore", losing_conv), "zeros"),
        (
            (
                LinearState,
                "restore",
                lambda original, live, sequence, records, slot: original(live, sequence, records, 0),
            ),
            "request a's conv for position 13, layer 0",
        ),
    ],
)
def test_a_wrong_cell_is_named(fault, content, monkeypatch):
    wrap(monkeypatch, *fault)
    case = REPEAT if "request" not in content else make_case(submit("a", 33), "drain", submit("b", 39))
    assert f"The cell holds {content}." in check(case).findings[0].details


def test_freed_memory_is_poisoned(monkeypatch):
    def evicting_first(original, kv, source, target):
        kv.poison(source)
        original(kv, source, target)

    wrap(monkeypatch, FullKV, "duplicate", evicting_first)
    for model in ("witness", "real"):
        assert "The cell holds memory that had been freed." in check(REPEAT, model).findings[0].details


def test_the_real_model_reports_a_lost_conv_window(monkeypatch):
    wrap(monkeypatch, LinearState, "restore", losing_conv)
    assert signatures(REPEAT, "real")[0] == "state.resumed.conv"


def test_a_copy_that_is_wrong_within_the_bound_is_a_finding(monkeypatch):
    def lossy(original, kv, source, target):
        original(kv, source, target)
        kv.rows[0, target[0], 0] ^= 1

    wrap(monkeypatch, FullKV, "duplicate", lossy)
    assert signatures(REPEAT, "real") == ["state.copied.kv"]


def test_a_flip_at_a_near_tie_is_neither_a_finding_nor_a_pass(monkeypatch):
    def runner_up(original, worker, sequence, output, *rest):
        best, second = output.logits.view(torch.float32)[-1].topk(2).indices.tolist()
        logits = output.logits.view(torch.float32)[-1]
        output = output._replace(tokens=[second]) if logits[best] - logits[second] < 0.1 else output
        return original(worker, sequence, output, *rest)

    wrap(monkeypatch, Worker, "_commit", runner_up)
    steps = [submit("a", 9, max_new_tokens=16)]
    coarse = check(make_case(*steps, linear_att_ssm_data_type="bfloat16"), "real")
    assert coarse.findings == []
    assert "near-tie" in coarse.doubts[0]
    assert signatures(make_case(*steps), "real") == ["token.reference"]


def test_a_fault_in_the_harness_is_not_a_finding(monkeypatch):
    wrap(monkeypatch, lockstep.Lockstep, "follow", fail)
    with pytest.raises(OSError, match="planted"):
        check(REPEAT)
