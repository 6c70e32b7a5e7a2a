"""What a planted slip is said to have been noticed by."""

from hybridcheck.changes.slips import Slip
from hybridcheck.changes.statements import Statement
from hybridcheck.commands.mutants import Site, plant
from hybridcheck.subjects.reach import Visit
from hybridcheck.targets import open_target
from hybridcheck_engine.worker import Worker
from support import bundled_case

DEFECTIVE = "fault:storage-restores-kv-only"


def test_a_slip_is_not_credited_to_a_defect_that_the_code_has_without_it(monkeypatch):
    def start(slip):
        target = open_target(DEFECTIVE)
        run = target.run

        def crashing(plan):
            with monkeypatch.context() as patched:
                patched.setattr(Worker, "step", lambda worker: Worker.submit(worker, None))
                return run(plan)

        target.run = crashing if slip.after == "crash" else run
        return target

    sites = [Site("a.py", Statement(1, 1, "", range(1, 2)), Slip("a.py", 1, "", each)) for each in ("crash", "")]
    visits = [Visit(bundled_case("tiers"), "normal", {"a.py": {1}})]
    crashed, harmless = plant(sites, visits, lambda slip: start(slip or sites[1].slip), print)
    assert crashed.by.startswith("crash.") and not harmless.noticed
