"""A PASS says what was examined, and nothing passes that was not."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import just
from msgspec.structs import replace

from hybridcheck import Bench, events, load_case
from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.results import Report
from hybridcheck.targets import open_target
from support import INPUTS, ROOT, check, make_case, make_v4_case, read_report, submit

pytestmark = pytest.mark.usefixtures("in_process")

ONE = INPUTS / "one.yaml"
REPEAT = make_case(submit("a", 39), "drain", submit("b", 39, expect={"device": 36}))


@pytest.fixture
def run(cli):
    def run(*arguments):
        status, output = cli(*arguments, "--json", "r.json")
        return status, output, read_report()

    return run


def test_the_counts_are_those_of_the_run(run):
    status, output, report = run("verify", ONE)
    counts = report["examined"]
    # In each mode: 2 requests of 4 tokens, and b's hit on each worker. 2 layers of 21 rows each, written or resumed.
    assert (status, counts["tokens"], counts["hits_owed"], counts["pd_pages"]) == (0, 16, 3, 2)
    assert (counts["cells"] > 2 * 2 * 2 * 21, counts["slots"] > 256, report["not_checked"]) == (True, True, {})
    assert "\nExamined: 16 tokens, " in output


@pytest.mark.parametrize(
    "command",
    [
        ["verify", INPUTS / "abort.yaml"],
        ["verify", ONE, "--mode", "normal", "--target", "block_adapter:BlockAdapter"],
        ["fuzz", "--family", "mla", "--schedules", 1, "--seed", 0],
        ["trace", INPUTS / "two_requests.jsonl", "--mode", "normal"],
        ["store", "bundled", ROOT / "findings/stores/short_file.yaml"],
        ["faults", "last-token-twice", "--seed", 1, "--no-baselines"],
    ],
    ids=lambda command: command[0],
)
def test_every_zero_has_a_reason_in_every_commands_report(run, command):
    report = run(*command)[2]
    assert [*report["examined"]] == ["tokens", "cells", "hits_owed", "slots", "cached_pages", "pd_pages"]
    assert all(report["not_checked"][what] for what, count in report["examined"].items() if not count)


def test_no_token_is_no_pass_for_a_command_and_may_be_for_one_test_among_many(run):
    status, output, _ = run("verify", INPUTS / "abort.yaml")
    assert (status, "INCONCLUSIVE no token was examined" in output) == (3, True)
    with Bench() as bench:
        bench.check(load_case(INPUTS / "abort.yaml"))


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("Miscounts", "accounting.count.free-blocks"),
        ("MiscountsYield", "accounting.count.free-blocks"),
        ("MiscountsDict", "accounting.count.free-blocks"),
        ("NestedAudit", "crash.audit-type"),
        ("NeverReleases", "accounting.ended-request.blocks"),
        ("NeverReleasesById", "accounting.ended-request.blocks"),
    ],
)
def test_nothing_in_an_audit_is_dropped_or_overlooked(run, name, signature):
    status, _, report = run("verify", ONE, "--target", f"flawed:{name}")
    assert (status, report["signatures"]) == (1, [signature])


def test_a_connector_must_have_restored_a_request_in_each_family():
    report = Report(open_target("bundled").capabilities, needs_tokens=False)
    report.num_with_connector.update(full=9, mla=9)
    report.num_restoring.update(full=9)
    assert report.verdict == "inconclusive" and "through the connector in mla;" in report.all_doubts[0]
    report.num_restoring.update(mla=1)
    assert report.verdict == "pass"


def test_an_owner_that_only_shares_a_requests_name_is_no_request():
    import flawed

    assert check(make_case(submit("the free list", 9)), target=flawed.Engine()).findings == []


def test_requests_that_cannot_be_told_among_the_owners_are_said_to_be_unchecked(run):
    assert (
        "`requests`"
        in run("verify", ONE, "--target", "flawed:RenamedOwner")[2]["not_checked"]["memory_of_ended_requests"]
    )


def test_a_trace_finds_what_an_ended_request_owns_too(run):
    report = run("trace", INPUTS / "two_requests.jsonl", "--family", "full", "--target", "flawed:NeverReleases")[2]
    assert report["signatures"] == ["accounting.ended-request.blocks"]


def test_an_empty_audit_passes_only_if_the_adapter_owns_up_to_it(run):
    status, output, report = run("verify", ONE, "--target", "flawed:EmptyAudit")
    assert (status, report["not_checked"]["slots"], "0 runs passed" in output) == (3, "the audit is empty", True)
    status, output, _ = run("verify", ONE, "--target", "flawed:AdmitsEmptyAudit")
    assert (status, "Not checked:\n  slots (the allocator is in C)" in output) == (0, True)


def test_an_engine_that_hides_its_leak_does_not_pass(run):
    assert run("verify", INPUTS / "abort.yaml", "--target", "flawed:leaks")[0] == 1
    status, _, report = run("verify", INPUTS / "abort.yaml", "--target", "flawed:leaks_quietly")
    assert (status, report["not_checked"]["cells"]) == (3, "the target sends no Cells")
    assert report["not_checked"]["slots"].startswith("the target sends no Audit")


def cells_edit(change):
    return lambda event: change(event) if isinstance(event, events.Cells) else event


def less(name):
    return cells_edit(lambda e: replace(e, components={key: e.components[key] for key in e.components if key != name}))


def last_rows_only(event):
    return replace(event, components={name: words[-3:] for name, words in event.components.items()})


@pytest.mark.parametrize(
    ("edit", "what", "words"),
    [
        (less("ssm"), "cells", "ssm rows"),
        (cells_edit(last_rows_only), "cells", "kv rows"),
        (cells_edit(lambda event: event if event.origin == "written" else None), "cells", "resumed kv rows"),
        (lambda e: None if isinstance(e, events.Audit) and e.worker == "decode" else e, "slots", "decode worker"),
        (lambda e: None if isinstance(e, events.Received | events.Moved) else e, "pd_pages", "Received"),
        (lambda e: None if e.worker == "prefill" and not isinstance(e, events.Audit) else e, "expect", "prefill"),
        (lambda e: None if isinstance(e, events.Matched) else e, "hits_owed", "Matched"),
        (lambda e: None if isinstance(e, events.Ran) else e, "cells", "Ran"),
    ],
    ids=[
        "a component",
        "rows",
        "resumed cells",
        "one worker's audit",
        "the handoff",
        "a whole worker",
        "hits",
        "passes",
    ],
)
def test_what_a_target_leaves_out_is_named(edit, what, words):
    import flawed

    assert check(REPEAT, mode="pd", target=flawed.Engine(follows_policy=False)).missing_evidence == set()
    result = check(REPEAT, mode="pd", target=flawed.Engine(edit, follows_policy=False))
    assert (what in result.missing_evidence, words in result.not_checked[what]) == (True, True)


def test_each_of_deepseek_v4s_components_must_be_shown():
    import flawed

    case = make_v4_case(submit("a", 21))
    for component in case.settings().family.components:
        assert check(case, target=flawed.Engine(less(component.name))).missing_evidence == {"cells"}


def test_runs_that_crash_before_their_first_token_do_not_pass(run):
    status, output, report = run("compare", "flawed:Dead", "flawed:Dead", ONE)
    assert (status, "0 runs passed, 1 cut short" in output) == (3, True)
    Path("known.yaml").write_text(
        f"format: 1\nknown: [{{signature: '{report['excused'][0]['signature']}', reason: r}}]"
    )
    assert run("verify", ONE, "--target", "flawed:Dead", "--known", "known.yaml")[0] == 3
    with Bench("flawed:Dead", known="known.yaml") as bench, pytest.raises(AssertionError, match="no token"):
        bench.check(load_case(ONE))
    with Bench("flawed:Dead", known="known.yaml") as bench:
        assert "before its first token" in bench._verify_file(load_cases([ONE])[0])
        with pytest.raises(Unsatisfiable):
            given(just(load_case(ONE)))(lambda case: bench.check(case))()


def test_a_known_finding_is_for_one_case_even_if_two_share_a_name(run):
    for folder in "xy":
        Path("both", folder).mkdir(parents=True)
        Path("both", folder, "hicache.yaml").write_text(ONE.read_text().replace("device: 16", "device: 12"))

    def verify(case):
        Path("k.yaml").write_text(f"format: 1\nknown: [{{signature: hit.expect.device, case: {case}, reason: r}}]")
        status, output, report = run("verify", "both", "--known", "k.yaml")
        return status, output, {finding["case_file"] for finding in report["findings"]}

    assert verify("x/hicache")[::2] == verify("both/x/hicache.yaml")[::2] == (1, {"both/y/hicache.yaml"})
    status, output, _ = verify("hicache")
    assert (status, "as in `case: x/hicache`" in output) == (3, True)


def test_a_case_at_any_depth_has_a_golden_unless_a_whole_project_lies_in_between(run, cli):
    deep = Path("cases/a/b")
    deep.mkdir(parents=True)
    shutil.copy(ONE, deep)
    assert set(run("verify", "cases")[2]["signatures"]) == {"token.golden.missing"}
    assert (cli("golden", "record", "cases")[0], Path("golden/a/b/one.json").is_file()) == (0, True)
    assert run("verify", "cases")[0] == 0
    Path("golden/a/b/one.json").unlink()
    Path("cases/a/.git").mkdir()
    assert run("verify", deep)[0] == 0


def test_skips_are_one_short_line_and_listed_in_the_json(run):
    _, output, report = run("verify", "--target", "block_adapter:BlockAdapter")
    [line] = [line for line in output.splitlines() if line.startswith("Skipped")]
    assert (len(line) <= 120, len(report["skipped"]), "tiers (needs family linear_full)" in report["skipped"]) == (
        True,
        len(list(ROOT.glob("cases/*/*"))) - 3,
        True,
    )
