"""Generated schedules. Hypothesis draws a recipe, and `Generator.build` turns it into a case.

The first option of every choice is the plainest.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from typing import Any

from hypothesis.strategies import SearchStrategy

from hybridcheck.core.documents import Invalid, convert
from hybridcheck.schedule.case import FORMAT, Case
from hybridcheck.schedule.connectors import drawn_options
from hybridcheck.schedule.features import (
    FIRST_FEATURES,
    WITNESS_FEATURES,
    Feature,
)
from hybridcheck.schedule.generate.builder import Builder
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.configs import least_device_tokens, longest_prompt, roomy_pools, tight_pools
from hybridcheck.schedule.generate.exact_pools import with_exact_pools
from hybridcheck.schedule.generate.lookalikes import LOOKALIKE_BYTES
from hybridcheck.schedule.generate.overrides import draw_around
from hybridcheck.schedule.generate.recipe import CONFIG_BYTES, Recipe, recipes
from hybridcheck.schedule.generate.swarm import draw_swarm
from hybridcheck.schedule.generate.templates import request_template
from hybridcheck.schedule.validation import is_valid
from hybridcheck_reference.config import MAX_TOKENS, Config, ModelName, config_class
from hybridcheck_reference.events import InUse, Tier

FEW_TEMPLATES, MANY_REQUESTS, NUM_ASKED_AGAIN = 10, 20, 3
NUM_RERUNS = 2
STYLE_BYTES = 10  # the last of a recipe's config
PACE_BYTE, CONNECTOR_BYTE = -STYLE_BYTES - 1, -STYLE_BYTES - 2
PACES = ("plain", "plain", "plain", "plain", "slow", "pressed")


def _pace(recipe: Recipe) -> str:
    return Choices(recipe.config[PACE_BYTE:]).pick(*PACES)


def slowed(recipe: Recipe) -> Recipe:
    """The same requests, whose copies now take several steps, so that later requests come while they are under way."""
    config = bytearray(recipe.config)
    config[PACE_BYTE] = (2 * PACES.index("slow") + 1) * 128 // len(PACES)
    return Recipe(bytes(config), recipe.templates, recipe.repeats)


class Generator(ABC):
    recipes: SearchStrategy[Recipe] = recipes()

    @abstractmethod
    def build(self, recipe: Recipe) -> Case: ...

    def openers(self) -> list[Recipe]:
        """For a target so slow that a search may end after a few schedules."""
        return []

    def reruns(self, recipe: Recipe, case: Case, uses: Sequence[InUse]) -> list[Case]:
        """What to play after the recipe's case, given how much of each pool that has used."""
        return []

    def for_model(self, model: ModelName) -> "Generator":
        return self

    def cases(self) -> SearchStrategy[Case]:
        return self.recipes.map(self.build)


@dataclass(frozen=True)
class FamilyGenerator(Generator):
    family: str
    features: frozenset[Feature]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    policy: str | None = None
    # A cache whose policy is not known is required to hit only while it has room, so half of its schedules leave room.
    leaves_room: bool = False
    is_aimed: bool = True  # whether it has `until` steps, and prompts that are edited streams

    def for_model(self, model: ModelName) -> Generator:
        return self if model == "witness" else replace(self, features=self.features - WITNESS_FEATURES)

    def build(self, recipe: Recipe) -> Case:
        """With `overrides` the case may be invalid, as when its requests do not fit in the pool that they fix."""
        kind = config_class(self.family, self.policy)
        features = self.features if self.overrides.get("host_pages", 1) else self.features - {"host"}
        values, choices = draw_around(recipe.config, kind, features, self.overrides)
        values |= drawn_options(self.overrides, recipe.config[CONNECTOR_BYTE])
        try:
            config = convert(keys := kind.spelled(values) | kind.spelled(self.overrides), kind)
        except Invalid:
            return Case(format=FORMAT, family=self.family, config=keys, steps=(), policy=self.policy)
        style = Choices(recipe.config[-STYLE_BYTES:])
        is_roomy, keeps_required_hits = style.pick(True, False) and self.leaves_room, style.pick(True, True, False)
        swarm = draw_swarm(style, config, self.features, is_roomy and keeps_required_hits)
        resumes_all, is_staggered = style.pick(False, True), style.pick(False, False, False, self.is_aimed)
        swarm = replace(swarm, is_aimed=self.is_aimed, is_staggered=is_staggered)
        if self._is_pressed(recipe):
            swarm = replace(swarm, is_busy=True, is_slow="delay" in self.features)
        elif _pace(recipe) == "slow" and {"exact-pools", "delay"} <= self.features:
            swarm = replace(swarm, is_slow=True)
        builder = Builder(config, max(1, self._longest_prompt(config) // (1 + swarm.has_long_outputs)))
        for template in recipe.templates[
            : FEW_TEMPLATES if is_roomy or swarm.has_long_outputs or is_staggered else None
        ]:
            if len(builder.submits) < MANY_REQUESTS:
                builder.add(request_template(Choices(template), swarm))
        values |= dict(self.overrides) | tight_pools(choices, config, max(builder.lengths()))

        # Damage to what is cached shows only when someone asks for it again.
        earlier = list(builder.submits.values())
        flushes: list[tuple[Tier, ...]] = [(), ("device",), ("device",)] if config.host_pages else [()]
        if config.has_storage:
            flushes.append(("device", "host"))
        if resumes_all or is_roomy:
            capacity_tokens = values["device_tokens"] + config.host_pages * config.big_page_tokens
            builder.resume_from_all(builder.not_flushed(), MAX_TOKENS if is_roomy else capacity_tokens)
        builder.continue_sessions()
        for repeat in map(Choices, recipe.repeats):
            builder.ask_again([earlier[-1 - repeat.pick(*range(8)) % len(earlier)]], repeat.pick(*flushes))
        # Each tier in turn must then give its required hits, and at last none may give anything.
        if is_roomy:
            for num_flushed in range(len(config.tiers) + 1):
                builder.ask_again(earlier[-NUM_ASKED_AGAIN:], config.tiers[:num_flushed])
        ending = Choices(recipe.templates[0][-LOOKALIKE_BYTES:])
        if ending.pick(False, False, False, self.is_aimed):
            has_large_ids = ending.pick(False, "large-ids" in self.features)
            builder.send_lookalikes(ending, ending.pick(*flushes), has_large_ids)

        longest = max(lengths := builder.lengths())
        values |= {key: max(values[key], longest) for key in ("device_tokens", "max_req_total_len") if key in values}
        if is_roomy:
            values = {key: value for key, value in values.items() if key != "window_tokens"} | roomy_pools(
                config, lengths
            )
        values["device_tokens"] = max(values["device_tokens"], least_device_tokens(config, self.features, longest))
        values = kind.spelled(values) | kind.spelled(self.overrides)
        return Case(format=FORMAT, family=self.family, config=values, steps=tuple(builder.steps), policy=self.policy)

    def reruns(self, recipe: Recipe, case: Case, uses: Sequence[InUse]) -> list[Case]:
        if not self._is_pressed(recipe):
            return []
        exact = with_exact_pools(case, uses, self.features, self.overrides, Random(recipe.config))
        return [*islice(exact, NUM_RERUNS)]

    def _is_pressed(self, recipe: Recipe) -> bool:
        """Its requests come together and its copies are slow, and it is played again with exact pools."""
        return "exact-pools" in self.features and _pace(recipe) == "pressed"

    def _longest_prompt(self, config: Config) -> int:
        """Where a limit is fixed, half of it is left for outputs and later turns."""
        limits = config.spelled({"device_tokens": config.device_tokens, "max_req_total_len": config.max_request_tokens})
        fixed = config.spelled(self.overrides)
        return min([longest_prompt(config), *(limit // 2 for key, limit in limits.items() if key in fixed)])


def cases(
    family: str, features: frozenset[Feature] = FIRST_FEATURES, overrides: dict[str, Any] | None = None
) -> SearchStrategy[Case]:
    """Schedules that use only `features`. `overrides` fixes config keys."""
    drawn = FamilyGenerator(family, features, overrides or {}, is_aimed=not features <= FIRST_FEATURES).cases()
    if not overrides:
        return drawn
    # A key that suits no schedule is an error now, where Hypothesis would say only that it found no example.
    kind = config_class(family)
    values, _ = draw_around(bytes(CONFIG_BYTES), kind, features, overrides)
    convert(kind.spelled(values) | kind.spelled(overrides), kind)
    return drawn.filter(is_valid)
