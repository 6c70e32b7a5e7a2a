"""`hybridcheck store`: sound stores pass, and each invariant is broken by a store that has its fault."""

import json
import shlex
from contextlib import closing

import pytest

from hybridcheck.stores.invariants import CLAIMS
from hybridcheck.stores.remote import RemoteStores
from hybridcheck.stores.strategies import HOLDS, LAYOUTS
from support import ROOT

pytestmark = pytest.mark.usefixtures("outside_code")


@pytest.fixture
def store(cli, tmp_path):
    def run(name, *arguments, schedules=100):
        status, output = cli("store", name, "--seed", 1, "--schedules", schedules, "--json", "out.json", *arguments)
        return status, output, json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.parametrize("io_direct", ["true", "false"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bundled_store_holds_every_invariant(store, layout, io_direct):
    status, output, report = store("bundled", "--layout", layout, "--set", f"io_direct={io_direct}", schedules=50)
    assert status == 0, output
    assert [(row["name"], row["status"]) for row in report["invariants"]] == [(name, "holds") for name in CLAIMS]


def test_a_plain_sound_store_raises_no_alarm(store):
    status, output, _ = store("outside_stores:Plain")
    assert status == 0, output


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("FillsOneTensor", "round-trip.unfilled"),
        ("ClearsItsSource", "bounds.source"),
        ("Overruns", "bounds.guard"),
        ("CountsAllHits", "lookup.count_leading"),
        ("RemembersFailedLoads", "honest-hit.never-dumped"),
        ("WritesInPlace", "honest-hit.failed-dump"),
        ("CommitsOnTheLastShard", "whole-block.early-hit"),
        ("WritesInPlace", "whole-block.killed"),
        ("SwallowsErrors", "visible.lost-write"),
        ("NoChecksum", "damage.changed-byte"),
        ("KeepsDamagedFiles", "damage.lasting-hit"),
        ("IgnoresLayout", "identity.layout"),
        ("NamesFilesByOptions", "options.unreadable"),
        ("WritesLate", "tasks.late-write"),
        ("Dies", "tasks.SIGKILL"),
        ("TakesTheLeastOfEachPool", "hybrid.too-long"),
    ],
)
def test_a_planted_fault_is_found_shrunk_and_replayed(store, cli, name, signature):
    status, output, report = store(f"outside_stores:{name}", schedules=200)
    findings = {finding["signature"]: finding for finding in report["findings"]}
    assert status == 1
    assert findings[signature]["step"] <= 4
    replay = next(
        line for line in output.splitlines() if "Replay:" in line and findings[signature]["case_file"] in line
    )
    status, output = cli(*shlex.split(replay)[2:])
    assert (status, f"FAIL {signature}" in output) == (1, True)


def test_inline_copies_fail_the_serialisation_test_and_nothing_else(store):
    _, _, report = store("inline_copy_store:InlineCopyStore", schedules=30)
    assert [finding["signature"] for finding in report["findings"]] == ["serialisation.dispatcher"]


def test_a_store_that_says_nothing_of_its_threads_is_held_at_its_file():
    with closing(RemoteStores("outside_stores:OneCallAtATime")) as stores:
        load_and_load, load_and_dump = map(stores.play, HOLDS[-3:-1])
    assert list(load_and_load.violations) == ["serialisation.stalled"]
    assert (load_and_dump.violations, load_and_dump.checks["serialisation"]) == ({}, 1)


def test_what_a_store_does_not_promise_is_said_and_fails_nothing(store):
    status, output, _ = store("outside_stores:AdmitsNoChecksum")
    assert (status, "Not promised by this store" in output) == (0, True)


def test_an_outside_store_can_be_the_engines_storage_tier(cli):
    cases = [ROOT / "cases/mla", ROOT / "cases/linear_full/tiers.yaml", ROOT / "cases/deepseek_v4/broken_promise.yaml"]
    status, output = cli("verify", *cases, "--model", "witness", "--store", "outside_stores:Plain")
    assert (status, "storage in outside_stores:Plain" in output) == (0, True), output
    status, output = cli("verify", cases[0], "--model", "witness", "--store", "outside_stores:NoChecksum")
    assert (status, "--store outside_stores:NoChecksum" in output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["store", "posix"], "use bundled, ucm"),
        (["store", "nowhere:Store"], "No module named 'nowhere'"),
        (["store", "ucm"], "--python"),
        (["store", "bundled", "--set", "io_direkt=true"], "io_direkt"),
        (["store", "bundled", "--set", "use_gdr=true"], "use_gdr"),
        (["store", "bundled", ROOT / "cases/mla/hicache.yaml"], "`family` is not a known key"),
        (["verify", "--set", "store.io_direct=maybe"], "io_direct"),
    ],
)
def test_bad_usage_names_its_cause(cli, arguments, cause):
    status, output = cli(*arguments)
    assert (status, cause in output, "Traceback" in output) == (2, True, False), output
