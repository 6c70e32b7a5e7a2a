"""hybridcheck.yaml's `target`, `set` and `build`, and `init` in a connector's repository."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engines import rewrite
from hybridcheck.cli.options import RunOptions, as_here
from hybridcheck.schedule.files import bundled_cases, load_cases
from hybridcheck.targets.project import load_project
from support import EXAMPLE, commit_all, read_report

NATIVE = """int slot_of(int block, int size, int offset) {
    if (offset < 0) {
        return -1;
    }
    return block * size + offset;
}
"""
PROJECT = """format: 1
target: block_adapter:BlockAdapter
scope: [csrc]
build: cc $CFLAGS -shared -fPIC -o libslots.so csrc/slots.c $LDFLAGS
"""


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    """The example cache, with its slot mapping in C."""
    shutil.copytree(EXAMPLE, top := tmp_path / "cache", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(top)
    (top / "csrc").mkdir()
    (top / "csrc/slots.c").write_text(NATIVE)
    (top / "hybridcheck.yaml").write_text(PROJECT)
    (top / ".gitignore").write_text("*.so\n")
    library = '__import__("ctypes").CDLL(__file__.replace("block_cache.py", "libslots.so"))'
    slot = "self.tables[request].blocks[index].id"
    rewrite(
        top / "block_cache.py", f"{slot} * self.block_size + offset", f"SLOTS.slot_of({slot}, self.block_size, offset)"
    )
    (top / "block_cache.py").write_text((top / "block_cache.py").read_text() + f"\n\nSLOTS = {library}\n")
    commit_all(top, "start")
    return lambda *options: cli("check", "--schedules", 20, "--json", "../r.json", *options)


def test_a_native_change_that_ran_passes_and_nothing_is_built_in_the_users_tree(check):
    Path("libslots.so").write_text("the user's own build")
    rewrite(Path("csrc/slots.c"), "block * size + offset", "offset + size * block")
    status, output = check()
    assert status == 0 and "1 of 1 changed line ran" in output, output
    assert "Building your tree and the base: cc $CFLAGS" in output
    assert Path("libslots.so").read_text() == "the user's own build" and not [*Path().rglob("*.gc*")]


def test_a_wrong_native_change_fails_with_its_line(check):
    rewrite(Path("csrc/slots.c"), "block * size + offset", "block * size + offset / 2")
    status, output = check()
    assert status == 1 and "csrc/slots.c:5: return block * size + offset / 2;" in output, output


def test_a_native_line_that_never_ran_is_not_verified(check):
    rewrite(Path("csrc/slots.c"), "return -1;", "return -2;")
    status, output = check()
    assert status == 3 and "csrc/slots.c:3" in output and "gcov never counted it" in output, output


def test_a_native_change_is_never_passed_unbuilt(check):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libslots.so", "csrc/slots.c"], check=True)
    rewrite(Path("hybridcheck.yaml"), "build:", "# build:")
    rewrite(Path("csrc/slots.c"), "block * size + offset", "0")
    status, output = check()
    assert status == 3 and "native code is not built here" in output, output


def test_a_build_that_fails_shows_its_output(check):
    rewrite(Path("csrc/slots.c"), "return -1;", "return absent;")
    status, output = check()
    assert status == 2 and "in your tree; its last lines were:\n" in output and "absent" in output, output


def test_a_change_cannot_alter_its_own_set_up_unseen(check):
    rewrite(Path("hybridcheck.yaml"), "scope:", "set: {pd_kv_page_size: 64}\nscope:")
    status, output = check()
    assert status == 3 and "alters `target` or `set`" in output, output
    assert check("--allow-change")[0] == 0


def test_verify_takes_its_target_and_settings_from_the_file_unless_another_target_is_named(cli, tmp_path):
    (tmp_path / "hybridcheck.yaml").write_text("{format: 1, target: 'fault:no-such', set: {no_such: 1}}")
    case = bundled_cases() / "full/graft.yaml"
    status, output = cli("verify", case)
    assert status == 2 and "no-such" in output
    assert cli("verify", case, "--target", "bundled", "--model", "witness", "--json", "r.json")[0] == 0
    assert not read_report()["findings"]


def test_commands_other_than_check_run_the_clones_connector_and_no_installed_copy(tmp_path, monkeypatch):
    for folder in ("src", "installed"):
        (tmp_path / folder / "mine").mkdir(parents=True)
        (tmp_path / folder / "mine/__init__.py").write_text(f"print({folder!r})")
    (tmp_path / "hybridcheck.yaml").write_text("{format: 1, target: vllm, set: {kv_connector: 'mine.kv:Mine'}}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    monkeypatch.chdir(tmp_path)
    as_here(None, RunOptions())
    assert subprocess.check_output([sys.executable, "-c", "import mine"], text=True) == "src\n"


@pytest.mark.parametrize(
    ("folder", "build_file", "target", "python"),
    [
        ("lmcache/integration/vllm", "setup.py", "vllm", "3.11"),
        ("ucm/integration/sglang", "CMakeLists.txt", "sglang", "3.12"),
    ],
)
def test_init_recognises_a_connectors_checkout(cli, tmp_path, folder, build_file, target, python):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / build_file).touch()
    status, output = cli("init")
    project = load_project(tmp_path)
    assert status == 0 and project.target == target and project.build, output
    assert f'python-version: "{python}"' in (tmp_path / ".github/workflows/hybridcheck.yml").read_text()
    assert f"{target}==" in (tmp_path / ".github/hybridcheck/no-deps.txt").read_text()
    files = load_cases([bundled_cases()], project.overrides)
    assert len(files) > 3 and all(file.case.settings().connector for file in files)
