"""vLLM's recorded defects: each shows, can be accepted, and goes with its trigger."""

import json
from pathlib import Path

import pytest
from vllm_cases import KNOWN, MARKS, PYTHON, finding, make, shared

from engines import unexcused
from hybridcheck.subjects.records import record_file
from support import read_report, signatures, submit

pytestmark = MARKS
FINDINGS = {each.name: each.signatures[0].signature for each in record_file("vllm").findings if not each.fixed_in}
# A change to the config that takes each one's trigger away.
CONTROLS = {
    "awaited_twice": {"mooncake_mode": "push"},
    "chunk_of_nothing": {"speculative_method": "mtp"},
    "cleared_after_stored": {"kv_connector": None},
    "crossed_admission": {"device_tokens": 256},
    "empty_pull": {"mooncake_mode": "push"},
    "endless_stores": {"host_pages": 64},
    "failed_load_at_head": {"kv_load_failure_policy": "fail"},
    "half_saved_block": {"max_num_batched_tokens": 8},
    "keyed_and_never_run": {"num_gpu_blocks_override": 12},
    "layerwise_failure": {"mooncake_mode": "push"},
    "layerwise_preemption": {"mooncake_mode": "push"},
    "moved_while_stored": {"kv_connector": None},
    "no_room_for_hit": {"num_gpu_blocks_override": 10},
    "padded_first_token": {"num_speculative_tokens": 0},
    "pinned_window": {"kv_connector": None},
    "pool_without_drafts": {"num_gpu_blocks_override": 4},
    "short_window_hit": {"window_block_size": 4},
    "stopped_in_prefill": {"pd_connector": "nixl"},
    "uncut_short_prompt": {"num_speculative_tokens": 2},
    "unkeyed_block": {"speculative_method": "mtp"},
    "unloaded_window": {"kv_connector": None},
    "unreserved_copy": {"prefix_match_unit": None},
    "unreserved_window": {"device_tokens": 512, "num_gpu_blocks_override": None},
    "whole_window": {"sliding_window": 10},
    "window_of_repeated_token": {"sliding_window": 11},
    "write_never_comes": {"nixl_mode": "pull"},
}


@shared
@pytest.mark.parametrize("name", FINDINGS)
def test_each_finding_shows_with_a_signature_that_can_be_accepted_and_goes_with_its_trigger(vllm, name):
    signature, control = FINDINGS[name], CONTROLS[name]
    [mode] = finding(name).modes
    assert signatures(finding(name), mode=mode, target=vllm) == [signature]
    assert unexcused(finding(name), vllm, KNOWN) == []
    assert signatures(finding(name, **control), mode=mode, target=vllm) == []


@shared
def test_a_trace_goes_on_past_a_known_defect(cli):
    lines = [{"input_length": length, "output_length": 2, "hash_ids": [0, length]} for length in (639, 600)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["--target", "vllm", "--python", PYTHON, "--known", KNOWN, "--family", "window_full", "--json", "r.json"]
    status, output = cli("trace", "t.jsonl", *options)
    assert (status, read_report()["stats"]["requests"]) == (0, 4) and "EXCUSED state.window-of" in output, output


def test_a_search_finds_only_what_is_known(cli, depth):
    options = ["--target", "vllm", "--python", PYTHON, "--known", KNOWN, "--json", "r.json"]
    status, output = cli("fuzz", *options, "--family", "linear_full", "--seed", 1, "--schedules", depth(15, 300))
    assert status == 0 and read_report()["examined"]["cached_pages"], output


@shared
@pytest.mark.parametrize("then", [[], [{"step": 3}, {"abort": "a"}]])
def test_a_push_that_fails_on_one_rank_is_the_known_hang(vllm, then):
    case = make("full", submit("a", 1, fail={"pd": 0}), *then, nixl_mode="push", tp=2)
    assert signatures(case, mode="pd", target=vllm) == ["crash.write-never-comes"]
