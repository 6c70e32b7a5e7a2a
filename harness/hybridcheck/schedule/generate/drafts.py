"""A draft is a request that means something whatever comes before it: "fork the last but one near a big page's end"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate.choices import Choices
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
class RequestDraft:
    relation: str
    parent: int  # how many requests back
    fork: Length
    total: Length
    max_new_tokens: int
    extras: dict[str, Any]
    wait: int | None  # scheduler steps before anything else happens; None drains
    disruption: tuple[str, int, int | None] | None  # then: what happens, to which request or bit, and another wait


_LENGTHS = [
    Length(reach, grid, offset)
    for reach in range(REACHES + 1)
    for grid in ("page", "big page", "chunk", "pd page", "none")
    for offset in (0, 1, -1)
]
_WAITS = (None, None, None, None, None, 0, 0, 0, 0, 1, 1, 2, 3, 4, 6, 9, 14)
_EXTRAS: tuple[Feature, ...] = ("delay", "delay", "namespace", "lost-page", "failed-copy")


def possible_disruptions(config: Config, features: frozenset[Feature]) -> list[str]:
    disruptions = ["abort", "abort", "device", "device", *(["pause"] * 2 * ("pause" in features))]
    disruptions += ["host"] * bool(config.host_pages)
    disruptions += ["device host", "device host", "storage", "damage"] * config.has_storage
    disruptions += ["lose"] * 2 * (config.has_storage and config.windowed)
    return disruptions


def request_draft(
    choices: Choices, has_drafts: bool, features: frozenset[Feature], disruptions: Sequence[str]
) -> RequestDraft:
    relation = choices.pick("repeat", "repeat", "new", "new", "prefix", "fork", "fork", "extend", "next turn", "graft")
    parent, fork, total = choices.pick(0, 0, 1, 2, 4), choices.pick(*_LENGTHS), choices.pick(*_LENGTHS)
    max_new_tokens, wait = choices.pick(1, 2, 3, 4, 4, 5, 6, 8, 12), choices.pick(*_WAITS)
    disruption = None
    if what := choices.pick(*[None] * len(disruptions), *disruptions):
        is_bit = what in ("damage", "lose")
        number = choices.pick(*range(256)) << 8 | choices.pick(*range(256)) if is_bit else choices.pick(0, 0, 0, 1, 2)
        disruption = (what, number, choices.pick(*_WAITS))
    extras: dict[str, Any] = {"accept": choices.steps()} if has_drafts else {}
    kinds = _EXTRAS if "failed-copy" in features else (*_EXTRAS, "failed-disk")
    match choices.pick(*[None] * 8, *(name for name in kinds if name in features)):
        case "delay":
            extras["delay"] = dict.fromkeys(LINKS, choices.steps())
        case "namespace":
            extras["namespace"] = choices.pick("other", "third")
        case "lost-page":
            extras["fail"] = {"pd": choices.pick(0, 1, 3)}
        case "failed-copy":
            extras["fail"] = {choices.pick(*(link for link in LINKS if link != "pd")): 0}
        case "failed-disk":
            extras["fail"] = {choices.pick("backup", "prefetch"): 0}
    return RequestDraft(relation, parent, fork, total, max_new_tokens, extras, wait, disruption)
