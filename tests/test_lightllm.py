"""The LightLLM target. LIGHTLLM_REPO names a clone with its history; commits are unpacked from it, read-only."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from hybridcheck.schedule.files import load_cases
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import open_target
from support import INPUTS, ROOT, bundled_case, check, read_report

CURRENT = "87881ae7"
KNOWN = ROOT / "examples/lightllm_known.yaml"
REFACTOR = ROOT / "cases/linear_full/checkpoint_refactor.yaml"
TREE = "server/router/dynamic_prompt/linear_att_radix_cache.py"
INFER_BATCH = "server/router/model_infer/infer_batch.py"

# Each case in findings/, its signature, a commit that has the defect, and the one that fixed it.
FINDINGS = [
    ("first_token", "token.first-token-handoff", CURRENT, None),
    ("hit_after_pause", "hit.reported.device.after-pause", CURRENT, None),
    ("hit_not_loaded", "hit.reported.host.not-loaded", CURRENT, None),
    ("leaked_checkpoints", "crash.AssertionError.infer_batch.py:free_a_req_mem.050b", "3a15cb096", "b0231dea8"),
    ("short_index_buffer", "crash.out-of-bounds._copy_kv_buffer_to_cpu_cache", "7876db365", "13c7017ae"),
    ("lost_page_crash", "crash.IndexError.custom_kernel_utis.py:custom_cat.8bbf", "9565289ad^", "9565289ad"),
]


@pytest.fixture
def unpack(tmp_path_factory, lightllm_repo):
    def unpack(commit, edits=()):
        folder = tmp_path_factory.mktemp("checkout")
        command = ["git", "-C", lightllm_repo, "archive", commit, "lightllm"]
        archive = subprocess.run(command, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name, old, new in edits:
            path = folder / "lightllm" / name
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))
        return folder

    return unpack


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


def test_the_names_of_the_hybrid_refactor_are_detected(unpack, cli):
    """The refactored commits are newer than the history at hand, so its renames are made here."""
    folder = unpack(CURRENT)
    renames = {
        "_linear_match_radix_cache": "_hybrid_match_radix_cache",
        "linear_att_(token_hash_list|len_to_big_page_id)": r"hybrid_\1",
        "tail_linear_att_small": "tail_small",
        "linear_att_(big|small)_page_buffers": r"\1_page_buffers",
        "common.linear_att_cache_manager": "common.state_cache_manager",
        r"from \.linear_att_cache_manager": "from .state_cache_manager",
        "linear_att_radix_cache": "hybrid_att_radix_cache",
        "LinearAttPaged": "HybridAttPaged",
        '"linear_att_state"': '"att_state"',
    }
    for path in folder.rglob("*.py"):
        text = path.read_text()
        for old, new in renames.items():
            text = re.sub(old, new, text)
        path.write_text(text)
    shutil.move(folder / "lightllm/common/linear_att_cache_manager", folder / "lightllm/common/state_cache_manager")
    shutil.move(folder / "lightllm" / TREE, folder / "lightllm" / TREE.replace("linear", "hybrid"))
    assert cli("compare", f"lightllm:{unpack(CURRENT)}", f"lightllm:{folder}", REFACTOR)[0] == 0


def test_compare_passes_across_commits_that_leave_the_cache_alone(unpack, cli):
    status, output = cli("compare", f"lightllm:{unpack(f'{CURRENT}~5')}", f"lightllm:{unpack(CURRENT)}", ROOT / "cases")
    assert status == 0
    assert "EXCUSED hit.reported.device.after-pause, in 1 run: pre-existing" in output


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((TREE, "keya, self.time_id)", "keya, -self.time_id)"), "evictions differ for the device tier"),
        ((INFER_BATCH, "if req.linear_att_cache_len % big_page_token_num != 0:", "if req.linear_att_cache_len % big_page_token_num > 256:"), "checkpoints differ for request r5"),
        (("common/basemodel/triton_kernel/linear_att_cpu_cache_copy.py", "layer_index = (gpu_start_i // (per_layer_size)) % full_att_layer_num", "layer_index = (gpu_start_i // per_layer_size + 1) % full_att_layer_num"), "the layout has changed"),
    ],
    ids=["eviction order", "checkpoint timing", "page layout"],
)  # fmt: skip
def test_compare_names_a_change(unpack, cli, edit, words):
    status, output = cli("compare", f"lightllm:{unpack(CURRENT)}", f"lightllm:{unpack(CURRENT, [edit])}", REFACTOR)
    assert status == 1
    assert words in output.split("\n\n")[0]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((INFER_BATCH, "import enum", "import absent_package"), "needs the package `absent_package`"),
        ((INFER_BATCH, "shared_kv_node", "held_node"), "shared_kv_node"),
        ((INFER_BATCH, "    def _init_all_state(self):", "    def _init_all_state(self):\n        g_infer_context.backend.model.new_thing"), "new_thing"),
    ],
)  # fmt: skip
def test_a_checkout_that_cannot_be_driven_exits_2_and_names_what_is_missing(unpack, cli, edit, words):
    status, output = cli("verify", REFACTOR, "--target", f"lightllm:{unpack(CURRENT, [edit])}")
    assert (status, len(output.splitlines())) == (2, 1)
    assert words in output


def test_a_folder_that_is_no_checkout_exits_2(cli):
    assert cli("verify", "--target", "lightllm:.") == (
        2,
        "error: . has no lightllm/server folder; name the top of a LightLLM checkout\n",
    )
    Path("lightllm/server").mkdir(parents=True)
    status, output = cli("verify", "--target", "lightllm:.")
    assert status == 2
    assert "use a commit from June 2026 on" in output


def test_bisect_names_the_commit_that_fixed_the_leaked_checkpoints(cli, lightllm_repo):
    case = ROOT / "findings/lightllm/leaked_checkpoints.yaml"
    status, output = cli("bisect", case, "--target", f"lightllm:{lightllm_repo}", "--git", f"3a15cb096..{CURRENT}")
    assert (status, "Fixed by b0231dea8" in output) == (1, True), output


@pytest.mark.parametrize(
    ("name", "settings", "need"),
    [("disk", ["enable_disk_cache=true"], "storage"), ("mtp", ["mtp_step=2"], "mtp")],
)
def test_what_lightllm_is_not_run_with_is_refused_and_not_blamed_on_it(unpack, cli, name, settings, need):
    target = ["--target", f"lightllm:{unpack(CURRENT)}"]
    status, output = cli("fuzz", *target, "--set", *settings)
    assert (status, f"they would need {need}, which" in output) == (2, True), output
    status, output = cli("verify", INPUTS / f"false_alarm_{name}.yaml", *target)
    assert (status, f"did not run: needs {need}" in output) == (3, True), output


def test_it_gives_what_any_cache_owes(unpack, cli):
    options = ["--no-policy", "--known", KNOWN, "--seed", 0, "--schedules", 15, "--json", "r.json"]
    cli("fuzz", "--target", f"lightllm:{unpack(CURRENT)}", *options)
    assert (read_report()["findings"], read_report()["examined"]["hits_owed"] > 0) == ([], True)
