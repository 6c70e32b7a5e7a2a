import json
from pathlib import Path

import pytest

from hybridcheck.schedule.files import format_case
from support import bundled_case, make_case, submit

CASE, GOLDEN = Path("cases/mine.yaml"), Path("golden/mine.json")


@pytest.fixture
def unrecorded(cli):
    CASE.parent.mkdir()
    CASE.write_text(format_case(make_case(submit("a", 9), submit("b", 30), {"step": 1}, {"abort": "b"})))
    return cli


@pytest.fixture
def recorded(unrecorded):
    assert unrecorded("golden", "record", "cases")[0] == 0
    return unrecorded


def test_a_missing_golden_fails_and_verify_writes_none(unrecorded):
    status, output = unrecorded("verify", "cases")
    assert status == 1
    assert "has no golden for the witness model" in output
    assert not GOLDEN.parent.exists()


def test_a_case_outside_cases_needs_no_golden(unrecorded):
    assert unrecorded("verify", CASE.rename("mine.yaml"))[0] == 0


def test_a_golden_holds_each_requests_whole_output_on_one_line(recorded):
    assert recorded("verify", "cases")[0] == 0
    assert recorded("golden", "diff", "cases") == (0, "0 goldens would change.\n")
    aborted = json.loads(GOLDEN.read_text())["recordings"]["real"]["tokens"]["b"]
    assert len(aborted) == 4
    assert f'"b": {aborted}\n' in GOLDEN.read_text()


def test_a_changed_token_fails_and_diff_names_it_without_writing(recorded):
    golden = json.loads(GOLDEN.read_text())
    tokens = golden["recordings"]["witness"]["tokens"]["a"]
    tokens[2] += 1
    GOLDEN.write_text(json.dumps(golden))
    status, output = recorded("verify", "cases")
    assert status == 1
    assert "at output token 2" in output
    status, output = recorded("golden", "diff", "cases")
    assert status == 1
    assert f"witness tokens a 2: {tokens[2]} -> {tokens[2] - 1}" in output
    assert json.loads(GOLDEN.read_text()) == golden


@pytest.mark.parametrize(("old", "new"), [("[A, 9]", "[A, 8]"), ("device_tokens", "mtp_step: 1, device_tokens")])
def test_a_golden_goes_stale_with_its_requests_or_weights(recorded, old, new):
    CASE.write_text(CASE.read_text().replace(old, new))
    status, output = recorded("verify", "cases")
    assert status == 1
    assert "is stale" in output


def test_an_orphan_fails_until_record_removes_it(recorded):
    orphan = GOLDEN.with_stem("gone")
    orphan.write_text(GOLDEN.read_text())
    status, output = recorded("verify", "cases")
    assert status == 1
    assert "gone.json has no case" in output
    recorded("golden", "record", "cases")
    assert not orphan.exists()
    assert recorded("verify", "cases")[0] == 0


def test_another_tools_goldens_end_no_command_and_are_never_removed(recorded):
    foreign = {"notes": b'{"mine": 1}', "empty": b"", "binary": b"\xff\0", "conflict": b"<<<<<<< HEAD\n"}
    foreign["alike"] = b'{"format": 1, "recordings": {}}'
    for name, content in foreign.items():
        GOLDEN.with_stem(name).write_bytes(content)
    GOLDEN.with_stem("folder").mkdir()
    for command in (["verify"], ["golden", "diff"], ["golden", "record"]):
        assert recorded(*command, "cases")[0] == 0
    assert {name: GOLDEN.with_stem(name).read_bytes() for name in foreign} == foreign


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ("<<<<<<< HEAD\n{}\n=======\n{}\n>>>>>>> main\n", "has a merge conflict")]
)
def test_record_replaces_a_golden_that_is_empty_or_in_conflict(recorded, text, cause):
    whole = GOLDEN.read_text()
    GOLDEN.write_text(text)
    status, output = recorded("verify", "cases")
    assert (status, cause in output) == (2, True)
    assert (recorded("golden", "record", "cases")[0], GOLDEN.read_text()) == (0, whole)


def test_recording_refuses_a_near_tie(unrecorded):
    CASE.write_text(format_case(bundled_case("bfloat16_state")).replace("[witness]", "[real]"))
    status, output = unrecorded("golden", "record", "cases")
    assert status == 2
    assert "rounding could change it" in output
    assert not GOLDEN.exists()
