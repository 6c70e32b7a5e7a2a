"""SGLang's known defects, and what they do and do not excuse."""

from pathlib import Path

import msgspec
import pytest
from scheduler_cases import KNOWN, MAMBA, MARKS, ONCE, TIERS, finding, make, shared

from engines import unexcused
from hybridcheck import load_case
from hybridcheck.subjects.records import record_file
from hybridcheck_reference.events import Finished, Hits
from support import COLD_TIERS, check, events_of, play, signatures, submit

pytestmark = MARKS

FINDINGS = {
    record.name: record.signatures[0].signature
    for record in record_file("sglang_scheduler").findings
    if not record.fixed_in and record.name != "late_window"  # which only the Python core shows
}


@shared
@pytest.mark.parametrize("name", FINDINGS)
def test_each_finding_shows_with_a_signature_that_can_be_accepted(sglang, name):
    case = finding(name)
    assert signatures(case, mode=case.modes[0], target=sglang) == [FINDINGS[name]]
    assert unexcused(case, sglang, KNOWN) == []


@shared
@pytest.mark.parametrize(
    ("name", "control"),
    [
        ("mixed_chunk", {"enable_mixed_chunk": False}),
        ("retraction", {"overlap_schedule": False}),
        ("first_boundary", {"overlap_schedule": False}),
        ("two_boundaries", {"mamba_track_interval": 8}),
        ("unsent_window", {"disaggregation_decode_enable_radix_cache": False}),
        ("window_cap", {"page_size": 2}),
        ("late_restore", {"disaggregation_decode_enable_radix_cache": False}),
    ],
)
def test_a_finding_goes_with_its_trigger(sglang, name, control):
    case = finding(name)
    assert (
        signatures(msgspec.structs.replace(case, config=case.config | control), mode=case.modes[0], target=sglang) == []
    )


@shared
def test_a_snapshot_from_beyond_the_shared_prefix_is_the_known_mixed_chunk(sglang):
    steps = submit("x", 20, "X", 8), {"step": 3}, submit("a", 1100, **ONCE), "drain"
    diverging = submit("b", 1, prompt=[["A", 1030], ["B", 9]])
    case = make("linear_full", *steps, diverging, **finding("mixed_chunk").config)
    assert signatures(case, target=sglang) == ["state.resumed.conv.hit.mixed-chunks"]
    assert unexcused(case, sglang, KNOWN) == []


@shared
def test_draft_kv_that_a_retraction_lost_is_known_as_that_where_an_abort_has_put_it_in_the_tree(sglang):
    case = load_case(Path(__file__).with_name("aborted_after_retraction.yaml"))
    assert signatures(case, mode="pd", target=sglang) == [FINDINGS["lost_draft_kv"]]


@shared
def test_a_flipped_bit_is_known_as_one_on_each_rank(sglang):
    case = finding("flipped_bit")
    case = msgspec.structs.replace(case, config=case.config | {"tp": 2})
    assert signatures(case, target=sglang) == [FINDINGS["flipped_bit"]]


@shared
def test_the_python_core_shows_a_window_that_write_back_loses(python_core):
    case = finding("late_window")
    assert signatures(case, target=python_core) == ["hit.not-written-back.swa.kv-on-host"]
    assert unexcused(case, python_core, KNOWN) == []


@shared
def test_drafts_after_an_output_that_wrong_state_has_changed_are_no_second_defect(sglang):
    sizes = {"page_size": 8, "mamba_chunk_size": 8, "mamba_track_interval": 8, "max_mamba_cache_size": 32}
    others = [submit(name, 9, **ONCE) for name in "cde"]
    case = make(
        "linear_full", submit("a", 9, **ONCE), {"step": 3}, submit("b", 9), *others,
        {"until": {"id": "e", "tokens": 1}}, {"flush": "device"},
        **TIERS | sizes | {"device_tokens": 75, "mtp_step": 3, "speculative_algorithm": "EAGLE"},
    )  # fmt: skip
    assert signatures(case, mode="pd", target=sglang) == ["state.resumed.conv.handoff-and-restore.behind"]


@shared
def test_pages_that_a_busy_host_had_no_room_for_may_outlast_an_eviction(sglang):
    case = make(
        "linear_full", submit("a", 48, stop_at=2), submit("b", 48, "B", **ONCE), submit("c", 49, "C", 3), "drain",
        {"evict": "device"}, submit("d", 36, "C"), chunked_prefill_size=13, device_tokens=104, host_pages=4,
        hicache_write_policy="write_back", hicache_storage_backend="file", hybrid_cache_checkpoints_level=3,
        enable_unified_memory=True,
    )  # fmt: skip
    assert signatures(case, target=sglang) == []
    assert events_of(play(case, target=sglang), Finished)[-1].hits.device


@shared
def test_damaged_rows_that_the_tree_gives_a_running_request_are_no_second_defect(sglang):
    parts = [["s0", 16], ["r1", 1], ["s2", 13], ["r2", 4], ["s3", 7]]
    first, *later = (
        {"submit": {"id": f"r{number}", "prompt": parts[:length], "max_new_tokens": 1}}
        for number, length in enumerate([5, 1, 4, 5, 4])
    )
    steps = first, "drain", {"damage_storage": 7957}, {"evict": "device"}, {"evict": "host"}, *later
    config = MAMBA | TIERS | {"prefetch_threshold": 25, "chunked_prefill_size": 32, "mamba_track_interval": 32}
    [finding] = check(make("linear_full", *steps, **config, overlap_schedule=True), target=sglang).findings
    assert (finding.signature, set(dict(finding.harm))) == ("state.damaged-file", {"request r3", "request r4"})


@shared
def test_a_hit_is_not_required_where_the_host_and_storage_each_hold_too_little_of_it(sglang):
    steps = submit("a", 18), "drain", *COLD_TIERS, submit("b", 6), "drain", {"evict": "device"}, submit("c", 18)
    case = make("full", *steps, **TIERS | {"page_size": 4, "prefetch_threshold": 13})
    assert signatures(case, target=sglang) == []
    assert events_of(play(case, target=sglang), Finished)[-1].hits == Hits()


@shared
def test_a_decode_node_with_a_window_may_replace_the_state_that_it_has_just_hit(sglang):
    turn = {"prompt": [["A", 36], {"output": "a"}, ["B", 1]], "max_new_tokens": 7}
    steps = submit("a", 36, max_new_tokens=6), "drain", {"submit": {"id": "b", **turn}}, "drain"
    config = {"page_size": 2, "sliding_window": 2, "mamba_track_interval": 8, "mamba_chunk_size": 8}
    case = make("linear_window_full", *steps, {"submit": {"id": "c", **turn}}, **config, device_tokens=1024)
    assert signatures(case, mode="pd", target=sglang) == []
    ended = [each for each in events_of(play(case, mode="pd", target=sglang), Finished) if each.worker == "decode"]
    assert [each.hits.device for each in ended] == [0, 40, 0]


@shared
def test_a_defect_in_one_conversation_hides_none_in_another(sglang):
    first, second = finding("unsent_window"), make("window_full", submit("c", 180, "C"), "drain", submit("d", 135, "C"))
    both = msgspec.structs.replace(first, steps=(*first.steps, "drain", *second.steps))
    assert check(both, mode="pd", target=sglang).tainted == {"b", "d"}


@pytest.mark.soak
def test_another_checkpoint_from_a_later_position_is_not_known(changed):
    turn = {"submit": {"id": "b", "prompt": [["A", 12], {"output": "a"}], "max_new_tokens": 1}}
    case = make("linear_full", submit("a", 12, "A", 14), "drain", turn, **MAMBA)
    file, line = "managers/scheduler_components/batch_result_processor.py", "track_seqlen = req.kv.kv_committed_len"
    with changed(file, line, f"{line} - 8") as wrong:
        assert unexcused(case, wrong, KNOWN)[:1] == ["state.resumed.conv.hit.ahead"]


@shared
def test_v4s_decode_radix_cache_runs_only_when_the_refusal_is_lifted(sglang):
    steps = [submit("a", 1023), "drain", submit("b", 800)]
    refused, lifted = (
        play(make("deepseek_v4", *steps, lift_decode_radix_refusal=is_lifted), mode="pd", target=sglang)
        for is_lifted in (False, True)
    )
    assert (refused.reused("b", "decode").device, lifted.reused("b", "decode").device) == (0, 512)
    case = make("deepseek_v4", *steps, lift_decode_radix_refusal=True)
    assert signatures(case, mode="pd", target=sglang) == ["state.resumed.window.after-handoff"]


@shared
def test_a_defect_excuses_no_request_that_had_ended_or_cannot_share_its_state(sglang):
    others = [submit("early", 9, expect={"device": 64}), "drain"], [submit("apart", 9, namespace="n")]
    case = finding("unsent_window")
    steps = make("window_full", *others[0]).steps + case.steps + make("window_full", *others[1]).steps
    result = check(msgspec.structs.replace(case, steps=steps), mode="pd", target=sglang)
    assert result.tainted == {"b"} and "hit.expect.device" in {each.signature for each in result.findings}


@shared
@pytest.mark.parametrize(("tier", "expected"), [("device", ["hit.unkept-promise"]), ("storage", [])])
def test_a_failed_restore_is_excused_only_by_the_loss_of_what_was_promised(sglang, tier, expected):
    late = submit("b", 45, delay={"prefetch": [6]}) if tier == "storage" else submit("b", 20)
    cold = COLD_TIERS if tier == "storage" else COLD_TIERS[:1]
    steps = [submit("a", 41 if tier == "storage" else 9, "A", 1), "drain", *cold, late, {"step": 2}, {"evict": tier}]
    result = check(make("full", *steps, **TIERS), mode="pd", target=sglang)
    assert [each.signature for each in result.findings] == expected and not result.answers[1].tokens
    assert ("failed_restores" in result.not_checked) == (not expected)


@shared
def test_a_session_excuses_only_its_own_expectations(sglang):
    case = make("full", submit("a", 9, expect={"device": 4}), submit("b", 9, "B", session="s", expect={"device": 4}))
    assert [each.message for each in check(case, target=sglang).findings] == [
        "request a reused 0 tokens from device, and the case expects 4"
    ]
