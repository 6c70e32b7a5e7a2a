"""Mutates one line of the target's own code at a time, in memory, and sees whether any run catches it."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice, product
from random import Random

from hybridcheck.changes.functions import ChangedFunction
from hybridcheck.changes.mutations import Mutation, mutations_in
from hybridcheck.changes.sources import Source, read_source
from hybridcheck.changes.statements import Module, Statement
from hybridcheck.core.errors import AdapterFault, CannotStart, MachineFault, UsageError
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.reach import Reach, Visit
from hybridcheck.subjects.results import Mutant
from hybridcheck.subjects.single import SingleTarget

MAX_RUNS = 80  # for each mutant
MUTANTS_IN_A_FUNCTION, RUNS_IN_A_FUNCTION = 6, (2, 16)  # the runs of each, in two rounds


@dataclass(frozen=True)
class Site:
    path: str  # from the root
    statement: Statement
    mutation: Mutation


def choose_sites(reach: Reach, count: int, seed: int) -> list[Site]:
    """Evenly over the statements that ran and are changed, or with no change all that ran in the scope."""
    scope, pools = reach.scope, []
    tally = reach.tally()
    changed = {file.path: {*file.ran} for file in tally.files} if tally else None
    for path, module in reach.modules().items():
        ran = module.ran(reach.lines.get(place := scope.place(path), set()))
        if changed is not None:
            ran = {statement for statement in ran if statement.line in changed.get(path, ())}
        pools += _pools(path, [*mutations_in(place, read_source(scope.root / path), module, ran)], ran)
    return _in_turns(pools, count, Random(seed))


def sites_in(function: ChangedFunction, reach: Reach, seed: int) -> list[Site]:
    """A few, in statements that ran and if possible each in another. Those in changed lines come first."""
    place, random = reach.scope.place(function.path), Random(seed)
    ran = {line for visit in reach.visits for line in visit.lines.get(place, ()) if line in function.lines}
    source = Source(function.path, read_source(reach.scope.root / function.path))
    assert source.tree
    module = Module(source.tree)
    statements = [each for each in module.statements() if each.line in ran]
    pools = _pools(function.path, [*mutations_in(place, source.text, module, {*statements})], statements)
    changed = [pool for pool in pools if pool and pool[0].statement.line in function.changed_lines]
    first = _in_turns(changed, MUTANTS_IN_A_FUNCTION // 2, random)
    others = [[site for site in pool if site not in first] for pool in pools]
    return first + _in_turns(others, MUTANTS_IN_A_FUNCTION - len(first), random)


def _pools(path: str, mutations: Sequence[Mutation], statements: Iterable[Statement]) -> list[list[Site]]:
    """One for each statement."""
    return [
        [Site(path, each, mutation) for mutation in mutations if each.line <= mutation.line <= each.last_line]
        for each in sorted(statements, key=lambda statement: statement.line)
    ]


def _in_turns(pools: list[list[Site]], count: int, random: Random) -> list[Site]:
    for pool in pools:
        random.shuffle(pool)
    random.shuffle(pools)
    rounds = (pool[index] for index in range(max(map(len, pools), default=0)) for pool in pools if index < len(pool))
    return [*islice(rounds, count)]


class Planter:
    """Each mutant is compared with the code as it is, on runs that are known to go through its line."""

    def __init__(
        self, target: Target, start: Callable[[Mutation | None], Target], visits: Sequence[Visit], seed: int
    ) -> None:
        self._sound = SingleTarget(_Remembered(target), uses_policy=False)
        self._control, self._start = Comparison(self._sound, SingleTarget(target, uses_policy=False)), start
        # A mutant can make a connector ignore its options, and so use a default folder or server.
        self._visits = [visit for visit in visits if not connector_of(visit.case.config)]
        Random(seed).shuffle(self._visits)

    def plant(self, site: Site, max_runs: int = MAX_RUNS) -> Mutant:
        by = doubt = ""
        try:
            with closing(self._start(site.mutation)) as mutant:
                comparison = Comparison(self._sound, SingleTarget(mutant, uses_policy=False))
                by, doubt = _notice(comparison, self._control, self._through(site)[:max_runs])
        except MachineFault:
            raise
        except CannotStart as error:
            by = f"crash.start.{error.exception}"
        except (UsageError, AdapterFault) as error:
            doubt = f"an error ended its runs: {str(error).strip().splitlines()[-1]}"
        return Mutant(site.path, site.mutation.line, site.mutation.change, bool(by), by, doubt)

    def plant_until_noticed(self, sites: Sequence[Site]) -> list[Mutant]:
        """Each gets a few runs before any gets more, since most functions have a mutant that shows at once."""
        mutants = dict[Site, Mutant]()
        for max_runs, site in product(RUNS_IN_A_FUNCTION, sites):
            if site not in mutants or len(self._through(site)) > RUNS_IN_A_FUNCTION[0]:
                mutants[site] = self.plant(site, max_runs)
            if mutants[site].noticed:
                break
        return [*mutants.values()]

    def _through(self, site: Site) -> list[Visit]:
        """What runs as a file is imported shows in only one visit, and bears on all that use the file."""
        in_file = [visit for visit in self._visits if site.mutation.path in visit.lines]
        through = [visit for visit in in_file if not visit.lines[site.mutation.path].isdisjoint(site.statement.proof)]
        return through if len(through) > 1 else through + in_file


def _notice(comparison: Comparison, control: Comparison, visits: Sequence[Visit]) -> tuple[str, str]:
    """What noticed it, or else why the runs cannot tell. Neither, if they can and it went unnoticed."""
    doubt = "" if visits else "no run without a connector goes through it"
    for visit in visits:
        [result] = comparison.check(visit.case, "witness", (visit.mode,))
        if not (result.findings or result.missing_evidence):
            continue
        [sound] = control.check(visit.case, "witness", (visit.mode,))
        if sound.findings:
            doubt = doubt or f"the code differs from itself in a run: {sound.findings[0].message}"
        elif result.findings:
            # A mutant that ends a run early also hides the code's own defects, which are then differences too.
            own = {finding.signature for finding, _ in sound.excused}
            new = [finding.signature for finding in result.findings if finding.signature not in own]
            return new[-1] if new else f"the absence of {result.findings[-1].signature}", ""
        elif missing := result.missing_evidence - sound.missing_evidence:
            doubt = doubt or f"a run was inconclusive: {result.not_checked[min(missing)]}"
    return "", doubt


class _Remembered(Target):
    def __init__(self, target: Target) -> None:
        self._target, self.capabilities, self._traces = target, target.capabilities, dict[bytes, Trace]()

    def open(self, plan: Plan) -> AbstractContextManager[Session]:
        return self._target.open(plan)

    def run(self, plan: Plan) -> Trace:
        if (key := pickle.dumps((plan.config, plan.mode, repr(plan.steps)))) not in self._traces:
            self._traces[key] = self._target.run(plan)
        return self._traces[key]
