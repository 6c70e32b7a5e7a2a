"""Plants one-line slips in the target's own code, in memory, and sees whether any run notices."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from random import Random

from hybridcheck.changes.slips import Slip, slips_in
from hybridcheck.changes.sources import read_source
from hybridcheck.changes.statements import Statement
from hybridcheck.core.errors import AdapterFault, CannotStart, MachineFault, UsageError
from hybridcheck.execution.runner import Session
from hybridcheck.execution.target import Target
from hybridcheck.execution.trace import Plan, Trace
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.subjects.comparison import Comparison
from hybridcheck.subjects.reach import Reach, Visit
from hybridcheck.subjects.results import Mutant
from hybridcheck.subjects.single import SingleTarget

MAX_RUNS = 80  # for each slip


@dataclass(frozen=True)
class Site:
    path: str  # from the root
    statement: Statement
    slip: Slip


def choose_sites(reach: Reach, count: int, seed: int) -> list[Site]:
    """Evenly over the statements that ran and are changed, or with no change all that ran in the scope."""
    scope, random, pools = reach.scope, Random(seed), []
    tally = reach.tally()
    changed = {file.path: {*file.ran} for file in tally.files} if tally else None
    for path, module in reach.modules().items():
        ran = module.ran(reach.lines.get(place := scope.place(path), set()))
        if changed is not None:
            ran = {statement for statement in ran if statement.line in changed.get(path, ())}
        slips = [*slips_in(place, read_source(scope.root / path), module, ran)]
        for each in sorted(ran, key=lambda statement: statement.line):
            pools.append([Site(path, each, slip) for slip in slips if each.line <= slip.line <= each.last_line])
    for pool in pools:
        random.shuffle(pool)
    random.shuffle(pools)
    rounds = (pool[index] for index in range(max(map(len, pools), default=0)) for pool in pools if index < len(pool))
    return [site for site, _ in zip(rounds, range(count), strict=False)]


def plant(
    sites: Sequence[Site], visits: Sequence[Visit], start: Callable[[Slip | None], Target], show: Callable[[str], None]
) -> Iterator[Mutant]:
    """Each is compared with the code as it is, on runs that are known to go through its line."""
    # A slip can make a connector ignore its options, and so use a default folder or server.
    visits = [visit for visit in visits if not connector_of(visit.case.config)]
    with closing(start(None)) as target:
        sound = SingleTarget(_Remembered(target), uses_policy=False)
        control = Comparison(sound, SingleTarget(target, uses_policy=False))
        for index, site in enumerate(sites, 1):
            show(f"slip {index} of {len(sites)}, at {site.path}:{site.slip.line}")
            by = doubt = ""
            try:
                with closing(start(site.slip)) as mutant:
                    comparison = Comparison(sound, SingleTarget(mutant, uses_policy=False))
                    by, doubt = _notice(comparison, control, _through(site, visits))
            except MachineFault:
                raise
            except CannotStart as error:
                by = f"crash.start.{error.exception}"
            except (UsageError, AdapterFault) as error:
                doubt = f"an error ended its runs: {str(error).strip().splitlines()[-1]}"
            yield Mutant(site.path, site.slip.line, site.slip.change, bool(by), by, doubt)


def _through(site: Site, visits: Sequence[Visit]) -> list[Visit]:
    """What runs as a file is imported shows in only one visit, and bears on all that use the file."""
    in_file = [visit for visit in visits if site.slip.path in visit.lines]
    through = [visit for visit in in_file if not visit.lines[site.slip.path].isdisjoint(site.statement.proof)]
    return (through if len(through) > 1 else through + in_file)[:MAX_RUNS]


def _notice(comparison: Comparison, control: Comparison, visits: Sequence[Visit]) -> tuple[str, str]:
    """What noticed it, or else why the runs cannot tell. Neither, if they can and it went unnoticed."""
    doubt = "" if visits else "no run without a connector goes through it"
    for visit in visits:
        [result] = comparison.check(visit.case, "witness", (visit.mode,))
        if not (result.findings or result.withheld):
            continue
        [sound] = control.check(visit.case, "witness", (visit.mode,))
        if sound.findings:
            doubt = doubt or "the code differs from itself in a run"
        elif result.findings:
            # A slip that ends a run early also hides the code's own defects, which are then differences too.
            own = {finding.signature for finding, _ in sound.excused}
            new = [finding.signature for finding in result.findings if finding.signature not in own]
            return new[-1] if new else f"the absence of {result.findings[-1].signature}", ""
        elif withheld := result.withheld - sound.withheld:
            doubt = doubt or f"a run was inconclusive: {result.not_checked[min(withheld)]}"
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
