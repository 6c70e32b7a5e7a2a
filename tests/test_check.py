"""`check`, on a repository that has the example block cache in it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from support import EXAMPLE, commit_all, read_report

TARGET = ("--target", "block_adapter:BlockAdapter", "--json", "../r.json")
SHORT = ("--schedules", 20)
SLOT = "        return self.tables[request].blocks[index].id * self.block_size + offset\n"
REWRITTEN = "        block = self.tables[request].blocks[index]\n        return offset + self.block_size * block.id\n"
UNUSED = "\n    def usage(self):\n        free = len(self.free)\n        return 1 - free / len(self.blocks)\n"


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, repository := tmp_path / "my cache", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(repository)
    commit_all(repository, "start")
    return lambda *arguments: cli("check", *TARGET, *arguments)


def edit(old, new, name="block_cache.py"):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def line_of(text):
    return next(number for number, line in enumerate(Path("block_cache.py").open(), 1) if text in line)


def state_of_repository():
    status = subprocess.check_output(["git", "--no-optional-locks", "status", "--porcelain"], text=True)
    return status, {path: path.read_bytes() for path in Path(".git").rglob("*") if path.is_file()}


def test_a_harmless_rewrite_passes_and_each_reader_is_told_which_lines_ran(check, tmp_path, monkeypatch):
    edit(SLOT, REWRITTEN + "        print('</td>')\n")
    Path("notes.md").write_text("new")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    before, first = state_of_repository(), line_of("block = self.tables")
    status, output = check(*SHORT, "--annotations", "--lcov", "../lines.info", "--html", "../r.html", "--mutants", 2)
    assert (status, state_of_repository()) == (0, before), output
    report = read_report("../r.json")
    [file] = report["changed_lines"]["files"]
    assert (file["path"], file["ran"], file["never_ran"]) == ("block_cache.py", [first, first + 1], [first + 2])
    # Counting the blocks from the pool's other end changes nothing.
    assert {(each["line"], "offset - " in each["change"], each["noticed"]) for each in report["mutants"]} == {
        (first + 1, True, False),
        (first + 1, False, True),
    }
    assert f"UNNOTICED block_cache.py:{first + 1}: " in output
    for text in (output, (tmp_path / "summary.md").read_text()):
        assert f"2 of 3    block_cache.py; never ran: {first + 2}" in text
        assert "outside the scope, and not accounted for: notes.md." in text
    assert f"::warning file=block_cache.py,line={first + 2},endLine={first + 2}," in output
    assert f"DA:{first + 1},1\nDA:{first + 2},0\n" in (tmp_path / "lines.info").read_text()
    assert "never ran</th><td>        print(&#39;&lt;/td&gt;&#39;)" in (tmp_path / "r.html").read_text()
    assert [*Path(".hybridcheck/corpus").rglob("*.json")]


def test_a_slip_fails_once_names_its_line_and_replays(check, cli):
    edit(SLOT, REWRITTEN.replace("[index]", "[index // 2]"))
    commit_all(Path(), "slip", branch="topic")
    status, output = check(*SHORT, "--jobs", 2)
    assert (status, output.count("Replay:")) == (1, 1), output
    assert f"block_cache.py:{line_of('index // 2')}: block = self.tables[request].blocks[index // 2]" in output
    assert cli(*output.partition("Replay: hybridcheck ")[2].partition("\n")[0].split())[0] == 1


def test_a_change_that_did_not_run_is_inconclusive(check):
    edit(SLOT, SLOT + UNUSED)
    status, output = check(*SHORT)
    assert (status, "only 0 of the 3 changed lines ran" in output) == (3, True), output


def test_a_change_to_prose_runs_nothing(check, monkeypatch):
    Path("README.md").write_text("words")
    monkeypatch.setattr("hybridcheck.cli.judging.run_jobs", None)
    status, output = check()
    assert (status, "No cache code changed" in output) == (0, True), output


def test_a_data_file_can_fail(check):
    edit("index, offset = divmod(position,", "index, offset = divmod(position // int(open('step.txt').read()),")
    Path("step.txt").write_text("1")
    commit_all(Path(), "a setting")
    Path("step.txt").write_text("2")
    assert check(*SHORT)[0] == 1


def test_cases_are_read_although_no_code_changed(check):
    status, output = check("--case", "nowhere.yaml")
    assert (status, "nowhere.yaml" in output) == (2, True), output


def test_a_new_adapter_is_lent_to_the_base_and_its_lines_earn_nothing(check):
    shutil.copy("block_adapter.py", "fresh.py")
    edit(SLOT, SLOT + UNUSED)
    status, output = check("--target", "fresh:BlockAdapter", "--schedules", 2)
    assert (status, "only 0 of the 3 changed lines ran" in output) == (3, True), output


def test_a_new_file_with_the_whole_cache_in_it_is_not_compared_with_itself(check):
    adapter = Path("block_adapter.py").read_text().replace("from block_cache import", "# ")
    Path("fresh.py").write_text(Path("block_cache.py").read_text() + adapter)
    status, output = check("--target", "fresh:BlockAdapter")
    assert (status, "its base does not" in output) == (2, True), output


def test_the_adapter_may_be_renamed(check):
    edit("BlockAdapter", "Blocks", "block_adapter.py")
    status, output = check("--target", "block_adapter:Blocks", *SHORT)
    assert status == 0, output


def test_a_defect_that_the_base_has_too_is_listed_and_fails_nothing(check):
    edit("        self.free[block] = None", "        self.free.update({block: None} if block.id != 1 else {})")
    commit_all(Path(), "a leak")
    edit(SLOT, REWRITTEN)
    status, output = check(*SHORT, "--html", "../r.html")
    assert (status, "there before, and fail nothing: accounting.leak" in output) == (0, True), output
    assert "only excused findings" in Path("../r.html").read_text()


def test_a_new_crash_is_not_taken_for_one_of_the_same_type_that_the_base_has(check):
    edit("        for block in reversed(", "        assert request != 'a'\n        for block in reversed(")
    commit_all(Path(), "a crash")
    edit("        table = self.tables[request] = Table(salt)", "        assert request != 'a'")
    status, output = check(*written({"id": "a", "prompt": [["A", 40]]}))
    assert (status, "block_cache.py:admit" in output, "there before" in output) == (1, True, False), output


def written(*submits):
    steps = [step for submit in submits for step in ({"submit": {"max_new_tokens": 1, **submit}}, "drain")]
    case = {"format": 1, "family": "full", "config": {"device_tokens": 128}, "steps": steps}
    Path("../case.json").write_text(json.dumps(case))
    return "--case", "../case.json"


def test_a_new_policy_fails_as_a_refactor_and_is_listed_when_it_is_meant(check, depth):
    edit("in reversed(self.tables.pop(request).blocks):", "in self.tables.pop(request).blocks:")
    prompts = {"a": [["A", 100]], "b": [["B", 70]], "c": [["A", 100]]}
    case = written(*({"id": name, "prompt": prompt} for name, prompt in prompts.items()))
    status, output = check(*depth(case, ("--schedules", 60)))
    assert (status, "differs.hits" in output, "where your tree has" in output) == (1, True, True), output
    status, output = check(*depth(case, ("--case", ".hybridcheck/failures")), "--allow-change")
    assert (status, "DIFFERS in" in output, "tokens won and" in output) == (0, True, True), output


def test_a_new_policy_may_still_not_give_wrong_state(check, depth):
    edit("hashes = [salt.encode()]", "hashes = [b'']")
    case = written(*({"id": name, "prompt": [["A", 40]], "namespace": name} for name in "ab"))
    assert check(*depth(case, ("--schedules", 60)), "--allow-change")[0] == 1


def test_a_syntax_error_is_no_pass(check):
    edit(SLOT, "        return (\n")
    status, output = check()
    assert (status, "SyntaxError" in output) == (2, True), output


@pytest.mark.parametrize(
    ("prepare", "arguments", "cause"),
    [
        (lambda: shutil.rmtree(".git"), [], "not a git repository"),
        (lambda: None, ["--base", "nowhere"], "there is no commit nowhere"),
        (lambda: None, ["--base=--output=x"], "there is no commit --output=x"),
        (lambda: subprocess.run(["git", "branch", "-qm", "trunk"], check=True), [], "name it with --base"),
        (lambda: None, ["--target", "bundled"], "runs none of your sources"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_cause(check, prepare, arguments, cause):
    prepare()
    status, output = check(*arguments)
    assert (status, cause in output) == (2, True), output


@pytest.mark.soak
def test_slips_in_a_whole_scope_follow_the_seed_and_touch_no_file(check, cli):
    def score(seed):
        status, output = cli("faults", *TARGET, "--schedules", 30, "--mutants", 2, "--seed", seed)
        assert (status, "of 2 noticed" in output) == (0, True), output
        return json.loads(Path("../r.json").read_text())["mutants"]

    before, first = state_of_repository(), score(1)
    assert any(each["noticed"] for each in first)
    assert (score(2) != first, state_of_repository()) == (True, before)
