"""Hypothesis strategies for schedules.

A schedule is drawn as drafts and only then turned into steps, so the shrinker can delete any draft and still have a
valid case. The first option of every choice is the plainest.
"""

from itertools import chain
from typing import Any

from hypothesis import strategies as st

from hybridcheck.core.documents import convert
from hybridcheck.execution.target import FEATURES, Feature
from hybridcheck.schedule.case import FORMAT, Action, Case, prompt_length
from hybridcheck.schedule.generate.builder import Builder
from hybridcheck.schedule.generate.choices import draw_choices
from hybridcheck.schedule.generate.configs import draw_config
from hybridcheck.schedule.generate.drafts import possible_disruptions, request_drafts
from hybridcheck_reference.config import FAMILIES, DeepseekV4Config
from hybridcheck_reference.events import Tier

__all__ = ["Builder", "cases", "request_drafts"]

_CONFIG_CHOICES, _REPEAT_CHOICES = draw_choices(24), st.lists(draw_choices(2), max_size=4)


@st.composite
def cases(
    draw: st.DrawFn, family: str, features: frozenset[Feature] = FEATURES, overrides: dict[str, Any] | None = None
) -> Case:
    """Schedules that use only `features`. `overrides` fixes config keys."""
    overrides = overrides or {}
    choices = draw(_CONFIG_CHOICES)
    values = draw_config(choices, family, features) | overrides
    config = convert(values, FAMILIES[family])
    builder = Builder(config, max(80, 10 * config.page_tokens))
    waves = st.lists(
        st.lists(
            request_drafts(config.mtp_step > 0, features, tuple(possible_disruptions(config, features))),
            min_size=1,
            max_size=5,
        ),
        min_size=1,
        max_size=6,
    )
    for draft in chain.from_iterable(draw(waves)):
        builder.add(draft)

    # Damage to what is cached shows only when someone asks for it again.
    earlier = list(builder.submits.values())
    flushes: list[tuple[Tier, ...]] = [(), ("device",), ("device",)] if config.host_pages else [()]
    flushes += [("device", "host")] * config.has_storage
    for repeat in draw(_REPEAT_CHOICES):
        again, tiers = earlier[-1 - repeat.pick(*range(8)) % len(earlier)], repeat.pick(*flushes)
        builder.steps += ["drain"] * (builder.steps[-1] != "drain")
        builder.steps += [Action(evict=tier) for tier in tiers]
        builder.submit(again.prompt, 4, namespace=again.namespace)

    longest = max(prompt_length(submit, builder.submits) + submit.max_new_tokens for submit in builder.submits.values())
    values["device_tokens"] = longest + longest * choices.pick(32, 8, 4, 2, 1, 0) // 4
    values |= choices.pick({}, {"max_req_total_len": longest})
    if isinstance(config, DeepseekV4Config) and (spare_pages := choices.pick(None, None, 12, 5, 2, 0)) is not None:
        values["window_tokens"] = config.sliding_window + (2 + spare_pages) * config.page_size + config.mtp_step
    return Case(format=FORMAT, family=family, config=values | overrides, steps=tuple(builder.steps))
