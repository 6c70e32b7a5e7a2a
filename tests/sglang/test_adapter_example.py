"""examples/sglang_adapter: SGLang's tree and HiCache under our scheduler."""

import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from hybridcheck.schedule.files import load_cases
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from support import COLD_TIERS, REAL_V4, ROOT, check, make_v4_case, read_report, signatures, submit

PYTHON = os.environ.get("SGLANG_PYTHON", "")
pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]

IMPORTS = ChildOptions(imports=(str(ROOT / "examples"), str(Path(__file__).parent)))
REAL = REAL_V4 | {
    "chunked_prefill_size": 512,
    "device_tokens": 2048,
    "host_pages": 16,
    "hicache_storage_backend": "file",
}
OBSERVED = load_cases([ROOT / "tests/observed/sglang_cases.jsonl"])
PLACES = [f"{name} {part}" for name in ("window", "c4", "key", "c128") for part in ("data", "scales")]
PLACES += ["c4_ring data", "key_ring data"]


@pytest.fixture(
    scope="module", params=[pytest.param(core, marks=pytest.mark.xdist_group(core)) for core in ("rust", "python")]
)
def sglang(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", request.param)
        with closing(open_target("sglang_adapter:v4", PYTHON, options=IMPORTS)) as target:
            yield target


@pytest.fixture(scope="module")
def corrupted():
    with closing(open_target("corrupted:target", PYTHON, options=IMPORTS)) as target:
        yield target


@pytest.mark.parametrize("file", OBSERVED, ids=lambda file: file.name)
def test_it_gives_the_observed_hits(sglang, file):
    assert not check(file.case, target=sglang).findings


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("over_promise", ["hit.over-promise"]),
        ("flipped_bit", ["state.damaged-file"]),
        ("uncounted_head", ["hit.expect.host", "hit.lost.host.selective"]),
    ],
)
def test_each_finding_shows_there_and_not_on_the_bundled_engine(sglang, name, expected):
    [file] = load_cases([ROOT / f"findings/sglang/{name}.yaml"])
    assert signatures(file.case, target=sglang) == expected
    assert signatures(file.case) == []


def test_two_loads_of_one_path_in_a_batch_are_both_hits_under_write_back(sglang):
    steps = [submit("a", 2049), "drain", {"evict": "device"}, submit("b", 2049), submit("c", 896, expect={"host": 768})]
    config = {
        "hicache_write_policy": "write_back",
        "chunked_prefill_size": 768,
        "host_pages": 64,
        "device_tokens": 8192,
    }
    assert signatures(make_v4_case(*steps, **REAL_V4 | config), target=sglang) == []


@pytest.mark.parametrize("component", ["c4", "key", "c128", "window", "c4_ring", "key_ring"])
def test_a_missing_file_is_a_clean_miss(sglang, component):
    steps = [
        submit("a", 600),
        "drain",
        *COLD_TIERS,
        {"lose_storage": component},
        submit("b", 600, expect={"storage": 0}),
    ]
    assert set(signatures(make_v4_case(*steps, **REAL), target=sglang)) <= {"hit.over-promise"}


@pytest.mark.xdist_group("corrupted")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_a_flipped_bit_is_reported(corrupted, tier, place):
    evictions = COLD_TIERS[: ["device", "host", "storage"].index(tier)]
    case = make_v4_case(
        submit("a", 600), "drain", *evictions, submit(f"{tier} {place}", 600, expect={tier: 512}), **REAL
    )
    assert signatures(case, target=corrupted) == [f"state.resumed.{place.split()[0]}", "token.reference"]


@pytest.mark.xdist_group("corrupted")
def test_a_flipped_bit_in_a_running_requests_c128_ring_is_reported(corrupted):
    case = make_v4_case(
        submit("a", 125, max_new_tokens=8), {"step": 1}, submit("device c128_ring data", 1, "B"), **REAL
    )
    assert "state.written.c128" in signatures(case, target=corrupted)


@pytest.mark.parametrize("name", ["v4", *(pytest.param(each, marks=pytest.mark.soak) for each in ("mamba", "full"))])
def test_the_bundled_cases_and_a_search_raise_no_false_alarm(cli, outside_code, name, depth):
    options = ["--target", f"sglang_adapter:{name}", "--python", PYTHON, "--known", ROOT / "examples/sglang_known.yaml"]
    status, output = cli("verify", *options)
    assert status == 0, output
    status, output = cli("fuzz", "--seed", 0, "--schedules", depth(30, 60), *options, "--json", "r.json")
    assert (status, read_report()["examined"]["hits_owed"] > 0) == (0, True), output


def test_an_interpreter_without_sglang_is_named(cli):
    status, output = cli("verify", "--target", "sglang", "--python", sys.executable)
    assert (status, "has no sglang" in output) == (2, True)
