"""Hypothesis strategies for schedules.

A schedule is drawn as wishes and only then turned into steps, so the shrinker can delete any wish and still have a
valid case. The first option of every choice is the plainest.
"""

from itertools import chain
from typing import Any

from hypothesis import strategies as st

from hybridcheck.case import FORMAT, Action, Case, prompt_length
from hybridcheck.documents import convert
from hybridcheck.strategies.builder import Builder
from hybridcheck.strategies.configs import draw_config
from hybridcheck.strategies.dice import roll
from hybridcheck.strategies.wish import possible_upsets, wishes
from hybridcheck.target import FEATURES, Feature
from hybridcheck_reference.config import FAMILIES, DeepseekV4Config
from hybridcheck_reference.events import Tier

__all__ = ["Builder", "cases", "wishes"]

_CONFIG_DICE, _ECHO_DICE = roll(24), st.lists(roll(2), max_size=4)


@st.composite
def cases(
    draw: st.DrawFn, family: str, features: frozenset[Feature] = FEATURES, overrides: dict[str, Any] | None = None
) -> Case:
    """Schedules that use only `features`. `overrides` fixes config keys."""
    overrides = overrides or {}
    dice = draw(_CONFIG_DICE)
    values = draw_config(dice, family, features) | overrides
    config = convert(values, FAMILIES[family])
    builder = Builder(config, max(80, 10 * config.page_tokens))
    waves = st.lists(
        st.lists(
            wishes(config.mtp_step > 0, features, tuple(possible_upsets(config, features))), min_size=1, max_size=5
        ),
        min_size=1,
        max_size=6,
    )
    for wish in chain.from_iterable(draw(waves)):
        builder.add(wish)

    # Damage to what is cached shows only when someone asks for it again.
    earlier = list(builder.submits.values())
    flushes: list[tuple[Tier, ...]] = [(), ("device",), ("device",)] if config.host_pages else [()]
    flushes += [("device", "host")] * config.has_storage
    for echo in draw(_ECHO_DICE):
        again, tiers = earlier[-1 - echo.pick(*range(8)) % len(earlier)], echo.pick(*flushes)
        builder.steps += ["drain"] * (builder.steps[-1] != "drain")
        builder.steps += [Action(evict=tier) for tier in tiers]
        builder.submit(again.prompt, 4, namespace=again.namespace)

    longest = max(prompt_length(submit, builder.submits) + submit.max_new_tokens for submit in builder.submits.values())
    values["device_tokens"] = longest + longest * dice.pick(32, 8, 4, 2, 1, 0) // 4
    values |= dice.pick({}, {"max_req_total_len": longest})
    if isinstance(config, DeepseekV4Config) and (spare_pages := dice.pick(None, None, 12, 5, 2, 0)) is not None:
        values["window_tokens"] = config.sliding_window + (2 + spare_pages) * config.page_size + config.mtp_step
    return Case(format=FORMAT, family=family, config=values | overrides, steps=tuple(builder.steps))
