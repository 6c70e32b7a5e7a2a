"""`check`, on a repository that has the example block cache in it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import EXAMPLE, commit_all, read_report

TARGET = ("--target", "block_adapter:BlockAdapter", "--json", "../r.json")
SHORT = ("--schedules", 20)
HASH = "repr((hashes[-1], tokens"
ADMIT = "        for block_hash in self._hashes(tokens[:-1], salt):"
SLOT = "        return self.tables[request].blocks[index].id * self.block_size + offset\n"
REWRITTEN = "        block = self.tables[request].blocks[index]\n        return offset + self.block_size * block.id\n"
UNUSED = "\n    def usage(self):\n        free = len(self.free)\n        return 1 - free / len(self.blocks)\n"


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, repository := tmp_path / "my cache", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(repository)
    commit_all(repository, "start")
    monkeypatch.setattr("hybridcheck.commands.check.FOCUS_SCHEDULES", 2)  # or those would take most of the time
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
    edit(SLOT, REWRITTEN + "        '</td>'.lower()\n")
    Path("notes.md").write_text("new")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    readers = ("--lcov", "../lines.info", "--html", "../r.html")
    before, first = state_of_repository(), line_of("block = self.tables")
    status, output = check(*SHORT, "--min-changed", 60, "--mutants", 2, "--verbose", "--annotations", *readers)
    assert (status, state_of_repository()) == (0, before), output
    report = read_report("../r.json")
    [file] = report["changed_lines"]["files"]
    assert (file["path"], file["ran"], file["never_ran"]) == ("block_cache.py", [first, first + 1], [first + 2])
    # Counting the blocks from the pool's other end changes nothing.
    assert {(each["line"], "offset - " in each["change"], each["noticed"]) for each in report["mutants"]} == {
        (first + 1, True, False),
        (first + 1, False, True),
    }
    assert f"NOT CAUGHT block_cache.py:{first + 1}: " in output
    for text in (output, (tmp_path / "summary.md").read_text()):
        assert f"2 of 3    block_cache.py; never ran: {first + 2}" in text
        assert f"Accepted by --min-changed 60: 1 changed line did not run (block_cache.py:{first + 2})" in text
        assert "outside the scope, and not checked: notes.md." in text
    assert f"::warning file=block_cache.py,line={first + 2},endLine={first + 2}," in output
    assert f"DA:{first + 1},1\nDA:{first + 2},0\n" in (tmp_path / "lines.info").read_text()
    assert "never ran</th><td>        &#39;&lt;/td&gt;&#39;.lower()" in (tmp_path / "r.html").read_text()


def test_a_mutant_fails_once_names_its_line_and_replays(check, cli):
    edit(SLOT, REWRITTEN.replace("[index]", "[index // 2]"))
    commit_all(Path(), "bug", branch="topic")
    status, output = check(*SHORT, "--jobs", 2)
    assert (status, output.count("Replay:")) == (1, 1), output
    assert output.startswith("FAIL: ") and output.index("most likely at fault") < output.index("Schedule")
    assert f"block_cache.py:{line_of('index // 2')}: block = self.tables[request].blocks[index // 2]" in output
    assert cli(*output.partition("Replay: hybridcheck ")[2].partition("\n")[0].split())[0] == 1


def test_a_change_that_did_not_run_is_inconclusive(check):
    edit(SLOT, SLOT + UNUSED)
    status, output = check(*SHORT)
    assert (status, output.startswith("INCONCLUSIVE: none of the 3 changed lines ran")) == (3, True), output
    assert f"block_cache.py:{line_of('free = len')}: never ran" in output and "--min-changed 0" in output


def test_a_change_to_prose_runs_nothing(check, monkeypatch):
    Path("README.md").write_text("words")
    monkeypatch.setattr("hybridcheck.cli.judging.in_jobs", None)
    status, output = check()
    assert (status, "no cache code changed" in output) == (0, True), output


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
    assert (status, "none of the 3 changed lines ran" in output) == (3, True), output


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
    status, output = check(*SHORT, "--verbose")
    assert (status, "which do not fail the check: accounting.leak" in output) == (0, True), output


def test_a_new_crash_is_not_taken_for_one_of_the_same_type_that_the_base_has(check):
    edit("        for block in reversed(", "        assert request != 'a'\n        for block in reversed(")
    commit_all(Path(), "a crash")
    edit("        table = self.tables[request] = Table(salt)", "        assert request != 'a'")
    status, output = check(*written({"id": "a", "prompt": [["A", 40]]}))
    assert (status, "block_cache.py:admit" in output, "there before" in output) == (1, True, False), output


def written(*submits, device_tokens=128):
    steps = [step for submit in submits for step in ({"submit": {"max_new_tokens": 1, **submit}}, "drain")]
    case = {"format": 1, "family": "full", "config": {"device_tokens": device_tokens}, "steps": steps}
    Path("../case.json").write_text(json.dumps(case))
    return "--case", "../case.json"


def test_a_new_policy_fails_as_a_refactor_and_is_listed_when_it_is_meant(check, depth):
    edit("in reversed(self.tables.pop(request).blocks):", "in self.tables.pop(request).blocks:")
    prompts = {"a": [["A", 100]], "b": [["B", 70]], "c": [["A", 100]]}
    case = written(*({"id": name, "prompt": prompt} for name, prompt in prompts.items()))
    status, output = check(*depth(case, ("--schedules", 60)))
    assert (status, "differs.hits" in output, "where your tree has" in output) == (1, True, True), output
    assert "run `check` with --allow-change" in output and "config: {" in output
    status, output = check(*depth(case, ("--case", ".hybridcheck/failures")), "--allow-change")
    assert (status, "DIFFERS in" in output, "tokens won and" in output) == (0, True, True), output


def test_a_new_policy_may_still_not_give_wrong_state(check, depth):
    edit("hashes = [salt.encode()]", "hashes = [b'']")
    case = written(*({"id": name, "prompt": [["A", 40]], "namespace": name} for name in "ab"))
    assert check(*depth(case, ("--schedules", 60)), "--allow-change")[0] == 1


@pytest.mark.parametrize(
    ("new", "error"), [("        return (\n", "SyntaxError"), (f"{SLOT}\n    LIMIT = 1 / 0\n", "ZeroDivisionError")]
)
def test_a_tree_that_does_not_start_is_a_finding_if_its_base_does(check, new, error):
    edit(SLOT, new)
    status, output = check()
    assert (status, read_report("../r.json")["signatures"]) == (1, [f"crash.start.{error}"]), output
    assert "block_cache.py:" in output
    commit_all(Path(), "broken")
    edit("import hashlib", "import hashlib  # still")
    assert check()[0] == 2


def test_deleting_an_empty_module_that_is_imported_is_a_finding(check):
    Path("plugins.py").touch()
    edit("import hashlib", "import hashlib\nimport plugins")
    commit_all(Path(), "plugins")
    Path("plugins.py").unlink()
    assert check()[0] == 1


def test_a_pass_is_short_and_a_default_check_plays_a_hundred_schedules(check):
    edit(SLOT, REWRITTEN + "\n")
    edit(ADMIT, f"        if not tokens:\n            raise ValueError(request)\n{ADMIT}")
    Path("venv").mkdir(), Path("venv/deep.py").write_text("X = " + " + ".join(["1"] * 400))
    Path(os.fsdecode(b"caf\xe9.md")).touch()
    status, output = check("--jobs", 2, "--mode", "normal")
    assert (status, output.startswith("PASS"), len(output.splitlines()) <= 5) == (0, True, True), output
    report = read_report("../r.json")
    assert report["stats"]["schedules"] - report["stats"]["cases"] == 100 and report["stats"]["cases"] > 0
    assert [each["text"] for each in report["changed_lines"]["not_required"]] == ["raise ValueError(request)"]


@pytest.mark.parametrize("new", [HASH, "repr((hashes[-1] if len(hashes) < 9 else 0, tokens"], ids=["sound", "faulty"])
def test_the_number_of_jobs_changes_neither_the_verdict_nor_the_work(check, monkeypatch, new):
    monkeypatch.setattr("hybridcheck.commands.check.PART_SCHEDULES", 4)
    monkeypatch.setattr("hybridcheck.search.shrink.MAX_STEPS_TRIED", 100)
    edit(HASH, new), edit(SLOT, REWRITTEN)

    def outcome(jobs):
        shutil.rmtree(".hybridcheck", ignore_errors=True)  # or the second search would begin with the first's failure
        status, _ = check("--schedules", 16, "--jobs", jobs)
        stats = read_report("../r.json")["stats"]
        return status, stats["cases"], stats["schedules"], stats["requests"]

    assert outcome(1) == outcome(3)


def test_a_budget_that_ends_before_the_work_is_done_is_no_pass(check):
    edit(SLOT, REWRITTEN)
    status, output = check("--budget", "0.001s")
    assert (status, "--budget ended before" in output) == (3, True), output


def test_a_condition_has_not_run_until_its_body_has_and_a_case_of_the_project_can_run_it(check):
    edit(ADMIT, f"        if len(tokens) == 9001:\n            salt += ''\n{ADMIT}")
    status, output = check("--schedules", 2)
    assert (status, "`len(tokens) == 9001` was never true" in output) == (3, True), output
    steps = [{"submit": {"id": "a", "prompt": [["A", 9001]], "max_new_tokens": 1}}]
    Path("long.json").write_text(json.dumps({"format": 1, "family": "full", "models": ["witness"], "steps": steps}))
    Path("hybridcheck.yaml").write_text("format: 1\ncases: [long.json]\n")
    status, output = check(*SHORT)
    assert status == 0, output


def test_a_deleted_branch_must_have_run_in_the_base(check):
    rare, common = (
        "        if len(tokens) > 32768:\n            return 0\n",
        "        if salt:\n            salt += ''\n",
    )
    edit(ADMIT, rare + common + ADMIT)
    commit_all(Path(), "two branches")
    edit(common, "")
    assert check(*SHORT)[0] == 0
    edit(rare, "")
    status, output = check(*SHORT)
    assert (status, "(deleted): `len(tokens) > 32768` was never true in the base" in output) == (3, True), output


def test_a_base_that_is_head_itself_is_no_pass(check):
    edit(HASH, "repr((0, tokens")
    commit_all(Path(), "a bug on main")
    status, output = check()
    assert (status, "the base is HEAD itself" in output) == (3, True), output


def test_the_project_file_of_a_subfolder_is_read(check, monkeypatch):
    Path("cache").mkdir()
    for path in Path().glob("*.py"):
        path.rename("cache" / path)
    Path("cache/eviction.py").write_text("def evict(blocks):\n    return blocks[:1]\n")
    Path("cache/hybridcheck.yaml").write_text("format: 1\nscope: [eviction.py, absent.py]\n")
    commit_all(Path(), "a folder")
    monkeypatch.chdir("cache")
    edit("[:1]", "[1 / 0]", "eviction.py")
    status, output = check("--schedules", 2)
    assert (status, "cache/eviction.py:2: never ran" in output, "absent.py, in the scope" in output) == (3, True, True)


@pytest.mark.parametrize(("before", "after"), [("scope: [extra.py]", ""), ("scope: [extra.py]", "exclude: [extra.py]")])
def test_a_change_cannot_narrow_its_own_scope(check, before, after):
    Path("extra.py").write_text("def size():\n    return 1\n")
    Path("hybridcheck.yaml").write_text(f"format: 1\n{before}\n")
    commit_all(Path(), "a scope")
    Path("hybridcheck.yaml").write_text(f"format: 1\n{after}\n")
    edit("1", "2", "extra.py")
    assert "extra.py:2: never ran" in check("--schedules", 1)[1]


LEAK = "        self.free.update({block: None} if block.id not in LOST else {})"


def test_a_change_cannot_bring_its_own_excuse(check):
    Path("known.yaml").write_text("format: 1\nknown: [{signature: accounting.leak.blocks, reason: flaky}]\n")
    Path("hybridcheck.yaml").write_text("format: 1\nknown: known.yaml\n")
    edit("        self.free[block] = None", LEAK.replace("LOST", "[1]"))
    status, output = check(*written({"id": "a", "prompt": [["A", 40]]}))
    assert (status, "This change adds the known finding accounting.leak.blocks" in output) == (1, True), output


def test_a_small_defect_of_the_base_does_not_excuse_a_larger_one(check):
    edit("        self.free[block] = None", LEAK.replace("LOST", "[0]"))
    commit_all(Path(), "a leak")
    edit("not in [0]", "not in [0, 4]")
    status, output = check(*written({"id": "a", "prompt": [["A", 40]]}, {"id": "b", "prompt": [["B", 40]]}))
    assert (status, "but a smaller one" in output) == (1, True), output


def test_a_new_policy_may_not_lose_more_required_hits_than_its_base(check):
    edit("(tokens[:-1], salt):", "(tokens[:-1], salt)[:-1]:")
    commit_all(Path(), "it loses a block")
    edit("salt)[:-1]:", "salt)[:1]:")
    case = written(*({"id": name, "prompt": [["A", 60]]} for name in "ab"), device_tokens=512)
    status, output = check(*case, "--allow-change")
    assert (status, read_report("../r.json")["signatures"]) == (1, ["hit.lost.device"]), output


def test_a_feature_that_the_tree_no_longer_declares_is_not_verified(cli, tmp_path):
    shutil.copytree(EXAMPLE.with_name("hybrid_cache"), tmp_path, dirs_exist_ok=True)
    commit_all(Path(), "start")
    edit('"overlap", "lora", "media"', '"overlap", "media"', "serving_adapter.py")
    status, output = cli("check", "--target", "serving_adapter:ServingAdapter", "--schedules", 1)
    assert (status, "the base has lora, and your tree no longer declares that" in output) == (3, True), output


def test_a_base_that_differs_from_itself_blames_no_change(check):
    edit(
        "import hashlib",
        "import hashlib\nimport itertools\nimport os\n\nRUNS = itertools.count('my cache' in os.getcwd())",
    )
    edit(
        "        self.block_size = block_size",
        "        self.block_size, self.order = block_size, (reversed, list)[next(RUNS) % 2]",
    )
    edit("in reversed(self.tables", "in self.order(self.tables")
    commit_all(Path(), "it frees in either order")
    edit("import hashlib", "import hashlib  # a comment")
    prompts = {"a": [["A", 100]], "b": [["B", 70]], "c": [["A", 100]]}
    status, output = check(*written(*({"id": name, "prompt": prompt} for name, prompt in prompts.items())))
    assert (status, "the base is not deterministic" in output) == (3, True), output


@pytest.mark.parametrize(
    ("reserve", "mutation", "status"),
    [(2, "victims", 3), (0, "victims", 1), (2, "hits", 1)],
    ids=["only when full", "with equal pools", "with room too"],
)
def test_sides_with_pools_of_different_sizes_are_compared_with_room(check, reserve, mutation, status):
    larger = (
        f"+ {reserve}, config.page_tokens)\n        for _ in range({reserve}):\n            self.manager.free.popitem()"
    )
    edit("// config.page_tokens, config.page_tokens)", f"// config.page_tokens {larger}", "block_adapter.py")
    if mutation == "victims":
        edit("reversed(self.tables.pop(request).blocks)", "self.tables.pop(request).blocks")
    else:
        edit(ADMIT, ADMIT.replace("salt):", "salt)[:1]:"))
    prompts = {"a": [["A", 100]], "b": [["B", 70]], "c": [["A", 100]]}
    got, output = check(*written(*({"id": name, "prompt": prompt} for name, prompt in prompts.items())))
    assert (got, "pools of different sizes" in output) == (status, status == 3), output


@pytest.mark.parametrize(("test", "is_fixed"), [("True", True), ("len(self.free) != 7", False)])
def test_a_defect_that_has_only_moved_off_its_edge_is_not_fixed(check, test, is_fixed):
    edit(ADMIT, f"        assert len(self.free) != 9\n{ADMIT}")
    commit_all(Path(), "it crashes with a pool of nine")
    edit("len(self.free) != 9", test)
    status, output = check(*written({"id": "a", "prompt": [["A", 40]]}))
    assert (status, "FIXED crash.AssertionError" in output) == (0, is_fixed), output


def test_in_a_statement_of_several_lines_the_suspect_is_the_line_that_was_edited(check):
    edit("block.ref_count -= 1", "block.ref_count -= (\n                1\n            )")
    commit_all(Path(), "Wrap a line")
    edit("                1\n", "                int('one')\n")
    assert check(*SHORT)[0] == 1
    assert read_report("../r.json")["suspects"][0]["text"] == "int('one')"


def test_a_crash_leads_its_report_once_and_its_page_too(check):
    edit("import hashlib", "import hashlib\nimport json")
    edit(SLOT, REWRITTEN)
    edit("block.ref_count -= 1", "block.ref_count -= json")
    status, output = check(*SHORT, "--html", "../r.html")
    assert (status, output.startswith("FAIL: TypeError in block_cache.py:finish")) == (1, True), output
    assert output.count("unsupported operand") == 1
    suspects = [each["text"] for each in read_report("../r.json")["suspects"]]
    assert suspects[0] == "block.ref_count -= json" and "import json" not in suspects
    page = Path("../r.html").read_text()
    assert page.index("<h3>Schedule") < page.index('<table class="diff">')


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
def test_mutants_in_a_whole_scope_follow_the_seed_and_touch_no_file(check, cli):
    def score(seed):
        status, output = cli("faults", *TARGET, "--schedules", 30, "--mutants", 2, "--seed", seed)
        assert (status, "of 2 noticed" in output) == (0, True), output
        return json.loads(Path("../r.json").read_text())["mutants"]

    before, first = state_of_repository(), score(1)
    assert any(each["noticed"] for each in first)
    assert (score(2) != first, state_of_repository()) == (True, before)
