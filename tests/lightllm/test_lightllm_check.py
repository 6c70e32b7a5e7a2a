"""`check`, on changes of our own to a copy of LightLLM."""

import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest
from checkouts import BACKENDS, CURRENT, KNOWN, REFACTOR, TREE, edit, refactor

from support import ROOT, commit_all, read_report

SHORT = ("--schedules", 4, "--json", "r.json", "--verbose")
LOST_PAGE = ROOT / "findings/lightllm/lost_page_crash.yaml"


@pytest.fixture
def checkout(unpack):
    commit_all(folder := unpack(), "start")
    return folder


def rewrite(mutation=""):
    new = f"length = ans_node.node_prefix_total_len{mutation}\n        return ans_node, length, mem_value[:length]"
    return [(TREE, "return ans_node, len(mem_value), mem_value", new)]


def test_a_harmless_rewrite_passes_with_its_lines_run(checkout, cli):
    edit(checkout, rewrite())
    status, output = cli("check", checkout, *SHORT)
    lines = read_report()["changed_lines"]
    assert (status, lines["ran"], lines["total"]) == (0, 2, 2), output
    assert "which do not fail the check: " in output


def test_the_same_with_a_mutant_fails_and_names_a_changed_line(checkout, cli):
    edit(checkout, rewrite(" - 1"))
    status, output = cli("check", checkout, *SHORT)
    assert (status, f"lightllm/{TREE}:" in output.partition("Changed lines most likely at fault:")[2]) == (1, True), (
        output
    )


def test_a_change_in_what_cannot_run_here_is_inconclusive(checkout, cli):
    edit(checkout, [(f"{BACKENDS}/pd/nccl_kv_transporter.py", "        return\n", "        return None\n")])
    status, output = cli("check", checkout, *SHORT)
    assert (status, "the changed line did not run" in output) == (3, True), output


def test_a_mutant_that_one_written_case_finds_is_never_passed_for_want_of_time(checkout, cli):
    skip = "if page_index is None:\n                "
    edit(checkout, [("server/multi_level_kv_cache/manager.py", f"{skip}break", f"{skip}continue")])
    assert cli("check", checkout, "--budget", "0.000001s")[0] == 3
    assert cli("check", checkout)[0] == 1


def test_deleted_methods_that_the_base_never_ran_are_inconclusive(checkout, cli):
    path = checkout / "lightllm/common/kv_cache_mem_manager/deepseek2_mem_manager.py"
    path.write_text(path.read_text().partition("    def write_mem_to_page_kv_move_buffer")[0])
    status, output = cli("check", checkout, *SHORT)
    assert (status, "(deleted): never ran in the base" in output) == (3, True), output


def test_a_changed_kernel_runs_in_the_interpreter_with_its_branches_counted(checkout, cli):
    old = "cur_state_req_idx = (cur_req_idx * (mtp_step + 1)).to(tl.int64)"
    new = f"{old.replace('mtp_step + 1', '1 + mtp_step')}\n    if cur_req_idx > 9999:\n        return"
    edit(checkout, [("common/basemodel/triton_kernel/linear_att_copy.py", old, new)])
    status, output = cli("check", checkout, *SHORT)
    assert (status, "only 1 of the 3 changed" in output, "> 9999` was never true" in output) == (3, True, True), output


def test_a_pure_rename_needs_no_project_file_and_the_printed_one_works(checkout, cli):
    status, output = cli("check", refactor(checkout), *SHORT)
    assert (status, read_report()["changed_lines"]["total"]) == (0, 0), output
    printed = takewhile(lambda line: line[:4] == " " * 4, output.partition("needs these lines:\n")[2].splitlines())
    (checkout / "hybridcheck.yaml").write_text("\n".join(printed))
    assert cli("verify", REFACTOR, "--target", f"lightllm:{checkout}", "--known", KNOWN)[0] == 0


def test_compare_gives_the_changed_lines_of_two_checkouts(unpack, cli):
    status, output = cli("compare", f"lightllm:{unpack()}", f"lightllm:{unpack(CURRENT, rewrite())}", REFACTOR)
    assert (status, ": 2 of 2 ran" in output) == (0, True), output


def clone_at(repository, revision):
    commit = subprocess.check_output(["git", "-C", repository, "rev-parse", revision], text=True).strip()
    subprocess.run(["git", "clone", "-q", "--shared", "--no-checkout", repository, "clone"], check=True)
    subprocess.run(["git", "-C", "clone", "checkout", "-q", commit], check=True)


def test_1472_changes_how_transfers_fail_and_is_not_blamed(lightllm_repo, cli):
    clone_at(lightllm_repo, "refs/pull/1472/head")
    status, output = cli("check", "clone", "--base", CURRENT, "--case", LOST_PAGE, "--json", "r.json")
    assert (status, read_report()["findings"]) == (3, []), output


def test_a_request_that_gets_further_after_a_failed_transfer_is_not_verified(checkout, cli):
    error = 'elif ret == "ERR"'
    edit(
        checkout, [(f"{BACKENDS}/pd/prefill_node_impl/prefill_trans_process.py", error, f"{error} and len(tasks) == 1")]
    )
    Path("slow.yaml").write_text(LOST_PAGE.read_text().replace("fail:", "delay: {pd: [1, 3]}, fail:"))
    status, output = cli("check", checkout, "--case", "slow.yaml")
    assert (status, "only after a failed PD transfer" in output) == (3, True), output


def test_a_failed_transfer_that_is_taken_for_done_still_fails(checkout, cli):
    edit(checkout, [(f"{BACKENDS}/pd/prefill_node_impl/prefill_trans_process.py", 'ret == "DONE"', 'ret != "PROC"')])
    status, output = cli("check", checkout, "--case", LOST_PAGE)
    assert status == 1, output


def test_a_known_defect_in_a_mode_that_the_base_lacks_is_neither_blamed_nor_passed(lightllm_repo, cli):
    clone_at(lightllm_repo, "8196f35d4")
    status, output = cli(
        "check", "clone", "--base", "HEAD^", "--case", ROOT / "findings/lightllm/first_token.yaml", "--verbose"
    )
    assert (status, "EXCUSED token.first-token-handoff" in output) == (3, True), output


def test_an_old_defect_is_not_laid_to_the_commit_that_lets_its_case_run(unpack, cli):
    commit_all(folder := unpack("8196f35d4^"), "start")
    shutil.rmtree(folder / "lightllm")
    shutil.copytree(unpack("8196f35d4") / "lightllm", folder / "lightllm")
    status, output = cli("check", folder, "--case", LOST_PAGE, "--json", "r.json")
    assert (status, read_report()["findings"]) == (3, []), output


def test_a_line_behind_an_option_that_no_schedule_sets_is_searched_with_that_option(checkout, cli):
    control = f"{BACKENDS}/chunked_prefill/control_state.py"
    edit(checkout, [(control, "self.left_decode_num -= 1", "self.left_decode_num -= 2 - 1")])
    status, output = cli("check", checkout, *SHORT, "--mutants", 0)
    assert (status, "searched with `disable_aggressive_schedule: true`" in output) == (0, True), output
    edit(checkout, [(control, "-= 2 - 1", "-= 1 // 0")])
    assert cli("check", checkout, *SHORT)[0] == 1
