"""A key of a written case that applied in none of its runs is named in the report."""

from pathlib import Path

import msgspec
import pytest

from support import HOST, make_case, make_full_case, submit


def verify(cli, case, *modes):
    Path("c.yaml").write_bytes(msgspec.yaml.encode(msgspec.structs.replace(case, models=("witness",), modes=modes)))
    status, output = cli("verify", "c.yaml")
    return status, [line for line in output.splitlines() if line.startswith("UNUSED")]


def test_an_expectation_and_failures_that_can_never_apply_are_named(cli):
    case = make_full_case(submit("a", 40, expect_decode={"device": 36}, fail={"pd": 99, "backup": 0}))
    keys = "`expect_decode` of request a, `fail.backup` of request a, `fail.pd` of request a"
    assert verify(cli, case, "normal") == (0, [f"UNUSED in c, in every run: {keys}."])


@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ([submit("a", 9, delay={"offload": [2]})], "`delay.offload` of request a"),
        ([submit("a", 39, accept=[1]), {"step": 1}, {"abort": "a"}, submit("b", 9)], "`accept` of request a"),
        ([submit("a", 9), "drain", {"abort": "a"}], "`abort: a`"),
        ([submit("a", 9), "drain", {"pause": "a"}], "`pause: a`"),
    ],
)
def test_so_is_what_came_too_late_or_lacks_its_feature(cli, steps, key):
    assert verify(cli, make_case(*steps, mtp_step=1), "normal", "pd") == (0, [f"UNUSED in c, in every run: {key}."])


def test_a_key_that_applied_in_one_mode_is_not(cli):
    first = submit("a", 39, expect_decode={"device": 0}, delay={"pd": [1], "offload": [1]})
    case = make_case(first, "drain", submit("b", 9, "B", fail={"pd": 0}), **HOST)
    assert verify(cli, case, "normal", "pd") == (0, [])
