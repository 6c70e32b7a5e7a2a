"""Draws recipes and mutates those that reached something new. Each distinct failure is shrunk and kept once."""

from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import Generic

import hypothesis
from hypothesis.errors import Flaky, NoSuchExample

from hybridcheck.search.corpus import Corpus
from hybridcheck.search.shrink import Shrinker
from hybridcheck.search.space import C, R, Space, T

# Hypothesis brings the sizes down first and then polishes for minutes, where our own shrinker takes seconds.
SHRINK_RUNS = 20
# A search is made of many rounds. Hypothesis spends a tenth of its part of each on tiny examples, all at its start.
FRESH_PER_ROUND = 100
SETTINGS = hypothesis.settings(
    max_examples=FRESH_PER_ROUND,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    suppress_health_check=list(hypothesis.HealthCheck),
)


class _Leave(BaseException):
    """Gets out of Hypothesis, which would take an ordinary exception for a failing example."""


class Loop(Generic[R, C, T]):
    def __init__(self, space: Space[R, C, T], random: Random, show: Callable[[str], None]) -> None:
        self._space, self._random, self._show = space, random, show
        self._corpus: Corpus[R] = Corpus(space.admit)
        self._shrinker: Shrinker[C, T] | None = None  # of the failure in hand

    def explore(self, is_over: Callable[[], bool]) -> None:
        for recipe in self._space.openers:
            if not is_over():
                self.run(recipe)
        while not is_over():
            self._keeping(lambda: self._draw(is_over))
            for _ in range(self._space.mutants_per_round if self._corpus.recipes else 0):
                if not is_over():
                    self.run(self._space.mutate(self._random, *self._corpus.parents(self._random)))

    def run(self, recipe: R) -> None:
        self._keeping(lambda: self._try(recipe, is_fresh=False))

    def _keeping(self, find: Callable[[], object]) -> None:
        """Whatever stops the search or the shrinking, what `find` has found is kept."""
        try:
            find()
            if self._shrinker and not self._shrinker.failure.replays:
                self._show(f"shrinking {self._shrinker.failure.signature}")
                self._shrinker.shrink()
        finally:
            shrinker, self._shrinker = self._shrinker, None
            if shrinker:
                self._space.keep(shrinker.failure)

    def _try(self, recipe: R, is_fresh: bool) -> bool:
        """Whether it has a new failure that is worth Hypothesis's shrinking."""
        for trial in self._space.run(recipe, is_fresh):
            self._corpus.offer(recipe, trial.marks)
            if new := [*filter(self._space.is_new, trial.signatures)]:
                self._shrinker = Shrinker(self._space, trial, new[0])
                # One that does not show again goes first, since the search may never meet it again.
                if len(new) > 1 and not trial.has_hung and (again := self._space.again(trial.case, trial)):
                    self._shrinker.failure.signature = min(new, key=again.signatures.__contains__)
                return self._shrinker.repeats() and self._space.shrinks_recipes and not trial.has_hung
        return False

    def _draw(self, is_over: Callable[[], bool]) -> None:
        """Until the first new failure, whose recipe Hypothesis then shrinks."""
        runs_left = SHRINK_RUNS

        def fails(recipe: R) -> bool:
            nonlocal runs_left
            try:
                if self._shrinker:
                    if not (runs_left and self._space.has_time_to_shrink()):
                        raise _Leave
                    runs_left -= 1
                    return self._shrinker.fails(self._space.build(recipe), may_grow=False)
                if is_over():
                    raise _Leave
                has_failed = self._try(recipe, is_fresh=True)
            except Exception as error:
                raise _Leave from error
            if self._shrinker and not has_failed:
                raise _Leave
            return has_failed

        try:
            with suppress(NoSuchExample, Flaky):
                random = Random(self._random.getrandbits(64))
                hypothesis.find(self._space.recipes, fails, settings=SETTINGS, random=random)
        except _Leave as leave:
            if error := leave.__cause__:
                raise error from error.__cause__
