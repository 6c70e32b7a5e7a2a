"""A config that is drawn around the keys that `--set` fixes.

The keys of one draw suit each other, in ways that only the engine could list. So rather than put a fixed key into any
draw, this looks for one that has that key already: with its value if possible, and otherwise at least switched on.
"""

from collections.abc import Mapping
from random import Random
from typing import Any

import msgspec

from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.configs import draw_config
from hybridcheck_reference.config import Config

MAX_DRAWS = 64
OWN_TIER_FEATURES: frozenset[Feature] = frozenset({"secondary-tier", "store-triggers"})  # which a connector ignores


def draw_around(
    source: bytes, kind: type[Config], features: frozenset[Feature], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], Choices]:
    """The drawn keys, and the choices that are left. With no overrides they are those of `source` itself."""
    overrides = {key: value for key, value in overrides.items() if key != "engine_options"}  # which no draw has
    if not overrides:
        return draw_config(choices := Choices(source), kind, features), choices
    if connector_of(overrides):
        features -= OWN_TIER_FEATURES
    fixed, random, draws = kind.spelled(overrides), Random(source), []
    defaults = {field.encode_name: field.default for field in msgspec.structs.fields(kind)}
    for _ in range(MAX_DRAWS):
        values = draw_config(choices := Choices(source), kind, features)
        drawn = defaults | kind.spelled(values)
        num_alike = sum((drawn.get(key) == defaults.get(key)) == (fixed[key] == defaults.get(key)) for key in fixed)
        num_equal = sum(drawn.get(key) == value for key, value in fixed.items())
        fit = (_is_valid(kind.spelled(values) | fixed, kind), num_alike, num_equal)
        if fit == (True, len(fixed), len(fixed)):
            return values, choices
        draws.append((fit, values, choices))
        source = random.randbytes(len(source))
    _, values, choices = max(draws, key=lambda draw: draw[0])
    return values, choices


def _is_valid(keys: dict[str, Any], kind: type[Config]) -> bool:
    try:
        msgspec.convert(keys, kind)
    except msgspec.ValidationError:
        return False
    return True
