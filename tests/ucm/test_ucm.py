"""The published UCM wheel's stores. `make test-ucm` sets up its environment."""

import json
import os

import pytest

from hybridcheck.subjects.records import record_file
from support import ROOT, read_report

PYTHON = os.environ.get("UCM_PYTHON")
# One at a time, since two stores with `aio` can use up the machine's quota of AIO contexts.
pytestmark = [
    pytest.mark.ucm,
    pytest.mark.skipif(not PYTHON, reason="needs UCM_PYTHON"),
    pytest.mark.xdist_group("ucm"),
]
AIO = ["--set", "posix_io_engine=aio"]
CACHE = ["--set", "store_pipeline=Cache|Posix"]
RECORDS = [record for record in record_file("stores").findings if record.releases[0].startswith("UCM")]
ALWAYS = {"whole-block.early-hit", "identity.layout", "identity.dtype", "damage.changed-byte", "damage.lasting-hit"}


@pytest.mark.parametrize(
    ("options", "found", "sound"),
    [
        ([], ALWAYS, {"round-trip", "bounds", "lookup", "visible", "options", "tasks", "tokens", "serialisation"}),
        (AIO, ALWAYS | {"round-trip.unfilled", "bounds.guard"}, {"lookup", "tasks", "tokens"}),
    ],
)
def test_the_suite_finds_the_known_defects_unaimed(cli, tmp_path, options, found, sound):
    # `aio` has races, and each that shows sends the search another way, so there the seed does not fix the cases.
    count = 400 if options == AIO else 100
    status, output = cli(
        "store", "ucm", "--python", PYTHON, "--seed", 1, "--schedules", count, "--json", "out.json", *options
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert status == 1
    assert found <= {finding["signature"] for finding in report["findings"]}, output
    assert sound <= {row["name"] for row in report["invariants"] if row["status"] == "holds"}, output
    assert {path.name for path in tmp_path.iterdir()} == {"out.json", ".hybridcheck"}


def test_it_finds_the_defects_of_the_cache_stage_unaimed(cli):
    status, output = cli("store", "ucm", "--python", PYTHON, "--seed", 1, "--schedules", 25, "--json", "r.json", *CACHE)
    report = read_report()
    assert status == 1 and {"serialisation.stalled", "honest-hit.never-dumped"} <= {*report["signatures"]}, output
    sound = {row["name"] for row in report["invariants"] if row["status"] == "holds"}
    assert {"round-trip", "bounds", "tokens"} <= sound, output


def test_the_cache_stage_gathers_and_scatters_unequal_tensors_at_odd_addresses_under_direct_io(cli, tmp_path):
    geometry = "{mla: true, layout: page_first_kv_split, latent: 37, rotary: 6, misalign: 1}"
    steps = "[dump: {blocks: [a, b]}, restart: {variant: {io_direct: true}}, load: {blocks: [b, a]}]"
    (case := tmp_path / "case.yaml").write_text(f"{{format: 1, geometry: {geometry}, steps: {steps}}}")
    status, output = cli("store", "ucm", case, "--python", PYTHON, *CACHE)
    assert status == 0, output


def test_a_build_that_would_ignore_the_host_buffer_option_is_refused(cli):
    status, output = cli("store", "ucm", "--python", PYTHON, *CACHE, "--set", "cache_use_host_buffer=true")
    assert status == 2 and "this build has no cache_use_host_buffer" in output


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_each_documented_finding_replays(cli, record):
    path, options = ROOT / f"findings/stores/{record.name}.yaml", [f"--set={each}" for each in record.options]
    status, output = cli("store", "ucm", path, "--python", PYTHON, *options)
    assert (status, f"FAIL {record.signatures[0].signature}" in output) == (1, True), output
    assert cli("store", "bundled", path)[0] == 0


def test_it_serves_as_the_engines_storage_tier(cli):
    cases = [ROOT / "cases" / name for name in ("mla/hicache.yaml", "deepseek_v4/hicache.yaml")]
    status, output = cli("verify", *cases, "--store", "ucm", "--python", PYTHON, "--model", "witness")
    assert (status, "storage in UCM 0.9.0rc3" in output) == (0, True), output


def test_it_cannot_be_pointed_at_the_users_files(cli):
    status, output = cli("store", "ucm", "--python", PYTHON, "--set", "storage_backends=[.]")
    assert (status, "scratch folder" in output) == (2, True)
