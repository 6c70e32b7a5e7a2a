"""`check`, in a checkout of SGLang."""

import os

import pytest

from engines import checkout_of, rewrite
from support import ROOT

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]


@pytest.fixture
def package(tmp_path):
    return checkout_of("sglang", PYTHON, tmp_path, "python")


def test_it_judges_a_change_to_the_scheduler_and_follows_a_rename(cli, package):
    for path in (package / "srt").rglob("*.py"):
        if "_add_request_to_queue" in path.read_text():
            rewrite(path, "_add_request_to_queue", "_enqueue")
    unlock = "    tree_cache.unlock(req.lock)\n"
    rewrite(package / "srt/mem_cache/common.py", f"{unlock}    req.lock = None\n", "    req.lock = None\n")
    case = ROOT / "cases/full/prefix_cache.yaml"
    status, output = cli("check", "--base", "main", "--python", PYTHON, "--case", case, "--mode", "normal")
    assert status == 1 and "the scheduler of SGLang" in output and "mem_cache/common.py" in output, output


@pytest.mark.soak
def test_it_finds_host_pages_that_are_published_after_only_a_device_side_wait(cli, package):
    loop = "for ack in cc.ack_write_queue:\n                    ack.finish_event."
    rewrite(package / "srt/mem_cache/unified_radix_cache.py", f"{loop}synchronize()", f"{loop}wait()")
    status, output = cli("check", "--base", "main", "--python", PYTHON)
    assert (status, "unified_radix_cache.py" in output) == (1, True), output


@pytest.mark.soak
def test_a_line_behind_an_option_that_no_schedule_sets_is_searched_with_that_option(cli, package):
    line = '    if get_schedule().retraction_policy == "priority":\n'
    rewrite(package / "srt/managers/schedule_batch.py", line, f"{line}        1 // 0\n")
    status, output = cli("check", "--base", "main", "--python", PYTHON)
    assert (status, "retraction_policy: priority" in output) == (1, True), output
