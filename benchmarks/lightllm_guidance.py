"""The guided search beside the plain one, at equal CPU time: python benchmarks/lightllm_guidance.py CHECKOUT.

Each search's schedules are run again afterwards, traced, for their branches, and then against the same mutants.
"""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.commands.mutants import choose_sites, plant
from hybridcheck.commands.sides import alone
from hybridcheck.core.jobs import in_processes
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.reach import Reach
from hybridcheck.subjects.results import Report
from hybridcheck.subjects.review import Survey
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import parse_target

SEEDS, BUDGET_SECONDS, NUM_MUTANTS = (1, 2, 3, 4, 5), 40, 8
CORES = sorted(os.sched_getaffinity(0))


class Recording(Survey):
    def __init__(self, target):
        super().__init__(target)
        self.runs = []

    def judge(self, case, run):
        self.runs.append((case, run.plan.mode))
        return super().judge(case, run)


def search(spec, scope, seed, is_guided):
    """The two searches run at once, each with a core to itself, so that equal budgets are equal CPU time."""
    os.sched_setaffinity(0, {CORES[1] if is_guided else CORES[0]})
    reach, branches = Reach(scope, keeps_visits=True), set()
    with closing(open_target(spec)) as target, tempfile.TemporaryDirectory() as folder:
        wanted = Search(seed, budget_seconds=BUDGET_SECONDS, failures=Path(folder), is_guided=is_guided)
        fuzz(subject := Recording(target), wanted, Selection(), report := Report(target.capabilities))
        report.raise_unless_failed()
        target.trace_lines(True)
        for case, mode in subject.runs:
            [result] = Survey(target).check(case, "witness", (mode,))
            reach.count(case, mode, result.reached, None, True)
            branches.update((path, *step) for path, steps in result.reached.branches.items() for step in steps)
    os.sched_setaffinity(0, CORES)
    return reach, branches, report.num_schedules


def measure(spec, seed):
    scope = alone(spec, spec.checkout).reach.scope
    sides, both = in_processes(lambda index: search(spec, scope, seed, bool(index)), 2), Reach(scope)
    for reach, *_ in sides:
        both.absorb(reach)
    sites = choose_sites(both, NUM_MUTANTS, seed)

    def noticed(index):
        mutants = plant(
            sites,
            sides[index][0].visits,
            lambda mutation: open_target(spec, options=ChildOptions(mutation=mutation)),
            len,
        )
        return sum(mutant.noticed for mutant in mutants)

    for name, (_, branches, schedules), count in zip(("plain", "guided"), sides, in_processes(noticed, 2), strict=True):
        print(f"seed {seed}, {name}: {schedules} schedules, {len(branches)} branches, {count} of {len(sites)} mutants")
    sys.stdout.flush()
    return [branches for _, branches, _ in sides]


if __name__ == "__main__":
    checkout = parse_target(f"lightllm:{Path(sys.argv[1]).resolve()}")
    searches = [branches for seed in SEEDS for branches in measure(checkout, seed)]
    print(f"{len(set.intersection(*searches))} branches in every search, and {len(set.union(*searches))} in any")
