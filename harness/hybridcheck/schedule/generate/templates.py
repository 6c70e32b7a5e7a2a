"""A template describes a request whatever comes before it: "fork the last but one near a big page's end"."""

from dataclasses import dataclass
from typing import Any

from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.swarm import Swarm
from hybridcheck_reference.events import Link

REACHES = 16  # lengths are drawn in this many steps up to the longest prompt, then moved to a boundary
LINKS: tuple[Link, ...] = ("offload", "backup", "prefetch", "pd")
# Namespaces, adapters and media share these names, since a key that forgets which is which must be found too.
NAMES = ("x", "y")
STAGGERED_TOKENS = 4  # more of output, so that a request outlasts the prefill of the next
Wait = int | None  # scheduler steps before anything else happens; None drains


@dataclass(frozen=True)
class Length:
    reach: int
    grid: str
    offset: int


@dataclass(frozen=True)
class Disruption:
    what: str
    number: int  # which request, counted back, or which bit or how many tokens
    wait: Wait  # after it


@dataclass(frozen=True)
class MediaTemplate:
    edit: str  # "add", or "rename" or "split", which add an item too where there is none
    name: str
    start: Length
    length: int


@dataclass(frozen=True)
class RequestTemplate:
    relation: str
    parent: int  # how many requests back
    fork: Length
    total: Length
    output: int | Length  # a Length ends it `reach` pages after the first boundary that follows its prompt
    beyond_stop: int | None  # tokens that it asks for and will not get
    keys: dict[str, str]  # those that it does not take from its parent
    media: MediaTemplate | None
    is_turn: bool  # of a session
    num_emptied: int  # of the nearer tiers, before it comes, so that it has something to load
    is_split: bool  # another request then brings its beginning back, as a shared system prompt would be
    extras: dict[str, Any]
    wait: Wait
    aim: tuple[str, int] | None  # a moment of its life and steps after that, in place of the wait
    disruptions: tuple[Disruption, ...]


_LENGTHS = [
    Length(reach, grid, offset)
    for reach in range(REACHES + 1)
    for grid in ("page", "big page", "chunk", "pd page", "none")
    for offset in (0, 1, -1)
]
# The last output token is never computed, so it takes one more to fill a page.
_OUTPUTS = [
    Length(pages, grid, offset) for pages in (0, 1, 2) for grid in ("page", "big page") for offset in (1, 0, 2, 3)
]
_SHORT_OUTPUTS = [*(count for count in (1, 2, 2, 3, 4, 5) for _ in range(8)), *_OUTPUTS[:3]]
_WAITS = (None, None, None, None, None, 0, 0, 0, 0, 1, 1, 2, 3, 4, 6, 9, 14)
_BUSY_WAITS = (0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 4, None)
_SLOW_WAITS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, None)  # as long as one or two slow copies take
_AIMS = [(moment, late) for moment in ("first chunk", "prefill end", "last step") for late in (0, 0, 0, 1)]
# How many tiers must lack a prompt if that link or disruption is to touch its hit.
TIERS_BEFORE = {"load": 1, "host": 1, "prefetch": 2, "storage": 2, "damage": 2, "lose": 2}
# What shows that a disruption left something behind: its prompt again, a fork inside it, or a rival for its memory.
FOLLOW_UPS = ("resend", "fork", "crowd")


def request_template(choices: Choices, swarm: Swarm) -> RequestTemplate:
    relation = choices.pick("repeat", "repeat", "new", "new", "prefix", "fork", "fork", "extend", "next turn", "graft")
    parent, fork, total = choices.pick(0, 0, 1, 2, 4), choices.pick(*_LENGTHS), choices.pick(*_LENGTHS)
    short, long = choices.pick(*_SHORT_OUTPUTS), choices.pick(1, 3, 4, 5, 6, 6, 8, 12, *_OUTPUTS)
    waits: tuple[Wait, ...] = _WAITS
    if swarm.is_busy or swarm.is_staggered:
        waits = _BUSY_WAITS
    elif swarm.is_slow:
        waits = _SLOW_WAITS
    wait, aim = choices.pick(*waits), choices.pick(*[None] * (len(_AIMS) // 2), *_AIMS)
    keys = {key: name for key in ("namespace", "lora") if (name := swarm.draws(choices, key, *NAMES, "")) is not None}
    edit = swarm.draws(choices, "media", "rename", "rename", "split", "add")
    item = choices.pick(*NAMES), choices.pick(*_LENGTHS), choices.pick(1, 2, 3, 4, 5, 8, 9, 17)
    beyond_stop, is_turn = swarm.draws(choices, "stop", 1, 2, 4, 0), swarm.draws(choices, "sessions", True)
    extras = _extras(choices, swarm)
    disruptions = _disruptions(choices, swarm, waits)
    first = next((each.what for each in disruptions), "")
    output: Any = long if swarm.has_long_outputs or first in ("rewind", "close") else short
    if swarm.is_staggered and isinstance(output := long, int):
        output += STAGGERED_TOKENS
    is_turn = is_turn or (first == "close" and "sessions" in swarm.extras)
    # Nothing can happen to a copy that ends at once, or to one that never starts.
    if (slowness := choices.pick(0, 3, 6)) and (swarm.is_slow or (disruptions and "delay" in swarm.extras)):
        extras["delay"] = dict.fromkeys(LINKS, (slowness,))
    if swarm.has_router and (held := swarm.draws(choices, "slow-router", None, None, 1, 3, 40)):
        extras["delay"] = extras.get("delay", {}) | {"route": (held,)}
    if swarm.is_slow:  # so that there is something to load
        unasked = choices.pick(0, 0, 0, 1)
    else:
        unasked = choices.pick(*[0] * 14, 1, 2) * ("device" in swarm.disruptions)
    num_emptied = max(unasked, *(TIERS_BEFORE.get(link, 0) for link in extras.get("fail", ())), 0)
    if choices.pick(False, True) and (depth := TIERS_BEFORE.get(first)):
        num_emptied, wait, aim = depth, 0, None  # so that it comes between the lookup and the read
    media = MediaTemplate(edit, *item) if edit else None
    aim = aim if swarm.is_aimed and disruptions else None
    if swarm.is_staggered and not (aim or num_emptied):
        aim = "prefill end", wait or 0
    return RequestTemplate(
        relation,
        parent,
        fork,
        total,
        output,
        beyond_stop,
        keys,
        media,
        bool(is_turn),
        num_emptied,
        swarm.is_aimed and total.offset != 0 and fork.reach % 2 == 0,  # a third of them
        extras,
        wait,
        aim,
        disruptions,
    )


def _extras(choices: Choices, swarm: Swarm) -> dict[str, Any]:
    extras: dict[str, Any] = {"accept": choices.steps()} if swarm.has_drafts else {}
    if swarm.draws(choices, "delay", True):
        extras["delay"] = dict.fromkeys(LINKS, choices.steps())
    if priority := swarm.draws(choices, "priority", 1, -1, 2):
        extras["priority"] = priority
    failures = [
        swarm.draws(choices, "failed-load", {"load": 0}),
        swarm.draws(choices, "lost-page", {"pd": 0}, {"pd": 1}, {"pd": 3}, None),
        swarm.draws(choices, "failed-disk", {"prefetch": 0}, {"backup": 0}, None),
        swarm.draws(choices, "failed-copy", {"offload": 0}, None),
    ]
    if fail := {link: ordinal for each in filter(None, failures) for link, ordinal in each.items()}:
        extras["fail"] = fail
    return extras


def _disruptions(choices: Choices, swarm: Swarm, waits: tuple[Wait, ...]) -> tuple[Disruption, ...]:
    count = choices.pick(0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 2, 3, 3)
    drawn: list[Disruption] = []
    for left in reversed(range(count if swarm.is_aimed else min(count, 1))):
        follow_ups: tuple[str, ...] = ()
        if drawn:
            follow_ups = FOLLOW_UPS * (1 + len(swarm.disruptions) // 2)
        elif swarm.is_aimed:
            follow_ups = ("fork",)
        if not (kinds := (*swarm.disruptions, *follow_ups)):
            break
        what, number = choices.pick(*kinds), choices.pick(*range(256)) << 8 | choices.pick(*range(256))
        drawn.append(Disruption(what, number, choices.pick(*((0, 0, 0, 1, 1, 2) if left else waits))))
    return tuple(drawn)
