"""The rules for any cache: each rule in a run where it must fail, and in one where it must not."""

import pytest
from msgspec.structs import replace

from hybridcheck import Retains, events, load_case
from hybridcheck.schedule.case import under_policy
from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.tiers.host_pool import HostPool
from hybridcheck_engine.tiers.storage import Storage
from hybridcheck_engine.tree import PageTree
from support import (
    COLD_TIERS,
    DISK,
    HOST,
    INPUTS,
    ROOT,
    check,
    make_case,
    make_full_case,
    make_mla_case,
    make_v4_case,
    make_window_case,
    read_report,
    submit,
    wrap,
)

pytestmark = pytest.mark.usefixtures("in_process")

AGAIN = [submit("a", 39), "drain", submit("b", 39)]
EVICT = {"evict": "device"}
ROOMY = {"device_tokens": 512}


def bounded(case, mode="normal", target=None):
    result = check(case, mode=mode, target=target, uses_policy=False)
    return [finding.signature for finding in result.findings], result.examined["hits_owed"]


def never(*arguments):
    return []


@pytest.mark.parametrize("make", [make_case, make_full_case, make_v4_case, make_mla_case])
def test_a_declared_point_is_required(make, monkeypatch):
    case = make(*AGAIN, **ROOMY, host_pages=0, **({"hicache_storage_backend": None} if make is make_mla_case else {}))
    assert bounded(case) == ([], 1)
    wrap(
        monkeypatch,
        PageTree,
        "walk",
        lambda walk, tree, sequence, *rest: walk(tree, sequence, *rest) if sequence.position > 0 else [],
    )
    assert "hit.lost.device" in bounded(case)[0]


def test_a_decode_worker_has_required_hits_too(monkeypatch):
    case = make_full_case(*AGAIN)
    assert bounded(case, "pd") == ([], 2)
    wrap(monkeypatch, Coordinator, "match_for_handoff", lambda match, cache, s: cache.flush() or match(cache, s))
    [finding] = check(case, mode="pd", uses_policy=False).findings
    assert finding.message == "the device tier resumes request b on the decode worker at 0, but should resume at 36"


@pytest.mark.parametrize(
    ("overlaps", "more", "is_required"), [(True, [], False), (True, [["B", 1]], True), (False, [], True)]
)
def test_a_step_in_flight_may_move_the_last_decode_point(overlaps, more, is_required, monkeypatch):
    """Request a stops at 14. With one more step its checkpoint is at 15 and not at 12, too late for 15 tokens."""
    case = make_window_case(
        submit("a", 10, max_new_tokens=9, stop_at=5),
        "drain",
        submit("b", 0, prompt=[["A", 10], {"output": "a"}, *more]),
        family="linear_window_full",
        page_size=1,
        mamba_track_interval=3,
        max_mamba_cache_size=64,
        overlap_schedule=overlaps,
    )
    assert bounded(case) == ([], 1)
    monkeypatch.setattr(Tracked, "after_decode", never)
    assert bounded(case) == (["hit.lost.device"] if is_required else [], 1)


def test_no_cache_need_keep_the_page_with_a_prompts_last_token():
    assert bounded(load_case(INPUTS / "whole_pages.yaml")) == ([], 1)


def test_a_hit_that_was_shown_is_required_though_no_point_was_declared(monkeypatch):
    import flawed

    target = flawed.Engine(lambda event: Retains(tier=event.tier) if isinstance(event, Retains) else event)
    case = make_case(*AGAIN, "drain", submit("c", 45), **ROOMY)
    assert bounded(case, target=target) == ([], 1)
    wrap(monkeypatch, PageTree, "walk", lambda walk, tree, s, *rest: [] if s.id == "c" else walk(tree, s, *rest))
    assert bounded(case, target=target)[0] == ["hit.lost.device"]


def test_a_cache_with_one_point_on_each_path_must_hit_it_only_until_a_request_has_got_past_it():
    import flawed

    target = flawed.Engine(lambda event: replace(event, one_per_path=True) if isinstance(event, Retains) else event)
    case = make_case(*AGAIN, "drain", submit("c", 39), submit("d", 20), **ROOMY)
    assert (bounded(case), bounded(case, target=target)) == (([], 3), ([], 1))


@pytest.mark.parametrize(
    ("case", "num_required"),
    [
        (make_case(*AGAIN, device_tokens=101), 0),
        (make_case(*AGAIN, device_tokens=102), 1),
        (make_case(*AGAIN, **ROOMY, linear_att_cache_size=2), 0),
        (make_case(submit("x", 90, "X"), "drain", *AGAIN), 0),
        (make_case(submit("x", 90, "X"), "drain", EVICT, *AGAIN), 1),
        (make_case(submit("x", 90, "X"), {"step": 1}, EVICT, "drain", *AGAIN), 0),
        (make_case(submit("a", 39), {"step": 1}, EVICT, *AGAIN[1:], **ROOMY), 0),
        (make_case(submit("a", 39), {"step": 5}, {"abort": "a"}, *AGAIN[1:], **ROOMY), 0),
        (make_case(*AGAIN[:2], submit("b", 39, namespace="other"), **ROOMY), 0),
    ],
    ids=["tight", "just room", "few slots", "full", "idle flush", "busy flush", "flushed under", "aborted", "stranger"],
)
def test_hits_are_required_only_while_there_is_room_and_nothing_cancelled_them(case, num_required):
    assert bounded(case) == ([], num_required)


FROM_HOST = make_case(*AGAIN[:2], EVICT, AGAIN[2], **HOST | ROOMY | {"host_pages": 32})
FROM_DISK = make_case(*AGAIN[:2], *COLD_TIERS, AGAIN[2], **DISK | ROOMY | {"host_pages": 32})


@pytest.mark.parametrize(
    ("case", "owner", "method", "signature"),
    [(FROM_HOST, HostPool, "is_ready", "hit.lost.host"), (FROM_DISK, Storage, "has", "hit.lost.storage")],
)
def test_an_outer_tier_must_hit_the_identical_prompt(case, owner, method, signature, monkeypatch):
    assert bounded(case) == ([], 1)
    wrap(monkeypatch, owner, method, never)
    assert bounded(case)[0] == [signature]


def test_a_failed_copy_or_damage_cancels_an_outer_tiers_required_hits():
    failed = make_case(submit("a", 39, fail={"offload": 0}), *FROM_HOST.steps[1:], **FROM_HOST.config)
    damaged = make_case(*AGAIN[:2], {"damage_storage": 0}, *FROM_DISK.steps[2:], **FROM_DISK.config)
    assert bounded(failed) == bounded(damaged) == ([], 0)


@pytest.mark.parametrize(("owner", "tier"), [(Coordinator, "device"), (HostPool, "host")])
def test_a_flush_that_drops_nothing_is_found(owner, tier, monkeypatch):
    case = make_case(*AGAIN[:2], *COLD_TIERS, AGAIN[2], **HOST)
    assert bounded(case) == ([], 0)
    wrap(monkeypatch, owner, "flush", never)
    assert bounded(case)[0] == [f"hit.flushed.{tier}"]


def test_a_search_reaches_a_flush_of_the_outer_tiers(cli):
    options = ["--no-policy", "--stop-at-first", "--seed", 1, "--json", "r.json"]
    assert cli("fuzz", "--target", "fault:reset-spares-the-host", *options)[0] == 1
    assert "hit.flushed.host" in read_report()["signatures"]


def test_any_pages_may_carry_a_handoff_so_long_as_they_cover_it():
    import flawed

    def renamed(event):
        return replace(event, page_kind="blob") if isinstance(event, events.Moved) else event

    def one_short(event):
        return None if isinstance(event, events.Moved) and event.start == 8 else event

    case = make_case(submit("a", 21), pd_kv_page_size=8)
    assert bounded(case, "pd", flawed.Engine(renamed))[0] == []
    assert bounded(case, "pd", flawed.Engine(one_short))[0] == ["accounting.handoff"]
    assert [f.signature for f in check(case, mode="pd", target=flawed.Engine(renamed)).findings] == [
        "accounting.handoff"
    ]


@pytest.mark.parametrize("make", [make_case, make_full_case, make_mla_case])
def test_any_family_can_be_followed_until_it_evicts(make):
    import flawed

    case = make(*AGAIN, **ROOMY, host_pages=0, **({"hicache_storage_backend": None} if make is make_mla_case else {}))
    result = check(case, target=flawed.Engine(follows_policy=False, follows_until_eviction=(case.family,)))
    assert (result.findings, result.examined["hits_owed"]) == ([], 1)


def test_another_policys_case_runs_with_its_sizes_and_without_its_expectations():
    case = under_policy(make_case(*AGAIN[:2], submit("b", 39, expect={"device": 1})), "sglang")
    assert (case.settings().page_size, case.config["max_mamba_cache_size"]) == (4, 512)
    result = check(case)
    assert (result.findings, result.answers[1].hits.device) == ([], 36)
    assert "another policy" in result.not_checked["policy_expectations"]
    assert [f.signature for f in check(under_policy(case, "lightllm")).findings] == ["hit.expect.device"]


def test_the_bundled_engine_raises_no_false_alarm(cli, depth):
    status, output = cli("fuzz", "--no-policy", "--seed", 1, "--schedules", depth(15, 500), "--json", "r.json")
    assert (read_report()["findings"], read_report()["examined"]["hits_owed"] > 0) == ([], True), output
    assert status in depth((0, 3), (0,))


def test_the_hybrid_example_is_short_and_passes_its_cases_and_a_search(cli, depth):
    assert len((ROOT / "examples/hybrid_cache/hybrid_adapter.py").read_text().splitlines()) < 100
    for command in (["verify"], ["fuzz", "--seed", 0, "--schedules", depth(30, 300)]):
        status, output = cli(*command, "--target", "hybrid_adapter:HybridAdapter", "--json", "r.json")
        assert (status, "hits_owed" in read_report()["not_checked"]) == (0, False), output


@pytest.mark.parametrize(
    ("name", "signature"),
    [("NoLookup", "hit.lost.device"), ("NoFlush", "hit.flushed.device"), ("EveryZero", "crash.retains-type")],
)
def test_a_bug_in_the_hybrid_example_is_found(cli, name, signature):
    options = ["--seed", 1, "--schedules", 30, "--stop-at-first", "--json", "r.json"]
    assert (cli("fuzz", "--target", f"flawed:{name}", *options)[0], read_report()["signatures"]) == (1, [signature])


def test_a_hybrid_cache_with_no_required_hit_is_told_so(cli):
    options = ["--seed", 0, "--schedules", 30]
    status, output = cli("fuzz", "--target", "flawed:Undeclared", *options)
    assert status == 0
    assert "lost hits (no hit is required of a linear_full cache unless it declares `Retains`)" in output
    status, output = cli("fuzz", "--target", "flawed:NoRoom", *options)
    assert (status, "INCONCLUSIVE no request had a required hit" in output) == (3, True)
