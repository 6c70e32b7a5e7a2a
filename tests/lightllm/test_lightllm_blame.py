"""Whose fault it is: LightLLM's own pull requests, and changes of ours of the same kinds."""

import pytest
from checkouts import BACKENDS, CURRENT, INFER_BATCH, KNOWN

from support import ROOT, read_report

CASES = ROOT / "cases/linear_full"
MODEL = "models/qwen3next/model.py"
PREFILL = f"{BACKENDS}/pd/prefill_node_impl"
TOO_EARLY = "self.mem_manager.linear_att_state_mtp_size = self.req_manager.linear_att_state_mtp_size"


def pull(number):
    return f"refs/pull/{number}/head"


@pytest.fixture
def verify(cli):
    def run(folder, *arguments):
        return cli("verify", *arguments, "--target", f"lightllm:{folder}", "--known", KNOWN, "--json", "r.json")

    return run


def test_1421_uses_the_memory_manager_before_it_exists(unpack, verify):
    status, output = verify(unpack(pull(1421)), CASES / "drafts.yaml")
    assert (status, f"{MODEL}:106 in _init_req_manager: {TOO_EARLY}" in output) == (1, True), output


def test_without_that_line_its_narrower_pools_cannot_be_driven(unpack, verify):
    status, output = verify(unpack(pull(1421), [(MODEL, TOO_EARLY, "pass")]), CASES / "drafts.yaml")
    assert (status, "PD mode went unchecked" in output, "has the shape" in output) == (3, True, True), output


def test_1451_reserves_slots_as_it_starts(unpack, verify):
    status, output = verify(unpack(pull(1451)))
    assert (status, "reserved_memory" in read_report()["not_checked"]) == (0, True), output


def test_1472_handles_a_peer_that_is_draining(unpack, verify):
    status, output = verify(unpack(pull(1472)), "--mode", "pd")
    assert (status, "is unavailable while active transfers drain" in output) == (0, True), output


@pytest.mark.parametrize("number", [1406, 1474])
def test_other_changes_to_the_transfers_raise_no_false_alarm(unpack, verify, number):
    status, output = verify(unpack(pull(number)), "--mode", "pd")
    assert status == 0, output


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("self.quant_cfg", 3, "cannot be driven"),  # which a step that is not run would have set
        ("self.mem_manager", 1, "in _init_req_manager: self.mem_manager"),
        ("torch.ones(2).view(3)", 1, "in _init_req_manager: torch.ones(2).view(3)"),
        ("def broken(:", 1, "def broken(:"),
    ],
)
def test_a_crash_at_start_up_names_its_line_unless_it_may_be_ours(unpack, verify, line, status, words):
    method = "    def _init_req_manager(self):\n"
    folder = unpack(CURRENT, [(MODEL, method, f"{method}        {line}\n")])
    got, output = verify(folder, CASES / "handoff.yaml")
    assert (got, words in output) == (status, True), output


def test_a_reserve_that_is_larger_than_the_cases_pool_takes_nothing_from_it(unpack, verify):
    line = "        self.requests_mapping = {}\n"
    folder = unpack(CURRENT, [(INFER_BATCH, line, f"{line}        req_manager.mem_manager.alloc(5000)\n")])
    status, output = verify(folder, CASES / "handoff.yaml")
    assert (status, read_report()["not_checked"]["reserved_memory"][:7]) == (0, "5000 of"), output


@pytest.mark.parametrize(("line", "status"), [("self.nixl_agent.new_call()", 3), ("self.remote_agents[0]", 1)])
def test_a_caught_exception_that_fails_a_transfer_is_put_on_its_own_side(unpack, verify, line, status):
    call = "        handle = self.nixl_agent.make_prepped_xfer("
    folder = unpack(CURRENT, [(f"{BACKENDS}/pd/nixl_kv_transporter.py", call, f"        {line}\n{call}")])
    got, output = verify(folder, CASES / "handoff.yaml", "--mode", "pd")
    assert (got, line in output or "new_call" in output) == (status, True), output


@pytest.mark.parametrize("token", ["7", "7 if len(g_infer_context.infer_req_ids) > 1 else next_token_id"])
def test_the_known_defect_excuses_no_other_wrong_first_token(unpack, verify, token):
    edit = f"{PREFILL}/prefill_impl.py", "first_gen_token_id = next_token_id", f"first_gen_token_id = {token}"
    status, output = verify(unpack(CURRENT, [edit]), "--mode", "pd")
    assert (status, "token.first-token-handoff" in read_report()["signatures"]) == (1, True), output


def test_each_open_defect_is_excused_by_its_conditions(unpack, verify):
    names = ["first_token", "hit_after_pause", "hit_not_loaded", "disk_hit_as_fetched", "disk_queue_overflow"]
    _, output = verify(unpack(), *(ROOT / f"findings/lightllm/{name}.yaml" for name in names))
    assert (read_report()["findings"], read_report()["known_but_not_seen"]) == ([], []), output
    assert "an excuse went unchecked" not in output
