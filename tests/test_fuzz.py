import json
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings

from hybridcheck.commands.fuzz import Schedules
from hybridcheck.core.documents import Invalid
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.features import FEATURES
from hybridcheck.schedule.files import load_cases
from hybridcheck.schedule.generate import FamilyGenerator, cases
from hybridcheck.schedule.generate.recipe import mutate, small_recipe
from hybridcheck.schedule.paths import REQUIRED
from hybridcheck.schedule.shrink import simpler
from hybridcheck.schedule.validation import validate
from hybridcheck.search import loop
from hybridcheck.search.shrink import Shrinker
from hybridcheck.search.space import Replayer, Trial
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from support import make_case, submit, wrap

FUZZ = ["fuzz", "--family", "linear_full", "--seed", 1, "--json", "report.json"]


def report():
    return json.loads(Path("report.json").read_text())


def leak_big_checkpoints(original, kind, sequence):
    for key in [key for key in kind.big.private if key[0] is sequence and sequence.reason == "abort"]:
        del kind.big.private[key]
    original(kind, sequence)


def misreport(original, tiers, sequence):
    ok = original(tiers, sequence)
    sequence.hits = type(sequence.hits)(sequence.hits.device)
    return ok


def test_a_default_search_reaches_every_required_path_and_finds_nothing(cli, depth):
    assert cli(*FUZZ, *depth(["--schedules", 40, "--mode", "normal"], []))[0] == 0
    assert all(report()["paths"][path] for path in REQUIRED)
    assert not Path(".hybridcheck/failures").exists()


def test_a_search_that_misses_a_path_is_inconclusive_and_says_which(cli):
    status, output = cli(*FUZZ, "--schedules", 1)
    assert (status, report()["verdict"]) == (3, "inconclusive")
    assert "never reached device hit, " in output


def test_a_seed_gives_the_same_search(cli):
    reports = []
    for _ in range(2):
        cli(*FUZZ, "--schedules", 15, "--mode", "normal")
        reports.append((report()["paths"], report()["stats"]["requests"]))
    assert reports[0] == reports[1]


def test_each_of_two_faults_is_reported_once_shrunk_saved_and_replayed_first(cli, monkeypatch, depth):
    wrap(monkeypatch, Recurrent, "release", leak_big_checkpoints)
    wrap(monkeypatch, CpuCache, "load", misreport)
    status, output = cli(*FUZZ, "--schedules", depth(90, 150), "--mode", "normal")
    files = {finding["signature"]: finding["case_file"] for finding in report()["findings"]}
    assert status == 1
    assert len(files) == len(report()["findings"])
    assert report()["stats"]["schedules"] == depth(90, 150)
    for signature in ("accounting.leak.big-checkpoints", "hit.reported.host.too-low"):
        [saved] = load_cases([Path(files[signature])])
        assert len(saved.case.steps) <= 5
        assert f"Replay: hybridcheck verify {saved.path} " in output
        assert cli("verify", saved.path)[0] == 1

    assert cli(*FUZZ, "--schedules", 1, "--mode", "normal")[0] == 1
    assert {finding["signature"] for finding in report()["findings"]} == set(files)


def test_an_interrupted_search_keeps_what_it_has(cli, monkeypatch):
    def interrupt(original, space, *rest):
        if space.report.results:
            raise KeyboardInterrupt
        return original(space, *rest)

    wrap(monkeypatch, CpuCache, "load", misreport)
    wrap(monkeypatch, Schedules, "run", interrupt)
    assert cli(*FUZZ)[0] == 1
    assert report()["inconclusive"][0] == "the run was interrupted"


@settings(max_examples=100)
@given(case=cases("linear_full", frozenset()))
def test_generated_cases_are_valid_and_ask_only_for_what_the_target_has(case):
    validate(case)
    assert Capabilities("", ("linear_full",), ("witness",), ("normal",), frozenset()).lacks(case) == []


def shrink(case, still_fails):
    class ByPredicate(Replayer):
        def again(self, case, like):
            try:
                validate(case)
            except Invalid:
                return None
            return Trial(case, len(case.steps), None, ["it"] * still_fails(case))

        def simpler(self, case):
            return simpler(case)

    shrinker = Shrinker(ByPredicate(), Trial(case, len(case.steps), None, ["it"]), "it")
    shrinker.shrink()
    return shrinker.failure.best.case


def test_shrinking_ends_when_its_work_is_done_and_keeps_what_it_has_gained(monkeypatch):
    case = make_case(*(submit(str(index), 100) for index in range(40)))

    def shrunk(limit):
        monkeypatch.setattr("hybridcheck.search.shrink.MAX_STEPS_TRIED", limit)
        return len(shrink(case, lambda case: {"3", "21", "38"} <= case.submits().keys()).steps)

    assert 40 > shrunk(200) > shrunk(2000) == 3


def test_shrinking_halves_lengths_and_keeps_equal_prompts_equal():
    case = make_case(submit("a", 100, max_new_tokens=1), submit("b", 100, max_new_tokens=1))
    small = shrink(case, lambda case: len(lengths := case.request_lengths()) == 2 and lengths[0] == lengths[1] > 10)
    assert small.request_lengths() == [14, 14]


@pytest.mark.parametrize("family", ["linear_full", "deepseek_v4", "mla", "full", "window_full", "linear_window_full"])
@pytest.mark.parametrize("policy", [None, "sglang"])
def test_every_mutant_is_a_valid_case(family, policy):
    random, generator = Random(0), FamilyGenerator(family, FEATURES, policy=policy, leaves_room=True)
    recipes = [small_recipe(random) for _ in range(5)]
    for _ in range(60):
        recipes.append(mutate(random, *random.choices(recipes, k=2)))
        validate(generator.build(recipes[-1]))
    assert len(set(recipes)) > 55


def test_recipes_that_reached_something_new_are_mutated(cli, monkeypatch):
    monkeypatch.setattr("hybridcheck.search.loop.SETTINGS", settings(loop.SETTINGS, max_examples=3))
    ran = []
    wrap(monkeypatch, Schedules, "run", lambda run, space, *rest: ran.append(rest) or run(space, *rest))
    cli(*FUZZ, "--schedules", 10, "--mode", "normal")
    fresh, mutants = ([recipe for recipe, is_fresh in ran if is_fresh == wanted] for wanted in (True, False))
    assert {template for recipe in mutants for template in recipe.templates} & {
        template for r in fresh for template in r.templates
    }


def test_a_search_can_stop_at_its_first_finding(cli, monkeypatch):
    wrap(monkeypatch, CpuCache, "load", misreport)
    assert cli("fuzz", "--seed", 1, "--stop-at-first", "--json", "report.json")[0] == 1
    assert (len(report()["runs"]), report()["stats"]["schedules"] < 50) == (1, True)


def test_shrinking_keeps_only_what_the_failure_needs():
    turn = {"submit": {"id": "c", "prompt": [["A", 9], {"output": "a"}], "max_new_tokens": 3, "namespace": "x"}}
    case = make_case(submit("a", 9), "drain", submit("b", 9), {"abort": "a"}, turn, {"abort": "c"}, mtp_step=1)
    small = shrink(case, lambda case: any(getattr(step, "abort", None) == "c" for step in case.steps))
    assert small == make_case(submit("c", 1, max_new_tokens=1), {"abort": "c"})


def test_a_path_that_set_switches_off_is_not_required(cli):
    settings = "--set", "mtp_step=0", "--set", "host_pages=0"
    status, output = cli("fuzz", "--family", "linear_full", "--seed", 0, "--schedules", 40, *settings)
    assert (status, "restore" in output, "draft" in output) == (0, False, False), output
