"""A storage backend that a user has written, under SGLang's scheduler."""

import os
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from hybridcheck.schedule.case import Case
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck_reference.events import Hits
from support import COLD_TIERS, check, play, signatures, submit

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`"),
    pytest.mark.xdist_group("backends"),
]
STORED = [submit("a", 41), "drain", *COLD_TIERS]


def make(backend, *steps):
    config = {"page_size": 8, "device_tokens": 256, "host_pages": 64, "prefetch_threshold": 8}
    config["hicache_storage_backend"] = f"own_backend:{backend}"
    return msgspec.convert({"format": 1, "family": "full", "policy": "sglang", "config": config, "steps": steps}, Case)


@pytest.fixture(scope="module")
def sglang():
    with closing(open_target("sglang", PYTHON, options=ChildOptions(imports=(str(Path(__file__).parent),)))) as target:
        yield target


def test_what_it_restores_is_judged(sglang):
    assert play(make("InMemory", *STORED, submit("b", 41)), target=sglang).reused("b", "main") == Hits(0, 0, 40)
    assert signatures(make("InMemory", *STORED, submit("b", 41)), target=sglang) == []
    [found] = signatures(make("Reversing", *STORED, submit("b", 41)), target=sglang)
    assert found.startswith("state.resumed.kv")


def test_a_read_fails_although_it_has_no_files(sglang):
    case = make("InMemory", *STORED, submit("b", 41, fail={"prefetch": 0}))
    assert signatures(case, target=sglang) == []
    assert play(case, target=sglang).reused("b", "main") == Hits()


@pytest.mark.parametrize(("backend", "expected"), [("InMemory", []), ("FalselyCleared", ["hit.flushed.host"])])
def test_it_must_be_empty_after_a_flush_only_if_it_says_that_it_has_cleared(sglang, backend, expected):
    assert signatures(make(backend, *STORED, {"evict": "storage"}, submit("b", 41)), target=sglang) == expected


def test_a_refusal_is_no_finding(sglang):
    result = check(make("OnlyDirect", submit("a", 9)), target=sglang)
    assert result.is_refused and not result.findings and "page_first_direct" in result.not_checked["options"]
