"""Which kinds of event a schedule has. Many hide each other's bugs, as a flush hides damage, so some go without."""

from dataclasses import dataclass
from typing import TypeVar

from hybridcheck.schedule.features import Feature
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck_reference.config import Config

T = TypeVar("T")

# What a request may ask for, and what may be done to it. Each is drawn only for a target with the feature of that name.
EXTRAS: tuple[Feature, ...] = (
    "delay", "namespace", "lora", "media", "stop", "priority", "sessions",
    "lost-page", "failed-copy", "failed-disk", "failed-load", "slow-router",
)  # fmt: skip
DISRUPTIONS: tuple[Feature, ...] = ("pause", "pause", "rewind", "flush")
KEEP_REQUIRED_HITS = ("abort", "pause", "rewind", "close")


@dataclass(frozen=True)
class Swarm:
    extras: frozenset[Feature]
    disruptions: tuple[str, ...]  # each as often as it should be drawn
    has_drafts: bool = False
    is_focused: bool = False  # the few kinds that it has come often
    is_busy: bool = False  # requests seldom wait for the earlier ones
    is_slow: bool = False  # most copies take several steps
    has_long_outputs: bool = False  # outputs are long enough to cross boundaries
    is_staggered: bool = False  # a request comes as the one before begins to decode, as in a loaded server
    is_aimed: bool = True  # disruptions come in runs, timed by the scheduler's steps
    has_router: bool = False  # that can hold a request, whether or not it does in this schedule

    def draws(self, choices: Choices, extra: Feature, *options: T) -> T | None:
        """Takes one byte whatever the answer, so that switching a kind off changes nothing else."""
        picked = choices.pick(*[None] * len(options) * (2 if self.is_focused else 9), *options)
        return picked if extra in self.extras else None


def draw_swarm(choices: Choices, config: Config, features: frozenset[Feature], keeps_required_hits: bool) -> Swarm:
    extras = [each for each in EXTRAS if each in features]
    disruptions = ["abort", "abort", "abort", "device", "device", *(each for each in DISRUPTIONS if each in features)]
    if "sessions" in features:
        disruptions.append("close")
    if config.host_pages:
        disruptions.append("host")
    if config.has_storage:
        disruptions += ["device host", "device host", "storage", "damage"]
    if config.has_storage and config.windowed:
        disruptions += ["lose", "lose"]
    is_focused, is_busy, has_long_outputs = (
        choices.pick(*[False] * odds, True) for odds in (1, 2, 1 if config.mtp_step else 3)
    )
    bits = int.from_bytes(bytes(choices.pick(*range(256)) for _ in range(3)))
    off = {
        kind
        for index, kind in enumerate(dict.fromkeys([*extras, *disruptions]))
        if is_focused and not bits >> index & 1
    }
    off |= {each for each in disruptions if keeps_required_hits and each not in KEEP_REQUIRED_HITS}
    left = tuple(each for each in disruptions if each not in off)
    kinds = frozenset(each for each in extras if each not in off)
    has_router = "slow-router" in features
    return Swarm(
        kinds, left, config.mtp_step > 0, is_focused, is_busy, has_long_outputs=has_long_outputs, has_router=has_router
    )
