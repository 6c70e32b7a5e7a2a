"""Which files of a repository are the code under test."""

import pytest

from changed_trees import POOL, USER
from hybridcheck.changes.change import Change
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.scope import Scope
from hybridcheck.changes.tally import tally
from hybridcheck.targets.spec import KINDS


@pytest.mark.parametrize(("user", "unverified"), [("server.py", ["server.py"]), ("test_pool.py", [])])
def test_a_file_that_no_run_imports_is_held_to_what_it_imports(tmp_path, user, unverified):
    for side, name in (("old", "free"), ("new", "spare")):
        (tmp_path / side).mkdir()
        (tmp_path / side / "pool.py").write_text(POOL.replace("free", name))
        (tmp_path / side / user).write_text(USER)
    made = Change(tmp_path / "old", Scope(tmp_path / "new"), ["pool.py"], ["pool.py", user], "base")
    lines = tally(made, {"tree": {Mark("pool.py", "file")}, "base": set()}, ())
    assert [gap.path for gap in lines.not_run] == unverified


@pytest.mark.parametrize(("folder", "is_in"), [("server", True), ("tests", False), ("src", False)])
def test_a_package_needs_no_init_file(tmp_path, folder, is_in):
    assert Scope(tmp_path, import_folders=(".", "src")).holds(f"{folder}/b.py", {f"{folder}/a.py"}) == is_in


def test_an_adapters_scope_has_all_that_its_files_could_load(tmp_path):
    files = {
        "main.py": "def f():\n    from lazy import g\n",
        "lazy.py": "def g():\n    open('sizes.json'), open(f'gpus/{g}')\n",
    }
    files |= {"sizes.json": "1", "gpus/h100.json": "1", "tool.py": "x = 1", "v1.py": "x = 1"}
    for side in ("old", "new"):
        (tmp_path / side / "gpus").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / side / name).write_text(text if side == "old" else text.replace("1", "2"))
        (tmp_path / side / "link.py").symlink_to("v1.py")
    changed = ["gpus/h100.json", "link.py", "sizes.json", "tool.py"]
    made = Change(tmp_path / "old", Scope(tmp_path / "new"), changed, sorted(files), "base")
    lines = tally(made, {"tree": {Mark("main.py", "file"), Mark("v1.py", "file")}, "base": set()}, ())
    assert ([gap.path for gap in lines.not_run], lines.outside) == (changed[:3], ["tool.py"])


@pytest.mark.parametrize(
    ("engine", "path", "is_in"),
    [
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py", True),
        ("vllm", "vllm/distributed/kv_transfer/kv_connector/v1/multi_connector.py", True),
        ("vllm", "vllm/v1/engine/core.py", True),
        ("vllm", "vllm/v1/a_new_folder/anything.py", True),
        ("vllm", "csrc/cache_kernels.cu", True),
        ("vllm", "vllm/model_executor/models/llama_eagle.py", True),
        ("vllm", "vllm/model_executor/models/llama.py", False),
        ("vllm", "tests/v1/core/test_prefix_caching.py", False),
        ("sglang:scheduler", "python/sglang/srt/speculative/eagle_worker.py", True),
        ("sglang:scheduler", "rust/tree/src/lib.rs", True),
        ("sglang:scheduler", ".github/workflows/lint.yml", False),
        ("lightllm", "lightllm/common/basemodel/basemodel.py", True),
        ("lightllm", "lightllm/server/api_openai.py", False),
    ],
)
def test_all_of_an_engine_is_in_the_scope_unless_it_is_unrelated_and_not_imported(tmp_path, engine, path, is_in):
    scope = Scope(tmp_path, KINDS[engine].package, unrelated=KINDS[engine].unrelated)
    assert (scope.holds(path, set()), scope.holds(path, {path})) == (is_in, True)
