"""The optional methods of a cache adapter."""

import pytest

from support import read_report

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
        ("SharesItself", "crash.decode_cache-type"),
    ],
)
def test_the_search_finds_a_bug_in_each_optional_method(cli, name, kind):
    status, output = search(cli, name, 300)
    assert status == 1, output
    assert read_report()["signatures"][0].startswith(kind)


def test_a_feature_without_its_method_is_refused_by_name(cli):
    status, output = search(cli, "Unannounced", 1)
    assert (status, "no `announce_keys`" in output) == (2, True)
