"""All that the search knows of what it searches."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar

from hypothesis.strategies import SearchStrategy

R = TypeVar("R")  # a recipe
C = TypeVar("C")  # the case that is built from it
T = TypeVar("T")  # what running that gives


@dataclass(frozen=True)
class Trial(Generic[C, T]):
    case: C
    num_steps: int
    outcome: T
    signatures: Sequence[str]  # of its findings, the nearest to a cause first
    marks: frozenset[Hashable] = frozenset()  # what it reached
    has_hung: bool = False  # whether it waited for a watchdog


class Replayer(ABC, Generic[C, T]):
    @abstractmethod
    def again(self, case: C, like: Trial[C, T]) -> Trial[C, T] | None:
        """Runs it as that trial was run, and counts nothing. None if it cannot run."""

    @abstractmethod
    def simpler(self, case: C) -> Iterator[C]: ...

    def has_time_to_shrink(self) -> bool:
        return True


@dataclass
class Failure(Generic[C, T]):
    signature: str
    first: Trial[C, T]  # as it was found
    best: Trial[C, T]
    replays: tuple[int, int] | None = None  # if it comes and goes: in how many it showed, of how many


class Space(Replayer[C, T], Generic[R, C, T]):
    recipes: SearchStrategy[R]
    openers: Sequence[R] = ()  # run before any is drawn
    mutants_per_round = 15
    shrinks_recipes = True  # whether a simpler recipe makes a simpler case

    @abstractmethod
    def run(self, recipe: R, is_fresh: bool) -> Iterator[Trial[C, T]]:
        """Builds it and runs it in each way, and counts that. It may pass one over."""

    @abstractmethod
    def build(self, recipe: R) -> C: ...

    def mutate(self, random: Random, recipe: R, other: R) -> R:
        """Needed only if trials have marks."""
        raise NotImplementedError

    def admit(self, recipe: R, new_marks: Set[Hashable]) -> float:
        """It was the first to reach those. Returns its weight as a parent of mutants."""
        return 1

    @abstractmethod
    def is_new(self, signature: str) -> bool: ...

    @abstractmethod
    def keep(self, failure: Failure[C, T]) -> None:
        """Saves and reports it."""
