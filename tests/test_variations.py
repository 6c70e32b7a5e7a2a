"""Which options of an engine stand before a changed line, and what is made of the runs that have them."""

from argparse import ArgumentParser, BooleanOptionalAction

import pytest
from msgspec.structs import replace

from hybridcheck.changes.guards import Guards
from hybridcheck.checks import check_run
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.variations import MAX_VARIATIONS, variations_for
from hybridcheck.core.errors import AdapterFault, MachineFault
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Frame, Trace
from hybridcheck.session.variations import variations_of
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.review import ShippedDefects
from hybridcheck.subjects.single import SingleTarget
from hybridcheck.subjects.tentative import TentativeReview
from hybridcheck.targets import open_target
from hybridcheck_reference.events import Emitted, Peak
from support import make_full_case, play, submit

SOURCE = """
class Scheduler:
    def __init__(self, args):
        self._is_eager = not args.disable_eager
        self.unrelated = args.other

    def step(self):
        if self._is_eager:
            return self.eager()
        else:
            self.lazy()

    def lazy(self):
        if self.policy != "oldest":
            return
        self.sort()

    def eager(self):
        self.count += 1
"""
OPTIONS = {"disable_eager": (True,), "other": (2, 1), "queue_policy": ("newest", "oldest"), "policy": ("a", "oldest")}


def line_of(text):
    return next(number for number, line in enumerate(SOURCE.split("\n"), 1) if text in line)


def tried(text):
    return [(each.option, each.value) for each in variations_for(Guards(SOURCE).words(line_of(text)), OPTIONS)]


def test_the_innermost_condition_is_named_with_the_way_that_it_must_go():
    guards = Guards(SOURCE)
    assert [guards.nearest(line_of(text)) for text in ("return self.eager", "self.lazy()", "self.count")] == [
        "`self._is_eager` is true",
        "`self._is_eager` is false",
        "",
    ]


def test_an_option_is_found_through_an_early_exit_a_caller_and_an_attribute():
    assert tried("self.sort") == [("policy", "oldest"), ("disable_eager", True), ("policy", "a")]
    assert tried("self.count") == [("disable_eager", True)]
    assert tried("self.unrelated") == []


def test_there_is_a_limit_and_each_option_gets_a_turn_first():
    options = {"first_policy": tuple("abcdefgh"), "second": (1,)}
    wanted = variations_for(["first_policy", "second"], options)
    assert (len(wanted), wanted[1].setting) == (MAX_VARIATIONS, 'engine_options={"second": 1}')


def test_values_come_from_the_definitions_and_none_reaches_outside():
    parser = ArgumentParser(add_help=False)
    parser.add_argument("--mixed", action="store_true")
    parser.add_argument("--reserve", action=BooleanOptionalAction, default=True)
    parser.add_argument("--policy", choices=["lru", "lfu"], default="lru")
    parser.add_argument("--interval", type=int, default=1)
    parser.add_argument("--limit", type=lambda text: None if text == "None" else int(text))
    parser.add_argument("--folder", type=str)
    parser.add_argument("--storage-backend", choices=["file", "s3"])
    parser.add_argument("--enable-metrics", action="store_true")
    parser.add_argument("--nccl-port", type=int)
    assert variations_of(parser._actions) == {
        "mixed": (True,),
        "reserve": (False,),
        "policy": ("lfu",),
        "interval": (2,),
        "limit": (2, 1),
    }


class Side(Target):
    """The bundled engine, which an option may leave right, make wrong, or stop."""

    def __init__(self, state):
        self._engine, self._state, self.num_runs = open_target("bundled"), state, 0
        self.capabilities = replace(self._engine.capabilities, features=frozenset({"engine-options"}))

    def open(self, plan):
        return self._engine.open(plan)

    def run(self, plan):
        self.num_runs += 1
        if self._refuses(plan):
            return Trace(undriven=("options", "no such option"))
        if self._state == "breaks us":
            raise AdapterFault("a stand-in failed")
        if self._state == "has no disk":
            raise MachineFault("the disk is full")
        trace = super().run(plan)
        if "leaks" in self._state:
            trace.frames.append(Frame(1, [Peak("main", "a", "states", 4, 3)]))
        if "wrong" in self._state:
            for frame in trace.frames:
                frame.events[:] = map(with_wrong_tokens, frame.events)
        return trace

    def _refuses(self, plan):
        if self._state == "refuses odd prompts":
            first, *_ = plan.requests.values()
            return len(first.prompt) % 2 == 1
        if self._state == "refuses PD":
            return plan.mode == "pd"
        return self._state == "refuses"


def with_wrong_tokens(event):
    if isinstance(event, Emitted):
        return replace(event, tokens=[token ^ 1 for token in event.tokens])
    return event


def outcome_of(result):
    if result.findings:
        return "fails"
    if result.doubts:
        return "is in doubt"
    return "counts" if result.answers else "is dropped"


@pytest.mark.parametrize(
    ("base", "tree", "outcome"),
    [
        ("right", "right", "counts"),
        ("refuses", "right", "counts"),
        ("right", "wrong", "fails"),
        ("refuses", "wrong", "is in doubt"),
        ("right", "refuses", "is in doubt"),
        ("leaks", "leaks and is wrong", "is in doubt"),
        ("wrong", "wrong", "is dropped"),
        ("refuses", "refuses", "is dropped"),
        ("right", "breaks us", "is dropped"),
    ],
)
def test_a_run_counts_if_the_tree_is_right_and_fails_only_if_the_base_is(base, tree, outcome):
    review = TentativeReview(SingleTarget(Side(base)), SingleTarget(Side(tree)), False, ShippedDefects(), ())
    [result] = review.check(make_full_case(submit("a", 9), engine_options={"mixed": True}), "witness", ("normal",))
    result = review.screen(result)
    assert (outcome_of(result), result.missing_evidence) == (outcome, set())


def test_a_fault_of_the_machine_is_not_taken_for_one_of_the_option():
    review = TentativeReview(
        SingleTarget(Side("right")), SingleTarget(Side("has no disk")), False, ShippedDefects(), ()
    )
    with pytest.raises(MachineFault):
        [*review.check(make_full_case(submit("a", 9)), "witness", ("normal",))]


def test_a_combination_that_the_engine_refuses_is_redrawn_and_costs_no_verdict(tmp_path):
    def search(state):
        subject, overrides = SingleTarget(Side(state)), {"engine_options": {"mixed": True}}
        report = Report(subject.capabilities)
        fuzz(subject, Search(0, ("full",), 8, failures=tmp_path), Selection(overrides=overrides), report)
        return report.num_passed, report.missing_evidence

    assert search("refuses odd prompts") == (16, set())
    assert search("refuses PD") == (8, {"options"})
    assert search("refuses") == (0, {"options"})


def test_a_schedule_that_the_engine_runs_in_one_mode_is_not_redrawn(tmp_path):
    side, selection = Side("refuses PD"), Selection(overrides={"engine_options": {"mixed": True}})
    fuzz(SingleTarget(side), Search(0, ("full",), 8, failures=tmp_path), selection, Report(side.capabilities))
    assert side.num_runs == 2 * 8


def test_no_hit_is_required_under_options_whose_effect_is_unknown():
    steps = submit("a", 9), "drain", submit("b", 9)
    for options, num_required in (({}, 1), ({"mixed": True}, 0)):
        [result] = SingleTarget(Side("right")).check(
            make_full_case(*steps, engine_options=options), "witness", ("normal",)
        )
        assert (bool(result.examined["hits_owed"]), "hits_owed" in result.not_checked) == (
            num_required,
            not num_required,
        )


def test_a_request_may_hold_as_much_as_its_engine_allows_for_and_no_more():
    run = play(make_full_case(submit("a", 9)))
    for count, expected in ((3, []), (4, ["accounting.over-limit.window-blocks"])):
        frames = [*run.trace.frames, Frame(1, [Peak("main", "a", "window blocks", count, 3)])]
        longer = type(run)(run.case, run.plan, run.oracle, replace(run.trace, frames=frames))
        assert [each.signature for each in check_run(longer, Side("right").capabilities).findings] == expected
