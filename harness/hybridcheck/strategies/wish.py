"""A wish is a request that means something whatever comes before it: "fork the last but one near a big page's end"."""

from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from hypothesis import strategies as st

from hybridcheck.strategies.dice import Dice, roll
from hybridcheck.target import Feature
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Link

REACHES = 16  # lengths are drawn in this many steps up to the longest prompt, then moved to a boundary
LINKS: tuple[Link, ...] = get_args(Link)


@dataclass(frozen=True)
class Length:
    reach: int
    grid: str
    offset: int


@dataclass(frozen=True)
class Wish:
    relation: str
    parent: int  # how many requests back
    fork: Length
    total: Length
    max_new_tokens: int
    extras: dict[str, Any]
    wait: int | None  # scheduler steps before anything else happens; None drains
    upset: tuple[str, int, int | None] | None  # then: what happens, to which request or bit, and another wait


_LENGTHS = [
    Length(reach, grid, offset)
    for reach in range(REACHES + 1)
    for grid in ("page", "big page", "chunk", "pd page", "none")
    for offset in (0, 1, -1)
]
_WAITS = (None, None, None, None, None, 0, 0, 0, 0, 1, 1, 2, 3, 4, 6, 9, 14)
_EXTRAS: tuple[Feature, ...] = ("delay", "delay", "namespace", "lost-page", "failed-copy")


def possible_upsets(config: Config, features: frozenset[Feature]) -> list[str]:
    upsets = ["abort", "abort", "device", "device", *(["pause"] * 2 * ("pause" in features))]
    upsets += ["host"] * bool(config.host_pages)
    upsets += ["device host", "device host", "storage", "damage"] * config.has_storage
    upsets += ["lose"] * 2 * (config.has_storage and config.windowed)
    return upsets


@cache  # making a strategy costs more than drawing from it
def wishes(has_drafts: bool, features: frozenset[Feature], upsets: tuple[str, ...]) -> st.SearchStrategy[Wish]:
    return roll(20).map(lambda dice: _wish(dice, has_drafts, features, upsets))


def _wish(dice: Dice, has_drafts: bool, features: frozenset[Feature], upsets: tuple[str, ...]) -> Wish:
    relation = dice.pick("repeat", "repeat", "new", "new", "prefix", "fork", "fork", "extend", "next turn", "graft")
    parent, fork, total = dice.pick(0, 0, 1, 2, 4), dice.pick(*_LENGTHS), dice.pick(*_LENGTHS)
    max_new_tokens, wait = dice.pick(1, 2, 3, 4, 4, 5, 6, 8, 12), dice.pick(*_WAITS)
    upset = None
    if what := dice.pick(*[None] * len(upsets), *upsets):
        is_bit = what in ("damage", "lose")
        number = dice.pick(*range(256)) << 8 | dice.pick(*range(256)) if is_bit else dice.pick(0, 0, 0, 1, 2)
        upset = (what, number, dice.pick(*_WAITS))
    extras: dict[str, Any] = {"accept": dice.steps()} if has_drafts else {}
    match dice.pick(*[None] * 8, *(name for name in _EXTRAS if name in features)):
        case "delay":
            extras["delay"] = dict.fromkeys(LINKS, dice.steps())
        case "namespace":
            extras["namespace"] = dice.pick("other", "third")
        case "lost-page":
            extras["fail"] = {"pd": dice.pick(0, 1, 3)}
        case "failed-copy":
            extras["fail"] = {dice.pick(*(link for link in LINKS if link != "pd")): 0}
    return Wish(relation, parent, fork, total, max_new_tokens, extras, wait, upset)
