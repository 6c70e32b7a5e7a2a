"""Generated schedules. Hypothesis draws a recipe, and `Generator.build` turns it into a case.

The first option of every choice is the plainest.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hypothesis.strategies import SearchStrategy

from hybridcheck.core.documents import convert
from hybridcheck.schedule.case import FORMAT, Case, prompt_length
from hybridcheck.schedule.features import FEATURES, Feature, draft_room_tokens
from hybridcheck.schedule.generate.builder import Builder
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.configs import draw_config, roomy_pools, tight_pools
from hybridcheck.schedule.generate.drafts import possible_disruptions, request_draft
from hybridcheck.schedule.generate.recipe import Recipe, recipes
from hybridcheck_reference.config import config_class
from hybridcheck_reference.events import Tier

ROOMY_DRAFTS, NUM_ASKED_AGAIN = 10, 3


class Generator(ABC):
    recipes: SearchStrategy[Recipe] = recipes()

    @abstractmethod
    def build(self, recipe: Recipe) -> Case: ...

    def openers(self) -> list[Recipe]:
        """For a target so slow that a search may end after a few schedules."""
        return []

    def cases(self) -> SearchStrategy[Case]:
        return self.recipes.map(self.build)


@dataclass(frozen=True)
class FamilyGenerator(Generator):
    family: str
    features: frozenset[Feature]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    policy: str | None = None
    # A cache whose policy is not known owes hits only while it has room, so half of its schedules leave room.
    leaves_room: bool = False

    def build(self, recipe: Recipe) -> Case:
        kind, choices = config_class(self.family, self.policy), Choices(recipe.config)
        features = self.features if self.overrides.get("host_pages", 1) else self.features - {"host"}
        values = draw_config(choices, kind, features) | dict(self.overrides)
        config = convert(values, kind)
        builder = Builder(config, max(80, 10 * config.page_tokens))
        disruptions = possible_disruptions(config, self.features)
        room = Choices(recipe.config[-2:])
        is_roomy = self.leaves_room and room.pick(True, False)
        if is_roomy and room.pick(True, True, False):  # a flush or damage would cancel what is owed
            disruptions = [each for each in disruptions if each in ("abort", "pause")]
        for draft in recipe.drafts[: ROOMY_DRAFTS if is_roomy else None]:
            builder.add(request_draft(Choices(draft), config.mtp_step > 0, self.features, disruptions))

        # Damage to what is cached shows only when someone asks for it again.
        earlier = list(builder.submits.values())
        flushes: list[tuple[Tier, ...]] = [(), ("device",), ("device",)] if config.host_pages else [()]
        flushes += [("device", "host")] * config.has_storage
        for repeat in map(Choices, recipe.repeats):
            builder.ask_again([earlier[-1 - repeat.pick(*range(8)) % len(earlier)]], repeat.pick(*flushes))
        # Each tier in turn must then give what it owes, and at last none may give anything.
        for num_flushed in range(len(config.tiers) + 1) if is_roomy else ():
            builder.ask_again(earlier[-NUM_ASKED_AGAIN:], config.tiers[:num_flushed])

        submits = builder.submits
        lengths = [prompt_length(submit, submits) + submit.max_new_tokens for submit in submits.values()]
        values |= roomy_pools(config, lengths) if is_roomy else tight_pools(choices, config, max(lengths))
        if "tight-drafts" not in self.features:
            values["device_tokens"] = max(values["device_tokens"], max(lengths) + draft_room_tokens(config))
        values |= self.overrides
        return Case(format=FORMAT, family=self.family, config=values, steps=tuple(builder.steps), policy=self.policy)


def cases(
    family: str, features: frozenset[Feature] = FEATURES, overrides: dict[str, Any] | None = None
) -> SearchStrategy[Case]:
    """Schedules that use only `features`. `overrides` fixes config keys."""
    return FamilyGenerator(family, features, overrides or {}).cases()
