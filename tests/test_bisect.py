"""`bisect`, along each of its axes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from msgspec.structs import replace

from hybridcheck.checks.oracle import Oracle
from hybridcheck.checks.run import Run
from hybridcheck.commands.bisect.cell import scan
from hybridcheck.schedule.files import format_case, load_cases
from hybridcheck.schedule.generate import cases
from hybridcheck.targets.bundled import Bundled
from hybridcheck_engine.kinds.window import Window
from hybridcheck_kernels import copies
from support import DEVICE, DISK, EXAMPLE, HICACHE, KERNELS, make_case, make_v4_case, submit, wrap

NOISE = [submit("x", 21, "X"), {"step": 2}, submit("y", 30, "Y"), {"abort": "x"}, "drain"]


@pytest.fixture
def bisect(cli, tmp_path):
    def run(case, *options):
        (tmp_path / "case.yaml").write_text(format_case(case))
        status, output = cli("bisect", "case.yaml", "--json", "out.json", "--model", "witness", *options)
        return status, output, json.loads((tmp_path / "out.json").read_text()) if status != 2 else None

    return run


def unshrinkable(name, length, **more):
    """Streams are halved, and literal tokens are not."""
    return submit(name, length, prompt=[{"tokens": [*range(length)]}], **more)


def needed(report):
    return {each["feature"]: each["is_needed"] for each in report["bisections"][0]["experiments"]}


def test_it_names_the_offload_that_wrote_the_cell_and_not_the_load_that_read_it(bisect, cli):
    steps = [*NOISE, submit("a", 40), "drain", {"evict": "device"}, submit("b", 40, expect={"host": 36})]
    status, output, report = bisect(make_case(*steps, **DISK), "--target", "fault:host-state-is-from-n")
    origin = report["bisections"][0]["origin"]
    assert (status, report["bisections"][0]["steps"]) == (1, 4)
    assert [origin[key] for key in ("step", "request", "tier", "component")] == [2, "a", "host", "conv"]
    assert (origin["operation"], origin["holds"][:16]) == ("the offload of request a", "request a's conv")
    assert "Passes without: the host tier" in output
    assert "(state.cached.conv) without: reuse" in output
    assert cli("verify", report["findings"][0]["case_file"], "--target", "fault:host-state-is-from-n")[0] == 1


def test_it_finds_damage_that_a_window_has_slid_past(bisect, monkeypatch):
    def without_scales(original, kind, sequence, start, *rest):
        original(kind, sequence, start, *rest)
        kind.pools["window"].scales[:, kind._tables[sequence][start // kind.page_tokens]] = 0

    wrap(monkeypatch, Window, "from_host", without_scales)
    steps = [unshrinkable("a", 43), "drain", {"evict": "device"}, unshrinkable("b", 43, max_new_tokens=40)]
    _, _, report = bisect(make_v4_case(*steps, **HICACHE))
    origin = report["bisections"][0]["origin"]
    assert (origin["component"], origin["tier"], origin["position"]) == ("window", "host", 32)
    assert origin["operation"] == "the load from the host for request b"


def test_it_tells_the_features_that_are_needed_from_those_that_are_not(bisect):
    case = make_case(unshrinkable("a", 39), mtp_step=2)
    _, output, report = bisect(case, "--target", "fault:handoff-ignores-draft-columns")
    assert [needed(report)[feature] for feature in ("PD", "speculation", "chunking", "reuse")] == [
        True,
        True,
        False,
        False,
    ]
    assert "Still fails without: chunking" in output


def test_it_turns_triton_off(bisect, monkeypatch):
    from hybridcheck_kernels import copies_triton

    monkeypatch.setattr(copies_triton, "restore_checkpoints", lambda *arguments: copies.save_checkpoints(*arguments))
    steps = [submit("a", 6, max_new_tokens=1), "drain", submit("b", 6, max_new_tokens=1)]
    _, _, report = bisect(make_case(*steps), "--device", DEVICE, "--ops", KERNELS, "--mode", "normal")
    assert needed(report)["Triton"] is True


def test_a_case_that_passes_is_reported_as_a_pass(bisect):
    status, output, _ = bisect(make_case(submit("a", 9)))
    assert (status, output[:4]) == (0, "PASS")


def test_an_unmet_expectation_is_not_shrunk_into_another(bisect):
    status, output, _ = bisect(make_case(submit("a", 9), "drain", submit("b", 9, expect={"device": 4})))
    assert (status, "Not shrunk" in output) == (1, True)


@pytest.mark.parametrize("family", ["linear_full", "deepseek_v4", "mla"])
def test_a_sound_engine_holds_no_wrong_cell_anywhere(family, depth):
    @settings(max_examples=depth(3, 15))
    @given(cases(family))
    def holds_nothing_wrong(case):
        oracle = Oracle(case, "witness")
        for mode in case.modes:
            plan = replace(oracle.plan(mode), with_contents=True)
            assert scan(Run(case, plan, oracle, Bundled().run(plan))) is None

    holds_nothing_wrong()


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def history(cli, tmp_path):
    """The example cache, with a regression, a commit that cannot run, and a fix. Returns the commits by subject."""
    git("init")
    Path(".gitignore").write_text("case.yaml\nout.json\n.hybridcheck/\n")
    Path("block_adapter.py").write_text((EXAMPLE / "block_adapter.py").read_text())
    sound = (EXAMPLE / "block_cache.py").read_text()
    leaky = sound + "\nBlockManager.reset_prefix_cache = BlockManager.finish = lambda *arguments: None\n"
    commits = {}
    for subject, source in {
        "start": sound,
        "typo": "(",
        "tidy": sound,
        "regress": leaky,
        "more": leaky,
        "fix": sound,
    }.items():
        Path("block_cache.py").write_text(f"{source}# {subject}\n")
        git("add", "-A"), git("commit", "-m", subject)
        commits[subject] = git("rev-parse", "HEAD")
    Path("block_cache.py").write_text(sound + "# not committed\n")
    return commits


@pytest.mark.parametrize(
    ("span", "culprit", "is_fix"), [("start..more", "regress", False), ("fix..regress", "fix", True)]
)
def test_git_finds_a_regression_or_a_fix_and_leaves_the_users_tree_alone(bisect, history, span, culprit, is_fix):
    before = git("status", "--porcelain"), git("rev-parse", "HEAD"), git("worktree", "list"), git("for-each-ref")
    [file] = load_cases([EXAMPLE.parents[1] / "cases/full/prefix_cache.yaml"])
    status, output, report = bisect(
        file.case, "--target", "block_adapter:BlockAdapter", "--git", "..".join(map(history.get, span.split("..")))
    )
    assert (status, report["history"]["is_fix"]) == (1, is_fix), output
    assert report["history"]["suspects"] == [f"{history[culprit][:9]} {culprit}"]
    assert before == (
        git("status", "--porcelain"),
        git("rev-parse", "HEAD"),
        git("worktree", "list"),
        git("for-each-ref"),
    )


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ("HEAD~5..HEAD", "passes at both ends"),
        ("HEAD", "not a range"),
        ("nowhere..HEAD", "nowhere"),
        ("HEAD~4..HEAD", "cannot run"),
    ],
)
def test_a_range_that_cannot_be_searched_says_why(bisect, history, span, cause):
    [file] = load_cases([EXAMPLE.parents[1] / "cases/full/prefix_cache.yaml"])
    status, output, _ = bisect(file.case, "--target", "block_adapter:BlockAdapter", "--git", span)
    assert (status, cause in output, len(git("worktree", "list").splitlines())) == (2, True, 1), output


def test_ctrl_c_at_a_commit_leaves_no_process_worktree_or_scratch_folder(history, tmp_path):
    scratch, pipe, sound = tmp_path / "scratch", tmp_path / "pipe", Path("block_cache.py").read_text()
    stall = f"import os, signal\nos.write(os.open('{pipe}', os.O_WRONLY), b'%d\\n' % os.getpid())\nsignal.pause()\n"
    Path("block_cache.py").write_text(stall)
    git("commit", "-am", "stall")
    Path("block_cache.py").write_text(sound)
    scratch.mkdir(), os.mkfifo(pipe)
    [file] = load_cases([EXAMPLE.parents[1] / "cases/full/prefix_cache.yaml"])
    command = ["bisect", file.path, "--target", "block_adapter:BlockAdapter", "--git", "HEAD~..HEAD"]
    with (
        pipe.open("r+b", buffering=0) as stalls,
        subprocess.Popen(
            [sys.executable, "-m", "hybridcheck", *command],
            env=os.environ | {"TMPDIR": str(scratch)},
            start_new_session=True,
        ) as process,
    ):
        target = int(stalls.readline())
        os.killpg(process.pid, signal.SIGINT)
    assert (process.returncode, Path(f"/proc/{target}").exists(), list(scratch.iterdir())) == (3, False, [])
    assert len(git("worktree", "list").splitlines()) == 1
