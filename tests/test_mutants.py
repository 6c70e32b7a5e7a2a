"""What a planted mutant is said to have been noticed by."""

import pytest

from hybridcheck.changes.mutations import Mutation
from hybridcheck.changes.statements import Statement
from hybridcheck.commands.mutants import Planter, Site
from hybridcheck.core.errors import AdapterFault, CannotStart, MachineFault, UsageError
from hybridcheck.execution.trace import Trace
from hybridcheck.schedule.files import with_config
from hybridcheck.subjects.reach import Visit
from hybridcheck.subjects.review import Survey
from hybridcheck.targets import open_target
from hybridcheck_engine.worker import Worker
from support import bundled_case, make_case, submit

DEFECTIVE = "fault:storage-restores-kv-only"


def test_a_mutant_is_not_credited_to_a_defect_that_the_code_has_without_it(monkeypatch):
    def start(mutation):
        target = open_target(DEFECTIVE)
        run = target.run

        def crashing(plan):
            with monkeypatch.context() as patched:
                patched.setattr(Worker, "step", lambda worker: Worker.submit(worker, None))
                return run(plan)

        target.run = crashing if mutation.after == "crash" else run
        return target

    sites = [Site("a.py", Statement(1, 1, "", range(1, 2)), Mutation("a.py", 1, "", each)) for each in ("crash", "")]
    visits = [Visit(bundled_case("tiers"), "normal", {"a.py": {1}})]
    crashed, harmless = map(Planter(start(sites[1].mutation), start, visits, 0).plant, sites)
    assert crashed.by.startswith("crash.") and not harmless.noticed


def planted(run, case=None):
    """One mutant, whose target does `run` in place of each run."""

    def start(mutation):
        target = open_target("bundled")
        if mutation:
            target.run = run
        return target

    site = Site("a.py", Statement(1, 1, "", range(1, 2)), Mutation("a.py", 1, "", ""))
    visits = [Visit(case or make_case(submit("a", 9)), "normal", {"a.py": {1}})]
    return Planter(start(None), start, visits, 0).plant(site)


def raising(error):
    def run(plan):
        raise error

    return run


@pytest.mark.parametrize(
    "run", [raising(AdapterFault("why")), raising(UsageError("why")), lambda plan: Trace(undriven=("mode", "why"))]
)
def test_our_own_error_or_an_inconclusive_run_notices_nothing_and_is_told_apart(run):
    mutant = planted(run)
    assert (mutant.noticed, mutant.by, mutant.inconclusive.endswith(": why")) == (False, "", True)


def test_a_mutant_that_stops_the_engine_from_starting_is_noticed():
    mutant = planted(raising(CannotStart("no", cause=NameError("x"))))
    assert (mutant.noticed, mutant.by, mutant.inconclusive) == (True, "crash.start.NameError", "")


def test_a_fault_of_the_machine_is_no_result():
    with pytest.raises(MachineFault):
        planted(raising(MachineFault("full")))


def test_no_mutant_runs_beside_a_connector():
    case = with_config(make_case(submit("a", 9)), {"kv_connector": "mine:Connector"})
    assert "connector" in planted(raising(AssertionError("it ran")), case).inconclusive


@pytest.mark.parametrize(("part", "missing"), [("options", set()), ("mode", {"mode"})])
def test_a_case_that_the_engine_refuses_leaves_the_survey_conclusive(part, missing):
    target = open_target("bundled")
    target.run = lambda plan: Trace(undriven=(part, "why"))
    [result] = Survey(target, False).check(make_case(submit("a", 9)), "witness", ("normal",))
    assert result.missing_evidence == missing
