"""The recipes that reached something first. They are the ones worth changing a little."""

from collections.abc import Hashable
from typing import Generic

from hybridcheck.search.space import R


class Corpus(Generic[R]):
    def __init__(self) -> None:
        self.recipes: list[R] = []
        self._marks: set[Hashable] = set()

    def offer(self, recipe: R, marks: frozenset[Hashable]) -> None:
        if not marks <= self._marks:
            self._marks |= marks
            self.recipes.append(recipe)
