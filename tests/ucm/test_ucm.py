"""The published UCM wheel's Posix store. `make test-ucm` sets up its environment."""

import json
import os

import pytest

from support import ROOT

PYTHON = os.environ.get("UCM_PYTHON")
# One at a time, since two stores with `aio` can use up the machine's quota of AIO contexts.
pytestmark = [
    pytest.mark.ucm,
    pytest.mark.skipif(not PYTHON, reason="needs UCM_PYTHON"),
    pytest.mark.xdist_group("ucm"),
]
AIO = ["--set", "posix_io_engine=aio"]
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


@pytest.mark.parametrize(
    "path",
    sorted(set((ROOT / "findings/stores").glob("*.yaml")) - {ROOT / "findings/stores/silent_short_write.yaml"}),
    ids=lambda path: path.stem,
)
def test_each_documented_finding_replays(cli, path):
    status, output = cli(
        "store", "ucm", path, "--python", PYTHON, *AIO * (path.stem in ("second_tensor", "unaligned_size"))
    )
    assert (status, f"FAIL {path.read_text().split()[1].rstrip(':')}" in output) == (1, True), output
    assert cli("store", "bundled", path)[0] == 0


def test_it_serves_as_the_engines_storage_tier(cli):
    cases = [ROOT / "cases" / name for name in ("mla/hicache.yaml", "deepseek_v4/hicache.yaml")]
    status, output = cli("verify", *cases, "--store", "ucm", "--python", PYTHON, "--model", "witness")
    assert (status, "storage in UCM 0.9.0rc3" in output) == (0, True), output


def test_it_cannot_be_pointed_at_the_users_files(cli):
    status, output = cli("store", "ucm", "--python", PYTHON, "--set", "storage_backends=[.]")
    assert (status, "scratch folder" in output) == (2, True)
