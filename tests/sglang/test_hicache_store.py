"""SGLang's storage backends under `hybridcheck store`."""

import json
import os

import pytest

from support import ROOT

PYTHON = os.environ.get("SGLANG_PYTHON")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="needs SGLANG_PYTHON")]


def test_hicachefile_serves_a_changed_byte_and_breaks_only_the_documented_invariants(cli, tmp_path):
    status, output = cli("store", "hicache:HiCacheFile", "--python", PYTHON, "--seed", 1, "--json", "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (status, "FAIL damage.changed-byte" in output) == (1, True)
    assert {row["name"] for row in report["invariants"] if row["status"] != "holds"} == {
        "visible",
        "damage",
        "identity",
    }


def test_it_serves_as_the_engines_storage_tier(cli):
    status, output = cli(
        "verify", ROOT / "cases/mla/hicache.yaml", "--store", "hicache:HiCacheFile", "--python", PYTHON
    )
    assert status == 0, output
