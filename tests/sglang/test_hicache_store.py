"""SGLang's storage backends under `hybridcheck store`, and its HTTP contract."""

import json
import os
import subprocess

import pytest

from hybridcheck.servers.apis.sglang import SGLang
from hybridcheck.servers.replies import Ask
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


def test_the_server_adapters_request_meets_sglangs_own_contract():
    check = "import json, sys; from sglang.api.v1.api_types import GenerateRequest as R; "
    check += "R.from_json_value(json.load(sys.stdin))"
    body = SGLang.body(Ask((1, 2, 3), 4, "salt"))
    runs = [
        subprocess.run([PYTHON, "-c", check], input=json.dumps(each), text=True)
        for each in (body, body | {"top_logprobs_num": "x"})
    ]
    assert [run.returncode for run in runs] == [0, 1]
