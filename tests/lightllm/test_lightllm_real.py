"""LightLLM's own server, layers and kernels."""

from pathlib import Path

import pytest
from checkouts import CURRENT, edit, rename

from hybridcheck.servers.real.checkpoint import write_checkpoint
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.weights.qwen import qwen_shape
from support import ROOT, commit_all, read_report

GDN = "common/basemodel/attention/linear/gdn.py"
SLOTS = "self.b_ssm_buffer_idx = self.infer_state.b_req_idx\n            return"
MISTAKES = {
    "slot 0 in decode": (GDN, SLOTS, SLOTS.replace("b_req_idx", "b_req_idx * 0"), "normal"),
    "a restore without conv": (
        "common/req_manager.py",
        "..., :conv_cache_width] = conv_state",
        "..., :conv_cache_width] = 0",
        "normal",
    ),
    "a kernel's mask": (
        "common/basemodel/triton_kernel/linear_att/fla/ops/chunk_o.py",
        "o_t[:, None] >= o_t[None, :]",
        "o_t[:, None] > o_t[None, :]",
        "normal",
    ),
    "a lost first token": (
        "server/httpserver_for_pd_master/manager.py",
        "first_token_gen = False",
        "first_token_gen = True",
        "pd",
    ),
}
SHORT = "--schedules", 1, "--json", "r.json"


@pytest.fixture
def checkout(unpack):
    commit_all(folder := unpack(), "start")
    return folder


@pytest.mark.parametrize(("commit", "modes"), [(CURRENT, ["normal", "pd"]), ("c73698e39", ["normal"])])
def test_it_gives_the_goldens_tokens(unpack, cli, commit, modes):
    status, output = cli("verify", "--target", f"lightllm:{unpack(commit)}", "--model", "real", "--json", "r.json")
    assert (status, [run["mode"] for run in read_report()["runs"]]) == (0, modes), output


@pytest.mark.parametrize(("setting", "mode"), [("tp=2", "normal"), ("mtp_step=2", "pd")])
def test_ranks_and_drafts_change_no_token(unpack, cli, setting, mode):
    status, output = cli("verify", "--target", f"lightllm:{unpack()}", "--model=real", "--set", setting, "--mode", mode)
    assert (status, "35 token IDs" in output) == (0, True), output


def test_a_pool_smaller_than_the_default_batch_is_no_crash(unpack, cli):
    steps = "steps: [{submit: {id: a, prompt: [[A, 21]], max_new_tokens: 3}}]"
    Path("case.yaml").write_text(f"format: 1\nfamily: linear_full\nconfig: {{device_tokens: 512}}\n{steps}\n")
    target = f"lightllm:{unpack(CURRENT)}"
    status, output = cli("verify", "case.yaml", "--target", target, "--model", "real", "--mode", "normal")
    assert (status, "3 token IDs" in output) == (0, True), output


def test_a_kernel_that_needs_the_interpreter_can_call_tritons_own_functions(unpack, cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # which the tests set, and a user does not
    line = "    offs = tl.arange(0, BLOCK)\n"
    edits = [("common/basemodel/triton_kernel/gen_prefill_params.py", line, f"{line}    tl.histogram(offs * 0, 2)\n")]
    status, output = cli("verify", "--target", f"lightllm:{unpack(CURRENT, edits)}", "--model=real", "--mode=normal")
    assert status == 0, output


@pytest.mark.parametrize("name", MISTAKES)
def test_check_finds_a_mistake_and_names_its_line(checkout, cli, name):
    file, old, new, mode = MISTAKES[name]
    status, output = cli("check", edit(checkout, [(file, old, new)]), "--model", "real", "--mode", mode)
    assert (status, f"lightllm/{file}:" in output.partition("most likely at fault:")[2]) == (1, True), output


def test_check_turns_to_it_for_a_line_that_the_witness_does_not_run(checkout, cli):
    edit(checkout, [(GDN, SLOTS, SLOTS.replace("b_req_idx", "b_req_idx.clone()"))])
    status, output = cli("check", checkout, *SHORT, "--mode", "normal")
    assert (status, read_report()["changed_lines"]["ran"], "its own server" in output) == (0, 1, True), output


def test_check_turns_to_it_when_the_driver_does_not_fit_and_still_does_not_pass(checkout, cli):
    rename(checkout, {r"\bshared_kv_node\b": "held_node"})
    commit_all(checkout, "rename")
    edit(checkout, [(GDN, SLOTS, SLOTS.replace("b_req_idx", "b_req_idx.clone()"))])
    status, output = cli("check", checkout, *SHORT, "--mode", "normal", "--verbose")
    assert (status, "does not fit" in output, "your tree gave the reference's" in output) == (3, True, True), output


def test_a_checkpoint_of_the_users_own_is_held_to_its_cold_runs(checkout, cli, tmp_path):
    write_checkpoint(model := tmp_path / "my {model}", qwen_shape(LinearFullConfig()), True)
    file, old, new, _ = MISTAKES["a restore without conv"]
    case = ROOT / "harness/hybridcheck/servers/suite/short.yaml"
    # The case restores a small page, and no big one. Only the requests that measure the server do that.
    both = edit(checkout, [(file, old, new)] * 2)
    status, output = cli("check", both, "--model", model, "--case", case, "--json", "r.json")
    assert (status, "its cold run" in output, f"--model '{model}'" in output) == (1, True, True), output
    assert [read_report()["changed_lines"][key] for key in ("ran", "total")] == [1, 2]
