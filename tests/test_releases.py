"""The drivers on whichever releases are the newest today, and public bugs on the releases that have them."""

import os
import re
import subprocess
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from hybridcheck.schedule.case import Case
from hybridcheck.schedule.files import load_cases
from hybridcheck.targets import open_target
from support import ROOT, check, read_report, submit

pytestmark = pytest.mark.releases
KNOWN = {"vllm": ROOT / "examples/vllm_known.yaml", "sglang": ROOT / "examples/sglang_scheduler_known.yaml"}
# What the bundled cases show that has been traced to the release, and is in no known file since a later one fixed it.
NGRAM_HANDOFF = "crash.AttributeError.overlap_utils.py:_maybe_init_ngram_bufs.2209"
TRACED = {("sglang", "0.5.22"): {"state.resumed.kv.handoff", NGRAM_HANDOFF}, ("sglang", "0.5.23"): {NGRAM_HANDOFF}}


def python_of(engine):
    return os.environ[f"{engine.upper()}_PYTHON"]


def newest(engine):
    listing = subprocess.check_output([python_of(engine), "-m", "pip", "index", "versions", engine], text=True)
    return re.search("Available versions: (.*)", listing)[1].split(", ")


def unpacked(engine, version):
    """In the engine's environment, where it is kept for the next run."""
    if not (folder := Path(python_of(engine)).parents[1] / "releases" / version).exists():
        install = ["install", "--quiet", "--no-deps", "--target", folder, f"{engine}=={version}"]
        subprocess.run([python_of(engine), "-m", "pip", *install], check=True)
    return folder


def on_release(engine, version, case):
    with closing(open_target(f"{engine}:{unpacked(engine, version)}", python_of(engine))) as target:
        result = check(case, mode=case.modes[0], target=target)
    assert not result.withheld, result.not_checked
    return [each.signature for each in result.findings]


def of(engine, *values):
    """One job has all of an engine's tests, so that no two download the same release."""
    return pytest.param(engine, *values, marks=pytest.mark.xdist_group(engine))


@pytest.mark.parametrize(("engine", "age"), [of(engine, age) for engine in KNOWN for age in range(3)])
def test_the_driver_fits_and_the_release_restores_from_the_host_and_hands_over(cli, engine, age):
    folder, python = unpacked(engine, version := newest(engine)[age]), python_of(engine)
    status, output = cli("driver", "test", folder, "--python", python)
    assert status == 0, output
    options = ["--target", f"{engine}:{folder}", "--python", python, "--known", KNOWN[engine], "--json", "r.json"]
    status, output = cli("verify", *options)
    traced, report = TRACED.get((engine, version), set()), read_report()
    assert (status, {*report["signatures"]}) == (1 if traced else 0, traced), output
    assert report["paths"]["host restore"] and report["examined"]["pd_pages"]


@pytest.mark.parametrize(
    ("engine", "name", "signature", "broken", "later"),
    [
        of("vllm", "pull_after_lease", "state.resumed.kv.handoff", "0.34.0", "0.35.0"),
        of("vllm", "checkpoint_over_live_state", "state.checkpoint-over-live-state", "0.35.0", "0.36.0"),
        of("vllm", "copy_of_a_copy", "crash.AssertionError.utils.py:copy_kv_cache_blocks_inplace", "0.35.0", "0.36.0"),
        of("vllm", "own_reservation", "crash.own-reservation", "0.35.0", "0.36.0"),
        of("vllm", "stale_after_reset", "crash.KeyError.scheduler.py:_remove_pending_job", "0.35.0", None),
        of("vllm", "stored_after_reuse", "state.stored-after-reuse", "0.35.0", "0.36.0"),
        of("vllm", "untaken_checkpoint", "hit.lost.device.untaken-checkpoint", "0.35.0", "0.36.0"),
    ],
)
def test_a_finding_shows_on_its_release_and_not_on_the_next(engine, name, signature, broken, later):
    [file] = load_cases([ROOT / f"findings/{engine}/{name}.yaml"])
    [found] = on_release(engine, broken, file.case)
    assert found.startswith(signature)
    if later:
        assert on_release(engine, later, file.case) == []


MAMBA = {"page_size": 8, "mamba_chunk_size": 4, "mamba_track_interval": 8}
HOST = {"device_tokens": 256, "host_pages": 64}
COLD = ["drain", {"evict": "device"}]
BUGS = {
    "mixed batch drops its snapshots": (
        "0.5.22", "0.5.23", "state.resumed.conv.hit.mixed-chunks", "linear_full", "normal",
        MAMBA | {"chunked_prefill_size": 24, "enable_mixed_chunk": True},
        [submit("x", 80, "X", 8), {"step": 4}, submit("a", 12), "drain", submit("b", 12)],
    ),
    "prefill sends what it is loading": (
        "0.5.22", "0.5.23", "state.resumed.kv.handoff", "full", "pd",
        HOST | {"page_size": 16, "disaggregation_decode_enable_radix_cache": False},
        [submit("a", 17), *COLD, submit("b", 17), submit("c", 17)],
    ),
    "refused load leaves no state": (
        "0.5.23", "1.0.1", "state.resumed.conv.hit", "linear_full", "normal", MAMBA | HOST,
        [submit("a", 9), "drain", submit("b", 25), *COLD, submit("c", 9), "drain", submit("d", 25, fail={"load": 0})],
    ),
}  # fmt: skip


@pytest.mark.parametrize(("engine", "name"), [of("sglang", name) for name in BUGS])
def test_a_public_bug_shows_on_its_release_and_not_on_the_next(engine, name):
    broken, fixed, signature, family, mode, config, steps = BUGS[name]
    fields = {"format": 1, "family": family, "policy": engine, "modes": [mode], "config": config, "steps": steps}
    case = msgspec.convert(fields, Case)
    assert (on_release(engine, broken, case), on_release(engine, fixed, case)) == ([signature], [])
