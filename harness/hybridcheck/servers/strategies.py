"""Generated schedules for a server, aimed at the sizes that it has reported or shown."""

from dataclasses import dataclass

from hybridcheck.schedule.case import FORMAT, Action, Case, Verbatim
from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate import Generator
from hybridcheck.schedule.generate.builder import Builder
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.recipe import CONFIG_BYTES, Recipe, recipes
from hybridcheck.schedule.generate.swarm import Swarm
from hybridcheck.schedule.generate.templates import request_template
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

    @property
    def _openings(self) -> list[str]:
        """The ways to a hit, cheapest first. Half of all schedules begin with one, and so do the smallest."""
        return ["repeat", "branch", "overlap", *(each for each in ("restore", "device") if each in self.disruptions)]

    def openers(self) -> list[Recipe]:
        count = len(self._openings)
        firsts = (-(-index * 256 // (2 * count)) for index in range(count))
        return [Recipe(bytes([first]).ljust(CONFIG_BYTES, b"\0"), (), ()) for first in firsts]

    def build(self, recipe: Recipe) -> Case:
        facts, choices = self.facts, Choices(recipe.config)
        opening = choices.pick(*self._openings, *[None] * len(self._openings))
        page = facts.page_tokens or 1
        page *= -(-LEAST_PAGE_TOKENS // page)
        room = facts.context_tokens // 2  # a prompt may be an earlier one, its output and more
        longest = min(room, max(page * choices.pick(3, 6), choices.pick(320, 320, 700)))
        config = ServerConfig(page_size=min(page, room), chunked_prefill_size=facts.chunk_tokens or 4 * page)
        builder = Builder(config, longest)
        if opening or not recipe.templates:  # an opener has none, and a mutation may take its opening away
            _open(builder, opening or "repeat", longest - choices.pick(1, 0, 2, 13))
        for template in map(Choices, recipe.templates[:MAX_REQUESTS]):
            builder.add(request_template(template, Swarm(self.features, self.disruptions, is_aimed=False)))
        return Case(format=FORMAT, family=config.family.name, steps=tuple(builder.steps))


def _open(builder: Builder, opening: str, length: int) -> None:
    builder.submit(prompt := (("s0", length),), 4)
    builder.steps.append("drain")
    match opening:
        case "branch":
            builder.submit((*prompt, Verbatim(output="r0"), ("s1", 9)), 4)
            builder.steps.append("drain")
            builder.submit((("s0", length * 3 // 4), ("s2", 9)), 4)
            builder.steps.append("drain")
        case "overlap":
            builder.submit((*prompt, ("s1", 9)), 8)
            builder.submit((*prompt, ("s2", 9)), min(length // 2, 48))
            builder.steps += [Action(step=1), Action(abort="r2")]
        case "restore":
            builder.steps.append(Action(save_slot="opening"))
            builder.submit((("s1", 9),), 1)
            builder.steps.append(Action(restore_slot="opening"))
        case "device":
            builder.steps.append(Action(evict="device"))
    builder.submit(prompt, 4)
    builder.steps.append("drain")
