"""`--target module:factory`: the cache adapter seam, and the child process that outside code runs in."""

import json
import os
import sys
import venv
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from hybridcheck import events
from hybridcheck.checks.oracle import Oracle
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.core.child_process import ChildProcess
from hybridcheck.execution.trace import Frames
from hybridcheck.schedule.case import Case
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.targets import child, open_target
from support import EXAMPLE, check, make_case, submit, wrap

pytestmark = pytest.mark.usefixtures("outside_code")

LITERAL = {"tokens": [1, 2, 3, 4]}
STEPS = [
    {"submit": {"id": "a", "prompt": [["A", 4], LITERAL, ["A", 4]], "max_new_tokens": 2}},
    {"submit": {"id": "b", "prompt": [["B", 4], ["b", 4]], "max_new_tokens": 2}},
    "drain",
    {"submit": {"id": "c", "prompt": [["B", 4], LITERAL, ["c", 1]], "max_new_tokens": 2}},
    submit("d", 8, "B", namespace="other"),
    submit("e", 4, "B"),
    "drain",
    {"evict": "device"},
]
PLAIN = msgspec.convert(
    {"format": 1, "family": "full", "config": {"page_size": 4, "device_tokens": 256}, "steps": STEPS}, Case
)


def findings(name, case=PLAIN):
    with closing(open_target(name)) as target:
        return check(case, target=target).findings


def test_the_example_is_short_and_passes_its_cases_and_a_search(cli, in_process, depth):
    assert len((EXAMPLE / "block_adapter.py").read_text().splitlines()) < 100
    assert findings("block_adapter:BlockAdapter") == []
    status, output = cli("verify", "--target", "block_adapter:BlockAdapter")
    assert status == 0
    assert "Skipped 39 cases: needs another family (37); needs delay, host, lost-page, overlap (1);" in output
    assert cli("fuzz", "--target", "block_adapter:BlockAdapter", "--seed", 0, "--schedules", depth(30, 60))[0] == 0


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("Forgetful", "hit.lost.device"),
        ("Unchained", "state.resumed.kv"),
        ("Saltless", "hit.undue.device"),
        ("Greedy", "crash.hit-out-of-range"),
        ("Leaky", "accounting.leak.blocks"),
        ("Short", "crash.read-size"),
    ],
)
def test_a_fault_in_an_adapted_cache_is_found(name, signature, in_process):
    assert signature in [finding.signature for finding in findings(f"outside_caches:{name}")]


@pytest.mark.parametrize("command", [["verify"], ["fuzz", "--seed", 1, "--schedules", 100]], ids=["cases", "search"])
def test_a_key_that_leaves_out_the_prefix_is_found_unaimed(cli, command, in_process):
    status, output = cli(*command, "--target", "outside_caches:Unchained")
    assert (status, "state.resumed.kv" in output) == (1, True), output


def test_an_adapter_can_keep_recurrent_state_by_its_own_policy(cli, in_process):
    assert cli("fuzz", "--target", "outside_caches:Hybrid", "--seed", 0, "--schedules", 30, "--json", "r.json")[0] in (
        0,
        3,
    )
    assert json.loads(Path("r.json").read_text())["paths"]["device hit"]
    stale = findings("outside_caches:StaleHybrid", make_case(submit("a", 14), "drain", submit("b", 14)))
    assert "The cell holds request a's conv for position 5, layer 0." in stale[0].details


def test_a_process_that_dies_is_a_finding_with_its_signal_and_the_next_run_is_unharmed():
    with closing(open_target("outside_caches:Dying")) as target:
        [finding] = check(PLAIN, target=target).findings
        assert (finding.kind, finding.message, finding.step) == ("crash", "the target's process ended with SIGSEGV", 8)
        assert any("outside_caches.py" in line for line in finding.details)
        assert check(msgspec.structs.replace(PLAIN, steps=PLAIN.steps[:-1]), target=target).findings == []


def test_a_process_that_stops_answering_is_a_hang_and_is_ended(monkeypatch):
    with closing(open_target("outside_caches:Stuck")) as target:
        process_id, receive = target._child._process.pid, target._child.receive

        def give_up_at_the_flush(seconds):
            if (message := receive(seconds))[-1].step == 8:
                monkeypatch.setattr(child, "SILENCE_SECONDS", 0)
            return message

        monkeypatch.setattr(target._child, "receive", give_up_at_the_flush)
        [finding] = check(PLAIN, target=target).findings
        assert (finding.signature, "Stack (most recent call first):" in finding.details) == ("hang.silent", True)
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)


def test_outside_code_is_never_imported_into_the_harness():
    findings("block_adapter:BlockAdapter")
    assert "block_adapter" not in sys.modules


def test_a_hang_is_waited_for_in_full_only_once_and_ends_a_search_that_keeps_meeting_it(cli, monkeypatch):
    """The clock is a double: a wait that would time out does so at once."""
    waits = []

    def receive(original, process, seconds):
        message = original(process, seconds)
        sent = [event for frame in message for event in frame.events] if isinstance(message, Frames) else []
        if any(isinstance(event, events.Matched) and event.position for event in sent):
            waits.append(seconds)
            raise TimeoutError
        return message

    def stop(original, process):
        """It has not really hung, so it is kept, which saves importing torch again."""
        while waits and isinstance(process._pipe.recv(), Frames):
            pass
        return ""

    with monkeypatch.context() as patches, closing(open_target("block_adapter:BlockAdapter")) as target:
        wrap(patches, ChildProcess, "receive", receive)
        wrap(patches, ChildProcess, "stop", stop)
        fuzz(SingleTarget(target), Search(1, num_schedules=300), Selection(), report := Report(target.capabilities))
        patches.undo()
    assert (report.signatures, "keeps hanging" in report.doubts[-1]) == ({"hang.silent"}, True)
    assert (waits[0], len(waits) <= 9, max(waits[1:]) < 120) == (120, True, True)


def test_a_child_passes_on_what_its_target_can_turn_off_and_can_be_driven_call_by_call():
    with closing(open_target("outside_caches:altered")) as target:
        [(feature, plainer)] = target.plainer("linear_full", "real")
        assert (feature, check(make_case(submit("a", 9)), "real", target=plainer).findings) == (
            "graphs and their padding",
            [],
        )
        plan = Oracle(PLAIN, "witness").plan("normal")
        with target.open(plan) as session:
            session.submit(plan.requests["a"])
            assert not session.is_idle()
        assert check(PLAIN, target=target).findings == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--target", "nonsense"], "use lightllm:PATH, sglang, vllm, module:factory, a URL or bundled"),
        (["--target", "127.0.0.1:8000"], "begin it with http://"),
        (["--target", "outside_caches:Stateless"], "no `read_state`"),
        (["--target", "absent:make"], "No module named 'absent'"),
        (["--target", "block_adapter:absent"], "has no attribute 'absent'"),
        (["--target", "builtins:dict"], "return a CacheAdapter or a Target"),
        (["--target", "block_adapter:BlockAdapter", "--mode", "pd"], "does not support --mode pd"),
        (["--target", "block_adapter:BlockAdapter", "--python", "absent"], "--python absent cannot be run"),
    ],
)
def test_a_target_that_cannot_be_set_up_exits_2(cli, arguments, words, request):
    if "outside_caches:Stateless" in arguments or "--mode" in arguments:
        request.getfixturevalue("in_process")
    status, output = cli("verify", *arguments)
    assert (status, len(output.splitlines())) == (2, 1)
    assert words in output


def test_another_interpreter_gets_our_packages_but_not_our_dependencies(cli):
    venv.create("bare")
    status, output = cli("verify", "--target", "block_adapter:BlockAdapter", "--python", "bare/bin/python")
    assert status == 2
    assert "No module named 'msgspec'" in output


def test_an_interpreter_that_lacks_torch_is_told_to_install_it(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch')")
    status, output = cli("verify", "--target", "block_adapter:BlockAdapter")
    assert (status, "xxhash (no torch); install them for" in output) == (2, True), output
