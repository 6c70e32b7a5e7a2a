"""Paged KV and attention states, on our imitations of them."""

import imitations
import pytest
from checkouts import BACKENDS, INFER_BATCH, KNOWN, edit

from support import commit_all, read_report

SHAPES = pytest.mark.parametrize("shape", ["paged", "with_states"])
HOLD, WRITTEN = "[shared_kv_len : req.hold_kv_len]", "[shared_kv_len : req.cur_kv_len]"


@pytest.fixture
def imitate(unpack):
    return lambda shape: getattr(imitations, shape)(unpack(imitations.BASE))


@SHAPES
def test_the_witness_passes_its_cases_and_a_search_with_pages_of_many_sizes(imitate, cli, shape):
    options = "--target", f"lightllm:{imitate(shape)}", "--known", KNOWN, "--json", "r.json"
    status, output = cli("verify", *options)
    assert (status, {run["mode"] for run in read_report()["runs"]}) == (0, {"normal", "pd"}), output
    status, output = cli("fuzz", *options, "--seed", 0, "--schedules", 15)
    assert (status, read_report()["signatures"]) == (0, []), output


@SHAPES
def test_the_real_model_passes(imitate, cli, shape):
    status, output = cli("verify", "--target", f"lightllm:{imitate(shape)}", "--model", "real", "--set", "page_size=4")
    assert (status, "70 token IDs" in output) == (0, True), output


@pytest.mark.parametrize(
    ("mutation", "signature"),
    [
        ((INFER_BATCH, HOLD, WRITTEN), "accounting.leak.KV-slots"),
        ((f"{BACKENDS}/base_backend.py", "req_obj.decode_need_token_num())", "1)"), "crash.unheld-slot"),
    ],
)
def test_check_finds_a_mutant_in_what_a_request_holds(imitate, cli, mutation, signature):
    commit_all(folder := imitate("with_states"), "start")
    status, output = cli("check", edit(folder, [mutation]), "--model", "witness", "--schedules", 1, "--json", "r.json")
    assert (status, signature in read_report()["signatures"]) == (1, True), output


def test_there_is_no_verdict_until_driver_test_has_passed(imitate, cli):
    folder = imitate("with_states")
    edit(folder, [("common/attention_state.py", "self.size, self.capacity =", "self.size, self.usable =")])
    edit(folder, [("common/attention_state.py", "range(self.capacity)", "range(self.usable)")])
    status, output = cli("verify", "--target", f"lightllm:{folder}", "--known", KNOWN)
    assert (status, "attention states, so `driver test` must pass first" in output) == (3, True), output
