"""The LightLLM target, on commits as they are."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from checkouts import CURRENT, INFER_BATCH, KNOWN, REFACTOR

from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.records import record_file
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from support import INPUTS, ROOT, bundled_case, check, read_report

# Each case in findings/, its signature, a commit that has the defect, and the one that fixed it.
FINDINGS = [
    (record.name, record.signatures[0].signature, record.releases[0], record.fixed_in)
    for record in record_file("lightllm").findings
    if record.name != "decode_big_pages"  # which only the real model shows
]


def signatures_at(folder, case):
    with closing(open_target(f"lightllm:{folder}")) as target:
        results = SingleTarget(target).check(case, "witness", case.modes)
        return [{finding.signature for finding in result.findings} for result in results]


@pytest.mark.parametrize("name", [finding[0] for finding in FINDINGS])
def test_the_bundled_engine_has_none_of_the_defects(name):
    [file] = load_cases([ROOT / f"findings/lightllm/{name}.yaml"])
    assert [check(file.case, mode=mode).findings for mode in file.case.modes] == [[]] * len(file.case.modes)


@pytest.mark.parametrize(("name", "signature", "broken", "fixed"), FINDINGS, ids=[finding[0] for finding in FINDINGS])
def test_each_finding_shows_where_it_is_and_is_gone_where_it_was_fixed(unpack, name, signature, broken, fixed):
    [file] = load_cases([ROOT / f"findings/lightllm/{name}.yaml"])
    assert signatures_at(unpack(broken), file.case)[0] == {signature}
    if fixed:
        assert not any(signatures_at(unpack(fixed), file.case))


def test_converting_the_first_token_to_an_int_mends_the_handoff(unpack):
    name = "server/router/model_infer/mode_backend/pd/prefill_node_impl/prefill_impl.py"
    folder = unpack(CURRENT, [(name, "first_gen_token_id = next_token_id", "first_gen_token_id = int(next_token_id)")])
    assert signatures_at(folder, load_cases([ROOT / "findings/lightllm/first_token.yaml"])[0].case) == [set()]


def test_the_refactor_schedule_gives_the_bundled_engines_answers_and_leaves_nothing_behind(unpack):
    folder, case = unpack(CURRENT), bundled_case("checkpoint_refactor")
    before = sorted(folder.rglob("*"))
    with closing(open_target(f"lightllm:{folder}")) as target:
        for mode in ("normal", "pd"):
            result = check(case, mode=mode, target=target)
            assert (result.findings, result.answers) == ([], check(case, mode=mode).answers)
    assert sorted(folder.rglob("*")) == before
    assert not list(Path("/dev/shm").glob("hybridcheck*"))


def test_a_search_finds_nothing_but_the_known_defects(unpack, cli):
    cli(
        "fuzz",
        "--target",
        f"lightllm:{unpack(CURRENT)}",
        "--known",
        KNOWN,
        "--seed",
        0,
        "--schedules",
        30,
        "--json",
        "r.json",
    )
    report = json.loads(Path("r.json").read_text())
    assert (report["findings"], report["stats"]["schedules"]) == ([], 30)


def test_compare_passes_across_commits_that_leave_the_cache_alone(unpack, cli):
    status, output = cli("compare", f"lightllm:{unpack(f'{CURRENT}~5')}", f"lightllm:{unpack(CURRENT)}", ROOT / "cases")
    assert status == 0
    assert "EXCUSED hit.reported.device.after-pause, in 1 run: pre-existing" in output


def test_a_package_that_is_missing_is_named(unpack, cli):
    folder = unpack(CURRENT, [(INFER_BATCH, "import enum", "import absent_package")])
    status, output = cli("verify", REFACTOR, "--target", f"lightllm:{folder}")
    assert (status, len(output.splitlines())) == (2, 1)
    assert "install `absent_package` for" in output


def test_a_folder_that_is_no_checkout_exits_2(cli):
    assert cli("verify", "--target", "lightllm:.") == (
        2,
        "error: . has no lightllm/server folder; name the top of a checkout or an unpacked wheel\n",
    )
    Path("lightllm/server").mkdir(parents=True)
    status, output = cli("verify", "--target", "lightllm:.")
    assert status == 2
    assert "use a commit from June 2026 on" in output


def test_bisect_names_the_commit_that_fixed_the_leaked_checkpoints(cli, lightllm_repo):
    case = ROOT / "findings/lightllm/leaked_checkpoints.yaml"
    status, output = cli("bisect", case, "--target", f"lightllm:{lightllm_repo}", "--git", f"3a15cb096..{CURRENT}")
    assert (status, "Fixed by b0231dea8" in output) == (1, True), output


@pytest.mark.parametrize("settings", [[], ["tp=2"], ["tp=2", "decode_tp=1"]], ids=str)
def test_a_production_set_up_passes_in_both_modes(unpack, cli, settings):
    cases = [INPUTS / f"{name}.yaml" for name in ("production", "false_alarm_disk", "false_alarm_mtp")]
    options = [word for setting in settings for word in ("--set", setting)]
    status, output = cli("verify", *cases, "--target", f"lightllm:{unpack()}", *options, "--json", "r.json")
    assert status == 0, output
    runs = [run for run in read_report()["runs"] if run["case"] == "production"]
    assert {run["mode"]: run["requests"][1]["hits"]["storage"] for run in runs} == {"normal": 2816, "pd": 2816}


def test_what_lightllm_is_not_run_with_is_refused_and_not_blamed_on_it(unpack, cli):
    status, output = cli("fuzz", "--target", f"lightllm:{unpack()}", "--set", "cpu_cache_min_load_tokens=1")
    assert (status, "they would need thresholds, which" in output) == (2, True), output


def test_it_replays_a_trace(unpack, cli):
    status, output = cli("trace", INPUTS / "two_requests.jsonl", "--target", f"lightllm:{unpack()}", "--json", "r.json")
    assert (status, read_report()["stats"]["requests"] >= 2) == (0, True), output


def test_every_twin_leaves_the_bytes_that_its_kernel_does(unpack, cli, monkeypatch):
    from hybridcheck.drivers.lightllm.kernels import TWINS

    for name, value in {"PYTHONPATH": Path(__file__).parent, "CHECKOUT": unpack(), "TWIN_LOG": "twins.log"}.items():
        monkeypatch.setenv(name, str(value))
    # The interpreter takes milliseconds for each token that it moves, so PD has only the shortest cases.
    for mode, names in {
        "normal": ["drafts", "drafts_in_tiers", "two_ranks"],
        "pd": ["handoff", "two_ranks_to_one"],
    }.items():
        cases = [ROOT / f"cases/linear_full/{name}.yaml" for name in names]
        status, output = cli("verify", *cases, "--target", "twins_beside_kernels:make", "--mode", mode)
        assert status == 0, output
    assert set(Path("twins.log").read_text().split()) == {twin.__name__ for twin in TWINS.values()}


def test_it_meets_the_rules_for_any_cache(unpack, cli):
    options = ["--no-policy", "--known", KNOWN, "--seed", 0, "--schedules", 15, "--json", "r.json"]
    cli("fuzz", "--target", f"lightllm:{unpack(CURRENT)}", *options)
    assert (read_report()["findings"], read_report()["examined"]["hits_owed"] > 0) == ([], True)


def test_its_driver_passes_driver_test_from_a_copy(unpack, cli):
    folder = unpack()
    assert cli("driver", "copy", folder)[0] == 0
    status, output = cli("driver", "test", folder)
    assert (status, f"{folder}/tests/hybridcheck_driver" in output, output.count(" is caught as ")) == (0, True, 4), (
        output
    )
