"""The optional methods of a cache adapter."""

import pytest

from hybridcheck.targets import open_target
from support import check, make_case, make_full_case, make_window_case, read_report, submit

pytestmark = pytest.mark.usefixtures("in_process")


def search(cli, name, num_schedules):
    options = "--seed", 0, "--schedules", num_schedules, "--stop-at-first", "--json", "r.json"
    return cli("fuzz", "--target", f"serving_caches:{name}", *options)


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("ServingAdapter", ["draft rejection", "reordered pages", "session hit", "disrupted step in flight"]),
        ("Windowed", ["decode-side hit", "hit over media", "hit under an adapter"]),
        ("Rewinding", ["rewind in place", "early stop"]),
        ("Loading", ["failed load", "host restore"]),
    ],
)
def test_a_right_cache_passes_with_all_that_its_methods_allow(cli, depth, name, paths):
    status, output = search(cli, name, depth(30, 300))
    assert status == 0, output
    assert [path for path in paths if not read_report()["paths"][path]] == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("TailKeepsItsDrafts", "state"),
        ("HandoffSlicesConvsAsOne", "state.resumed.conv"),
        ("AbortPublishesReservedPages", "state"),
        ("KeyOmitsTheAdapter", ("state", "hit.undue")),
        ("BelievesFailedLoads", ("state", "hit.undue")),
    ],
)
def test_the_search_finds_a_bug_in_each_optional_method(cli, name, kind):
    status, output = search(cli, name, 300)
    assert status == 1, output
    assert read_report()["signatures"][0].startswith(kind)


@pytest.mark.parametrize(
    ("name", "cause"), [("Unannounced", "no `announce_keys`"), ("SharesItself", "another adapter")]
)
def test_a_malformed_adapter_is_refused_with_the_cause(cli, name, cause):
    status, output = search(cli, name, 1)
    assert (status, cause in output) == (2, True)


def run(name, case):
    return check(case, target=open_target(f"serving_caches:{name}"))


def found(name, case):
    return [finding.signature for finding in run(name, case).findings]


def turn(name, last, length):
    return {
        "submit": {"id": name, "prompt": [["A", 17], *last, [name, length]], "max_new_tokens": 1, "session": "chat"}
    }


def test_a_cache_may_drop_a_session_for_lack_of_room_if_it_says_so():
    steps = turn("a", [], 1), "drain", submit("big", 60, "B"), "drain", turn("b", [["a", 1], {"output": "a"}], 1)
    case = make_case(*steps, device_tokens=64)
    assert (found("DropsSessionsItself", case), found("DropsSessionsSilently", case)) == ([], ["hit.lost.device"])


def test_a_turn_that_adds_no_point_keeps_the_last_ones():
    second = [["a", 1], {"output": "a"}]
    steps = turn("a", [], 1), "drain", turn("b", second, 1), "drain", {"evict": "device"}
    case = make_case(*steps, turn("c", [*second, ["b", 1], {"output": "b"}], 1))
    assert (found("ServingAdapter", case), found("ShortTurnLosesThePin", case)) == ([], ["hit.lost.device"])


def test_a_page_is_checked_although_one_of_another_kind_has_the_same_bytes():
    assert found("ShowsKvAsItsWindow", make_window_case(submit("a", 9), family="linear_window_full")) == [
        "state.cached.window"
    ]


def test_what_could_not_be_compared_is_not_counted_and_is_named():
    beyond, unnamed = (run(name, make_case(submit("a", 9))) for name in ("ShowsPagesBeyond", "NamesNoFreeList"))
    assert (beyond.examined["cached_pages"], beyond.missing_evidence) == (0, {"cached_pages"})
    assert "`free` or `unused`" in unnamed.not_checked["readers"]


def test_a_released_adapter_that_lists_drafts_still_runs_without_any():
    result = run("ListsDraftsOnly", make_full_case(submit("a", 9), mtp_step=2))
    assert (result.findings, result.examined["tokens"]) == ([], 4)
