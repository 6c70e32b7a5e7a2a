"""The records of findings, and all that is written from them."""

import runpy
from pathlib import Path

import pytest

from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.known import load_known
from hybridcheck.subjects.records import record_file, records_for
from support import ROOT, make_case, submit

PROJECTS = sorted(path.name for path in (ROOT / "findings").iterdir() if path.is_dir())


@pytest.mark.parametrize("project", PROJECTS)
def test_each_case_has_one_record_and_each_record_a_case(project):
    names = sorted(record.name for record in record_file(project).findings)
    assert names == sorted(path.stem for path in (ROOT / "findings" / project).iterdir())


def test_the_page_and_the_known_files_are_those_that_the_records_give():
    generated = runpy.run_path(str(ROOT / "tools/write_findings.py"))["generated"]()
    assert [path.name for path, text in generated.items() if path.read_text() != text] == [], "run `make findings`"


@pytest.mark.parametrize(("release", "applies"), [("0.34.0", True), ("0.35.0", False), ("0.36.1", False), ("", False)])
def test_a_defect_that_was_fixed_excuses_only_an_older_release(release, applies):
    entries = load_known(ROOT / "examples/vllm_known.yaml")
    assert {each.applies_to(release) for each in entries if each.reason.startswith("pull_after_lease")} == {applies}


def test_a_connectors_record_goes_before_the_engines_with_the_same_signature():
    signature = "crash.freed-while-loading"
    files = load_cases([ROOT / "findings/lmcache/aborted_load.yaml", ROOT / "findings/vllm/awaited_twice.yaml"])
    for file in files:
        assert next(records_for("vllm", signature, file.case, "pd")).name == file.name


@pytest.mark.parametrize("project", ["vllm", "lmcache", "sglang", "sglang_scheduler", "lightllm"])
def test_each_recorded_case_links_to_its_own_record(project):
    records = {record.name: record for record in record_file(project).findings}
    for file in load_cases([ROOT / "findings" / project]):
        record = records[file.name]
        assert record in records_for(project, record.signatures[0].signature, file.case, file.case.modes[-1])


def test_a_failure_without_what_a_defect_needs_is_not_linked_to_it():
    assert list(records_for("vllm", "hang.no-progress", make_case(submit("a", 9)), "normal")) == []


def test_a_known_file_that_includes_itself_is_read_once(tmp_path):
    (path := Path(tmp_path, "known.yaml")).write_text(
        "{format: 1, include: [known.yaml], known: [{signature: a, reason: b}]}"
    )
    assert len(load_known(path)) == 1


@pytest.mark.parametrize(
    ("options", "cause"), [(["--target", "bundled"], "no server command"), (["--target", "vllm"], "already there")]
)
def test_export_refuses_before_it_starts_anything(cli, tmp_path, options, cause):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.md").write_text("mine")
    status, output = cli("export", ROOT / "findings/vllm/whole_window.yaml", "--output", "out", *options)
    assert status == 2 and cause in output and (tmp_path / "out/report.md").read_text() == "mine"
