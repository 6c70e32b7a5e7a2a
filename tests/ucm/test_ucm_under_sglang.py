"""UCM's own HiCache backend and stores, under SGLang's scheduler."""

import os
from contextlib import closing

import pytest

from hybridcheck.schedule.connectors import UCM_BACKEND
from hybridcheck.schedule.files import load_cases
from hybridcheck.targets import open_target
from support import ROOT, check, make_mla_case, read_report, submit

PYTHON = os.environ.get("UCM_SGLANG_PYTHON", "")
pytestmark = [pytest.mark.ucm_sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-ucm`")]
SET = f"--set=hicache_storage_backend={UCM_BACKEND}"


@pytest.mark.parametrize("mode", ["normal", "pd"])
def test_an_mla_request_is_restored_from_disk_through_cache_posix(mode):
    """The case expects each tier's hit. Without the last option, the Cache stage would answer from its memory."""
    own = {"store_pipeline": "Cache|Posix", "cache_load_backend_only": True}
    options = {"kv_connector_extra_config": {"ucm_connector_config": own}}
    overrides = {"hicache_storage_backend": UCM_BACKEND, "hicache_storage_backend_extra_config": options}
    [file] = load_cases([ROOT / "cases/mla/hicache.yaml"], overrides)
    [damaged] = load_cases([ROOT / "findings/sglang_scheduler/flipped_bit.yaml"], overrides)
    with closing(open_target("sglang", PYTHON)) as target:
        result = check(file.case, mode=mode, target=target)
        assert (result.findings, result.missing_evidence) == ([], set())
        assert result.paths["disk restore"] and result.examined["cells"] > 10_000
        # So the bytes do come from the files.
        assert [each.signature for each in check(damaged.case, target=target).findings] == ["state.damaged-file"]


def test_the_bundled_cases_restore_each_family_through_it(cli):
    known = ROOT / "examples/sglang_scheduler_known.yaml"
    status, output = cli("verify", "--target", "sglang", "--python", PYTHON, SET, "--known", known, "--json", "r.json")
    assert status == 0 and read_report()["paths"]["disk restore"] > 10, output


def test_a_dump_through_cache_posix_that_the_schedule_fails_is_only_a_miss():
    options = {"kv_connector_extra_config": {"ucm_connector_config": {"store_pipeline": "Cache|Posix"}}}
    first = submit("a", 17, max_new_tokens=1, fail={"backup": 0})
    steps = first, "drain", {"evict": "device"}, {"evict": "host"}, submit("b", 17)
    storage = {"hicache_storage_backend": UCM_BACKEND, "hicache_storage_backend_extra_config": options}
    with closing(open_target("sglang", PYTHON)) as target:
        result = check(make_mla_case(*steps, page_size=4, host_pages=32, **storage), target=target)
    assert (result.findings, result.missing_evidence, result.paths["disk restore"]) == ([], set(), 0)
    assert "the schedule makes this dump fail" in str(result.handled)
