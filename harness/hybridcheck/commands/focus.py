"""`check`: more schedules like those few that went through the rarest branches of a change, or came nearest to them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

from hybridcheck.changes.change import Change
from hybridcheck.changes.marks import Mark
from hybridcheck.changes.needs import Need, Side
from hybridcheck.commands.fuzz import Schedules, Search
from hybridcheck.schedule.case import Mode
from hybridcheck.schedule.generate import slowed
from hybridcheck.schedule.generate.recipe import Recipe, mutate
from hybridcheck.search.loop import Loop
from hybridcheck.subjects.base import Selection, Subject
from hybridcheck.subjects.reach import Reach, Visit
from hybridcheck.subjects.results import Report

NUM_FOCUSES = 6
FOCUS_SCHEDULES = 12  # for each
CONFIG_CHANCE = 0.6  # twice the usual, since a bug in a branch often shows at only some sizes
SLOW_CHANCE = 0.5  # since many bugs show only while a copy still holds what they touch
RARE_SHARE = 0.4  # of the generated runs. A branch that more of them take has had its search
TRIES_PER_SCHEDULE = 10  # since under `--set` not every mutation is a valid case
Goal = frozenset[tuple[Side, Mark]]  # a run reaches it with any one of these


@dataclass(frozen=True)
class Focus:
    family: str
    mode: Mode
    goal: Goal
    visits: tuple[Visit, ...]  # that have reached it


def focuses_of(reach: Reach) -> list[Focus]:
    """The rarest goal first. Each gets one family and mode before any gets a second."""
    assert reach.change
    visits = [visit for visit in reach.visits if visit.recipe]
    reached = {mark for visit in visits for mark in visit.marks}
    goals: dict[tuple[int, ...], Goal] = {}  # by the runs that reach each, since most lines are reached together
    for need in reach.change.needs:
        if need.is_required and (goal := _goal_for(need, reach.change, reached)):
            runs = tuple(index for index, visit in enumerate(visits) if not goal.isdisjoint(visit.marks))
            if len(runs) <= RARE_SHARE * len(visits):
                goals.setdefault(runs, goal)
    by_goal = [cycle(_focuses(goals[runs], [visits[index] for index in runs])) for runs in sorted(goals, key=len)]
    return [next(each) for each in islice(cycle(by_goal), NUM_FOCUSES)]


def search_near(subject: Subject, focus: Focus, search: Search, selection: Selection, report: Report) -> None:
    """A mutation that reaches the goal too is mutated in its turn."""
    assert report.reach and search.num_schedules
    random, near, visits = Random(search.seed), [*focus.visits], report.reach.visits
    with report.until_stopped():
        space = Schedules(subject, focus.family, search, replace(selection, mode=focus.mode), report)
        space.deadline_seconds = search.budget_seconds
        loop = Loop(space, random, selection.on_progress)
        for _ in range(TRIES_PER_SCHEDULE * search.num_schedules):
            if space.is_over():
                break
            num_visits = len(visits)
            loop.run(_variation(near, random))
            near += [each for each in visits[num_visits:] if each.recipe and not focus.goal.isdisjoint(each.marks)][:1]


def _variation(visits: list[Visit], random: Random) -> Recipe:
    is_slow = random.random() < SLOW_CHANCE
    if is_slow:  # which changes most where there are most copies
        most = max(len(visit.case.settings().tiers) for visit in visits)
        visits = [visit for visit in visits if len(visit.case.settings().tiers) == most]
    parent, other = random.choices([visit.recipe for visit in visits if visit.recipe], k=2)
    if is_slow:
        return slowed(mutate(random, parent, other))
    return mutate(random, parent, other, CONFIG_CHANCE)


def _goal_for(need: Need, change: Change, reached: set[tuple[Side, Mark]]) -> Goal:
    """For a branch that no generated run took, the last statement before it that one did."""
    if goal := frozenset((need.side, proof) for proof in need.proofs) & reached:
        return goal
    for function in change.functions:
        if (need.side, need.path) == ("tree", function.path) and need.line in function.lines:
            before = [mark for mark in function.marks if mark.position[0] <= need.line and ("tree", mark) in reached]
            return frozenset(("tree", mark) for mark in sorted(before, key=lambda mark: mark.position)[-1:])
    return frozenset()


def _focuses(goal: Goal, visits: list[Visit]) -> Iterator[Focus]:
    """First where most runs have reached it."""
    groups: dict[tuple[str, Mode], list[Visit]] = {}
    for visit in visits:
        groups.setdefault((visit.case.family, visit.mode), []).append(visit)
    for (family, mode), own in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield Focus(family, mode, goal, tuple(own))
