import re
import subprocess
import sys

import pytest

import hybridcheck
from hybridcheck import Bench, UsageError, load_case
from support import ROOT

TIERS = ROOT / "cases/linear_full/tiers.yaml"


def test_the_page_lists_exactly_the_public_names():
    rows = [line for line in (ROOT / "docs/api.md").read_text().splitlines() if line.startswith("| `")]
    listed = {name for row in rows for name in re.findall(r"`(\w+)[`(]", row.split(" | ")[0])}
    assert listed == set(hybridcheck.__all__)


def test_an_adapter_needs_few_of_our_dependencies():
    code = "import sys; from hybridcheck import CacheAdapter, Pool, Target, events; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hybridcheck.execution.adapter" in modules
    assert not {"hypothesis", "torch", "typer", "yaml"} & set(modules)


def test_a_bench_passes_a_sound_target_and_gives_the_report_of_a_broken_one():
    with Bench() as sound, Bench("fault:storage-restores-kv-only") as broken:
        sound.check(load_case(TIERS))
        with pytest.raises(AssertionError, match=r"(?s)FAIL case.*# case.yaml\nformat: 1"):
            broken.check(load_case(TIERS))
        with pytest.raises(AssertionError, match="FAIL tiers"):
            broken.verify(TIERS)
        with pytest.raises(AssertionError, match="never reached"):
            sound.fuzz(schedules=1)
        with pytest.raises(AssertionError, match="did not run: needs family mla"):
            broken.check(load_case(ROOT / "cases/mla/hicache.yaml"))
        with pytest.raises(UsageError, match="does not support the family mla"):
            broken.cases("mla")
