"""Generated schedules for a server, aimed at the sizes that it has reported or shown."""

from dataclasses import dataclass

from hybridcheck.schedule.case import FORMAT, Case
from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate import Generator
from hybridcheck.schedule.generate.builder import Builder
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.drafts import request_draft
from hybridcheck.schedule.generate.recipe import Recipe, recipes
from hybridcheck.servers.apis.base import Facts
from hybridcheck_reference.config import ServerConfig

LEAST_PAGE_TOKENS = 32  # finer grids than this are no boundary worth aiming at
MAX_REQUESTS = 12


@dataclass(frozen=True)
class ServerGenerator(Generator):
    facts: Facts
    disruptions: tuple[str, ...]
    features: frozenset[Feature]
    recipes = recipes(3, MAX_REQUESTS)

    def build(self, recipe: Recipe) -> Case:
        facts, choices = self.facts, Choices(recipe.config)
        page = facts.page_tokens or 1
        page *= -(-LEAST_PAGE_TOKENS // page)
        room = facts.context_tokens // 2  # a prompt may be an earlier one, its output and more
        longest = min(room, max(page * choices.pick(3, 6), choices.pick(320, 320, 700)))
        config = ServerConfig(page_size=min(page, room), chunked_prefill_size=facts.chunk_tokens or 4 * page)
        builder = Builder(config, longest)
        for draft in map(Choices, recipe.drafts[:MAX_REQUESTS]):
            builder.add(request_draft(draft, False, self.features, self.disruptions))
        return Case(format=FORMAT, family=config.family.name, steps=tuple(builder.steps))
