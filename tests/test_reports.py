"""Every format says the same thing, and in every one a user's text stays text."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from hybridcheck.schedule.files import format_case
from support import HOST, INPUTS, make_case, submit

HOSTILE = '<img src=x onerror="document.title=1">&\x1b[2J````\n# b ]]>'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def failed(cli, tmp_path, monkeypatch):
    case = make_case(submit("a", 40), "drain", {"evict": "device"}, submit(HOSTILE, 40), **HOST)
    (tmp_path / "<b>case.yaml").write_text(format_case(case))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    files = ["--json", "out.json", "--junit", "out.xml", "--html", "out.html"]
    return cli("bisect", "<b>case.yaml", "--target", "fault:host-state-is-from-n", *files)


def test_the_terminal_report_leads_with_the_verdict_and_a_failure_ends_with_its_replay(failed):
    status, output = failed
    failure, _, summary = output.rstrip().rpartition("\n\n")
    assert (status, failure[:5], failure.splitlines()[-1][:29], summary[:5]) == (
        1,
        "FAIL ",
        "  Replay: hybridcheck verify ",
        "FAIL:",
    )
    assert "\x1b" not in output


def test_junit_is_well_formed_and_has_the_finding(failed, tmp_path):
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert "<img src=x" in suite.find("testcase/failure").get("message")
    assert HOSTILE in json.loads((tmp_path / "out.json").read_text())["findings"][0]["message"]


def test_nothing_can_leave_the_summarys_code_block(failed, tmp_path):
    heading, _, opening, *body, closing = (tmp_path / "summary.md").read_text().strip().split("\n")
    assert (heading, opening, closing) == ("### hybridcheck: fail", "`````text", "`````")
    assert not any("`````" in line for line in body)


def test_a_pass_lists_each_run_in_junit(cli, tmp_path):
    (tmp_path / "case.yaml").write_text(format_case(make_case(submit("a", 9))))
    assert cli("verify", "case.yaml", "--junit", "out.xml", "--html", "out.html")[0] == 0
    assert len(ElementTree.parse(tmp_path / "out.xml").findall("*/testcase")) == 4


def junit_cases():
    cases = ElementTree.parse("r.xml").findall("*/testcase")
    assert all(float(case.get("time")) >= 0 for case in cases)
    return {case.get("name"): [child.tag for child in case] for case in cases}


def test_an_inconclusive_run_or_search_is_an_error_on_its_own_test_case(cli, in_process):
    for target, tags in (("block_adapter:BlockAdapter", []), ("flawed:EmptyAudit", ["error"])):
        cli("verify", INPUTS / "one.yaml", "--target", target, "--junit", "r.xml")
        assert junit_cases() == {"witness, normal": tags}
    assert cli("fuzz", "--seed", 0, "--schedules", 1, "--junit", "r.xml")[0] == 3
    assert junit_cases() == {"seed 0": ["error"]}


def test_a_step_summary_that_cannot_be_written_is_only_a_warning(cli, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "no/such/folder")
    status, output = cli("verify", INPUTS / "one.yaml")
    assert (status, "warning: no step summary" in output) == (0, True)


def test_a_childs_output_is_cut_and_is_no_command_to_a_ci(cli, outside_code, tmp_path):
    status, output = cli("verify", INPUTS / "one.yaml", "--target", "outside_caches:Loud", "--json", "r.json")
    assert (status, output.count("planted"), re.findall(r"(?m)^\s*::|##\[", output)) == (1, 2, []), output
    assert max(len(output), (tmp_path / "r.json").stat().st_size) < 10_000


def test_a_child_that_exits_with_0_is_said_to_have(cli, outside_code):
    status, output = cli("verify", INPUTS / "one.yaml", "--target", "outside_caches:Leaving")
    assert (status, "status 0" in output) == (1, True), output


@pytest.mark.skipif(not BROWSER, reason="needs chromium")
def test_a_browser_draws_the_page_and_makes_no_element_of_a_name(failed, tmp_path):
    flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    command = [
        BROWSER,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    page = subprocess.run(
        [*command, (tmp_path / "out.html").as_uri()], capture_output=True, text=True, check=True, timeout=120
    ).stdout
    assert ("<title>hybridcheck: fail</title>" in page, re.findall(r"<(?:img|script|link|b>case)", page)) == (True, [])
    assert "<img src=x" in html.unescape(page)
    for drawn in ('class="grid timeline"', 'class="host"', 'class="tokens"', 'class="grid cells"', '<td class="wrong"'):
        assert drawn in page


def test_the_tests_own_verdicts_stay_out_of_the_jobs_summary(tmp_path):
    environment = os.environ | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    test = f"{__file__}::test_a_pass_lists_each_run_in_junit"
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True, capture_output=True)
    assert list(tmp_path.iterdir()) == []
