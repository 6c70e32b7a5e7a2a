"""LMCache's multi-process connector and its server, under vLLM."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from engines import checkout_of, rewrite, unexcused
from hybridcheck import Case, load_case
from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.records import record_file
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from support import ROOT, check, commit_all, read_report, signatures, submit

PYTHON = os.environ.get("LMCACHE_PYTHON", "")
pytestmark = [pytest.mark.lmcache, pytest.mark.skipif(not PYTHON, reason="run `make test-lmcache`")]
HERE = Path(__file__).parent
HOOKS = {"connector_hooks": "missing_field"}
FINDINGS = {each.name: each.signatures[0].signature for each in record_file("lmcache").findings}
FOLLOW_ONS = {"late_store": "moved_draft_state.yaml", "null_block": "dropped_step.yaml"}
SEPARATE = {"kv_connector_extra_config": {"lmcache.mp.autostart.server_args": "--separate-object-groups"}}


def finding(name, **config):
    [file] = load_cases([ROOT / f"findings/lmcache/{name}.yaml"], config)
    return file.case


def open_vllm():
    return closing(open_target("vllm", PYTHON, options=ChildOptions(imports=(str(HERE),))))


def test_each_finding_shows_under_its_own_signature_and_a_hybrid_restores_without_its_trigger():
    with open_vllm() as vllm:
        # First, since the hooks supply the field for good.
        assert signatures(finding("missing_field"), target=vllm) == [FINDINGS["missing_field"]]
        for name in ("late_store", "null_block", "other_adapter", "aborted_load", "short_table"):
            assert signatures(finding(name, **HOOKS), target=vllm) == [FINDINGS[name]]
            assert unexcused(finding(name, **HOOKS), vllm, ROOT / "examples/lmcache_known.yaml") == []
        for name, file in FOLLOW_ONS.items():
            assert signatures(load_case(HERE / file), target=vllm) == [FINDINGS[name]]
        for file in sorted(HERE.glob("known_*.yaml")):
            case = load_case(file)
            assert signatures(case, mode=case.modes[0], target=vllm)
            assert unexcused(case, vllm, ROOT / "examples/lmcache_known.yaml") == [], file.name
        for mode in ("normal", "pd"):
            result = check(finding("null_block", **HOOKS, **SEPARATE, max_num_batched_tokens=8), mode=mode, target=vllm)
            assert not result.findings and result.paths["host restore"]
        # A defect of the older vLLM that LMCache needs, which no other suite has installed.
        assert signatures(load_case(HERE / "uncut_state_on_host.yaml"), target=vllm) == ["state.uncut-state"]


def test_sizes_that_it_refuses_as_it_registers_its_caches_are_no_crash():
    options = SEPARATE["kv_connector_extra_config"] | {"lmcache.mp.mp_transfer_mode": "engine_driven"}
    sizes = {"compress_ratios": [4, 16], "block_size": 16, "sliding_window": 8, "blocks_per_chunk": 2}
    connector = {"kv_connector": "LMCacheMPConnector", "kv_connector_extra_config": options, "host_pages": 8} | HOOKS
    case = {"format": 1, "family": "deepseek_v4", "policy": "vllm", "config": sizes | connector}
    with open_vllm() as vllm:
        result = check(msgspec.convert(case | {"steps": [submit("a", 1)]}, Case), target=vllm)
    assert (result.findings, result.missing_evidence) == ([], {"options"})


def test_in_its_repository_init_sets_up_a_check_that_names_a_wrong_slot_mapping(cli, tmp_path):
    package = checkout_of("lmcache", PYTHON, tmp_path, keeps_native=True)
    status, output = cli("init", "--python", PYTHON)
    assert status == 0 and "hybridcheck check . --python" in output, output
    shutil.copy(HERE / "missing_field.py", tmp_path)
    rewrite(tmp_path / "hybridcheck.yaml", "set:\n", "set:\n  connector_hooks: missing_field\n")
    commit_all(tmp_path, "Add hybridcheck")
    path = package / "integration/vllm/lmcache_mp_metadata.py"
    line = "skip_first_n_tokens = tracker.num_vllm_hit_tokens - start_token_idx"
    rewrite(path, line, f"{line} + lmcache_tokens_per_chunk")
    shutil.copy(ROOT / "findings/lmcache/aborted_load.yaml", case := tmp_path / "restore.yaml")
    rewrite(case, "  - step: 3\n  - abort: b\n", "")
    status, output = cli("check", "--base", "main", "--python", PYTHON, "--case", case, "--json", "r.json")
    assert status == 1 and read_report()["signatures"][0].startswith("state.resumed.kv.host-load"), output
    assert "lmcache/integration/vllm/lmcache_mp_metadata.py:" in output and line[:30] in output
