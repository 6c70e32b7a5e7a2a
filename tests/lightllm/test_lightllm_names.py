"""Refactors of a copy of LightLLM that move and rename things."""

import re
import shutil
from functools import partial

import pytest
from checkouts import BACKENDS, CURRENT, KNOWN, OPERATOR, REFACTOR, RENAMES, TREE, refactor, rename

from support import ROOT, commit_all, read_report


def project(names, **more):
    return f"format: 1\nnames: {names}\n" + "".join(f"{key}: {value}\n" for key, value in more.items())


def test_a_refactor_is_not_verified_until_the_project_file_has_its_renames(unpack, cli):
    folder = refactor(unpack())
    arguments = "verify", "--target", f"lightllm:{folder}", "--known", KNOWN, "--json", "r.json"
    status, output = cli(*arguments)
    assert (status, "does not fit this tree" in output, "driver copy" in output) == (3, True, True), output
    (folder / "hybridcheck.yaml").write_text(project(RENAMES))
    status, output = cli(*arguments)
    assert status == 0, output
    assert {run["mode"] for run in read_report()["runs"]} == {"normal", "pd"}


def test_half_a_rename_is_a_finding(unpack, cli):
    folder = unpack()
    rename(folder, {r"\bshared_kv_node\b": "held_node"})
    operator = folder / "lightllm" / OPERATOR
    operator.write_text(operator.read_text().replace("held_node", "shared_kv_node"))
    (folder / "hybridcheck.yaml").write_text(project({"shared_kv_node": "held_node"}))
    status, output = cli("verify", REFACTOR, "--target", f"lightllm:{folder}")
    assert (status, "no attribute 'shared_kv_node'" in output) == (1, True), output


def test_a_probe_that_does_not_fit_is_named_and_the_tokens_are_still_checked(unpack, cli):
    folder = unpack()
    rename(folder, {"write_blocks_paged": "send_page"})
    status, output = cli("verify", REFACTOR, "--target", f"lightllm:{folder}", "--json", "r.json")
    assert (status, "the probe `handoffs` does not fit" in output) == (3, True), output
    assert [run["mode"] for run in read_report()["runs"] if run["requests"]] == ["normal", "pd"]


def test_stand_ins_take_arguments_that_they_do_not_know(unpack, cli):
    edits = [
        ("server/multi_level_kv_cache/disk_cache_worker.py", "num_shard=num_shard,", "num_shard=num_shard, sync=True,"),
        (f"{BACKENDS}/chunked_prefill/impl.py", "forward(model_input)", "forward(model_input, fast=True)"),
    ]  # fmt: skip
    case = ROOT / "cases/linear_full/large_tiers.yaml"
    assert cli("verify", case, "--target", f"lightllm:{unpack(CURRENT, edits)}")[0] == 0


def test_bisect_crosses_a_rename_and_takes_the_known_file_from_the_checkout(unpack, cli):
    folder = unpack()

    commit = partial(commit_all, folder)
    commit("start")
    refactor(folder), commit("rename")
    rename(folder, {r"big_page_buffer_ids_cpu\.reverse\(\)": "pass"}), commit("bug")
    shutil.copy(KNOWN, folder / "known.yaml")
    (folder / "hybridcheck.yaml").write_text(project(RENAMES, known="known.yaml")), commit("tell hybridcheck")
    case = ROOT / "cases/linear_full/host_load_order.yaml"
    status, output = cli("bisect", case, "--target", f"lightllm:{folder}", "--mode", "normal", "--git", "HEAD~3..HEAD")
    assert (status, "NOT SEEN token.first-token-handoff" in output) == (1, True), output
    assert re.search(r"Introduced by \w+ bug ", output), output


def test_upstreams_later_names_need_no_project_file(unpack, cli):
    """The refactored commits are newer than the history at hand, so their renames are made here."""
    folder = unpack()
    renames = {
        "_linear_match_radix_cache": "_hybrid_match_radix_cache",
        "linear_att_(token_hash_list|len_to_big_page_id)": r"hybrid_\1",
        "tail_linear_att_small": "tail_small",
        "linear_att_(big|small)_page_buffers": r"\1_page_buffers",
        "common.linear_att_cache_manager": "common.state_cache_manager",
        r"from \.linear_att_cache_manager": "from .state_cache_manager",
        "linear_att_radix_cache": "hybrid_att_radix_cache",
        "LinearAttPaged": "HybridAttPaged",
        '"linear_att_state"': '"att_state"',
    }
    rename(folder, renames)
    shutil.move(folder / "lightllm/common/linear_att_cache_manager", folder / "lightllm/common/state_cache_manager")
    shutil.move(folder / "lightllm" / TREE, folder / "lightllm" / TREE.replace("linear", "hybrid"))
    assert cli("compare", f"lightllm:{unpack()}", f"lightllm:{folder}", REFACTOR)[0] == 0


@pytest.mark.parametrize("branch", ["support_ds4", "lightspec"])
def test_open_branches_run_in_both_modes(unpack, cli, branch):
    status, output = cli(
        "verify", "--target", f"lightllm:{unpack(f'origin/{branch}')}", "--known", KNOWN, "--json", "r.json"
    )
    assert status == 0, output
    assert {run["mode"] for run in read_report()["runs"]} == {"normal", "pd"}
