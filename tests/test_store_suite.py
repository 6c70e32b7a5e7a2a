"""`hybridcheck store`: sound stores pass, and each invariant is broken by a store that has its fault."""

import json
import shlex
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.files import save_case
from hybridcheck.stores.case import load_store_case
from hybridcheck.stores.invariants import CLAIMS
from hybridcheck.stores.remote import RemoteStores
from hybridcheck.stores.strategies import HOLDS, LAYOUTS, WEIGHTS, generate, simpler
from hybridcheck_engine.store import HostPoolStore
from hybridcheck_reference.store import Promises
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
        ("TakesWhatItShouldRefuse", "options.accepted"),
        ("NamesFilesByOptions", "options.unreadable"),
        ("WritesLate", "tasks.late-write"),
        ("StartsOnlyWhenEmpty", "tasks.restart"),
        ("FailsToClose", "tasks.OSError"),
        ("Dies", "tasks.SIGSEGV"),
        ("TakesTheLeastOfEachPool", "hybrid.too-long"),
    ],
)
def test_a_planted_fault_is_found_shrunk_and_replayed(store, cli, name, signature):
    status, output, report = store(f"outside_stores:{name}", schedules=40)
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


def test_a_store_that_wears_its_process_out_gets_new_ones_and_its_death_is_still_seen():
    damaged = load_store_case(ROOT / "findings/stores/short_file.yaml", Promises())
    with closing(RemoteStores("outside_stores:DiesInAFork")) as stores:
        outcomes = [stores.play(case) for case in (HOLDS[0], HOLDS[0], damaged, HOLDS[0])]
    assert [list(outcome.violations) for outcome in outcomes] == [[], [], ["tasks.SIGSEGV"], []]


@pytest.mark.parametrize(("mla", "signature"), [("true", "round-trip.wrong-bytes"), ("false", "identity.tp_rank")])
def test_the_rank_is_blamed_only_where_ranks_hold_different_values(store, tmp_path, mla, signature):
    steps = "[dump: {blocks: [a]}, restart: {tp_rank: 1}]"
    (tmp_path / "case.yaml").write_text(f"format: 1\ngeometry: {{mla: {mla}}}\nsteps: {steps}")
    _, _, report = store("outside_stores:IgnoresRankAndReverses", "case.yaml")
    assert [finding["signature"] for finding in report["findings"]] == [signature]


def test_what_a_store_does_not_promise_is_said_and_fails_nothing(store):
    status, output, _ = store("outside_stores:AdmitsNoChecksum")
    assert (status, "Not promised by this store" in output) == (0, True)


def test_an_invariant_that_a_short_search_misses_is_not_excused(store, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "damage", 0)
    status, _, report = store("bundled", schedules=1)
    assert (status, {row["name"]: row["status"] for row in report["invariants"]}["damage"]) == (3, "not reached")


@pytest.mark.parametrize(
    "paths", [[], [ROOT / "findings/stores/short_file.yaml", ROOT / "findings/stores/changed_byte.yaml"]]
)
def test_an_interrupt_keeps_the_finding_and_leaves_nothing_behind(store, tmp_path, monkeypatch, paths):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    status, output, report = store("outside_stores:InterruptsItsSecondCase", *paths)
    [finding] = report["findings"]
    assert (status, finding["signature"], "; interrupted;" in output) == (1, "bounds.source", True)
    assert Path(finding["case_file"]).is_file()
    assert (list(scratch.iterdir()), Path("/proc", Path("pid").read_text()).exists()) == ([], False)


def test_a_case_that_the_store_refuses_does_not_pass(store):
    status, output, _ = store("outside_stores:Plain", ROOT / "findings/stores")
    assert (status, "its blocks have one shard" in output) == (3, True), output


def test_every_case_that_a_search_could_save_loads_again(tmp_path):
    promises, random = HostPoolStore.promises({}), Random(1)
    for case in (generate(random, promises, LAYOUTS) for _ in range(20)):
        for each in (case, *list(simpler(case))[-3:]):
            assert load_store_case(save_case(each, "", tmp_path), promises) == each


def test_an_editors_bom_and_crlf_change_nothing_and_a_blocks_name_is_no_path(store, tmp_path):
    text = "format: 1\nsteps:\n  - dump: {blocks: [../../块]}\n  - load: {blocks: [../../块]}\n"
    (tmp_path / "mon café.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert store("bundled", "mon café.yaml")[0] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: [dump: {blocks: []}]", "blocks"),
        ("steps: [dump: {blocks: [a], shards: [1]}]", "step 1 dumps a shard beyond"),
        ("steps: [hybrid: {pages: 2, pools: [{trailing: 1, has: [2]}]}]", "page beyond"),
        ("steps: [damage: {block: a, how: flip, at: 1000000000000}]", "damage.at"),
        ("steps: [restart: {variant: {io_direkt: true}}]", "no variant"),
        ("steps: []\nvariant: {file_path: /elsewhere}", "no variant"),
        ("steps: [restart: {layout: page_first_kv_split}]\ngeometry: {mla: false}", "only MLA"),
        (
            f"steps: [dump: {{blocks: {[*'abcde']}}}]\n"
            "geometry: {layers: 8, page_size: 64, latent: 1024, shards: 8, mla: false}",
            "limit of 64",
        ),
    ],
)
def test_an_impossible_case_is_refused(tmp_path, text, cause):
    (path := tmp_path / "case.yaml").write_text(f"format: 1\n{text}")
    with pytest.raises(UsageError, match=cause):
        load_store_case(path, HostPoolStore.promises({}))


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
        (["store", "outside_stores:HasNoMethods"], "no method `lookup`"),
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
