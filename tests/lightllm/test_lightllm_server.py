"""Our HTTP adapter against LightLLM's own routes, request manager and detokenizer."""

import sys

from checkouts import INFER_BATCH

from support import read_report


def verify(cli, checkout):
    command = f"{sys.executable} -m hybridcheck serve lightllm:{checkout} --port {{port}}"
    return cli("verify", "--launch", command, "--json", "r.json")


def test_it_gives_the_references_tokens_and_its_log_gives_the_tiers(cli, unpack):
    status, output = verify(cli, unpack())
    assert status == 0 and "held exactly to the reference" in output, output
    assert read_report()["paths"]["device hit"] > 10 and read_report()["paths"]["abort"]


def test_a_state_that_is_not_restored_shows_over_http(cli, unpack):
    restore = "g_infer_context.req_manager.copy_small_page_buffer_to_linear_att_state("
    status, _ = verify(cli, unpack(edits=[(INFER_BATCH, restore, "dict(")] * 2))
    assert status == 1 and set(read_report()["signatures"]) == {"token.reference"}
