"""The recipes that reached something first. They are the ones worth changing a little."""

from collections.abc import Callable, Hashable, Set
from random import Random
from typing import Generic

from hybridcheck.search.space import R


class Corpus(Generic[R]):
    def __init__(self, admit: Callable[[R, Set[Hashable]], float]) -> None:
        self.recipes: list[R] = []
        self._admit, self._weights, self._marks = admit, list[float](), set[Hashable]()

    def offer(self, recipe: R, marks: frozenset[Hashable]) -> None:
        if new := marks - self._marks:
            self._marks |= new
            self.recipes.append(recipe)
            self._weights.append(self._admit(recipe, new))

    def parents(self, random: Random) -> list[R]:
        return random.choices(self.recipes, self._weights, k=2)
