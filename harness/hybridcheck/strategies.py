"""Hypothesis strategies for schedules.

A schedule is drawn as wishes that mean something whatever comes before them ("fork the second-last request near a
big-page boundary"), and only then turned into steps. So the shrinker can delete any wish and still have a valid case.
The first option of every choice is the plainest.
"""

from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, TypeVar, get_args

from hypothesis import strategies as st

from hybridcheck.case import FORMAT, Action, Case, Segment, Step, Submit, Verbatim, prompt_length, segment_length
from hybridcheck.documents import convert
from hybridcheck.target import FEATURES, Feature
from hybridcheck_reference.config import FAMILIES, Config, DeepseekV4Config, HostLayout, SGLangConfig
from hybridcheck_reference.events import Link, StoredComponent, Tier

T = TypeVar("T")

REACHES = 16  # lengths are drawn in this many steps up to the longest prompt, then moved to a boundary
LINKS: tuple[Link, ...] = get_args(Link)
COMPONENTS: tuple[StoredComponent, ...] = get_args(StoredComponent)


class Dice:
    """Many choices from one draw of bytes, since a draw costs more than a forward pass. A smaller byte is plainer."""

    def __init__(self, faces: bytes) -> None:
        self._faces = iter(faces)

    def pick(self, *options: T) -> T:
        return options[next(self._faces) * len(options) >> 8]

    def steps(self) -> tuple[int, ...]:
        return tuple(self.pick(0, 1, 2, 5) for _ in range(self.pick(1, 2, 3)))


def _dice(count: int) -> st.SearchStrategy[Dice]:
    return st.binary(min_size=count, max_size=count).map(Dice)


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


_CONFIG_DICE, _ECHO_DICE = _dice(24), st.lists(_dice(2), max_size=4)
_LENGTHS = [
    Length(reach, grid, offset)
    for reach in range(REACHES + 1)
    for grid in ("page", "big page", "chunk", "pd page", "none")
    for offset in (0, 1, -1)
]
_WAITS = (None, None, None, None, None, 0, 0, 0, 0, 1, 1, 2, 3, 4, 6, 9, 14)
_EXTRAS: tuple[Feature, ...] = ("delay", "delay", "namespace", "lost-page", "failed-copy")


def _config(dice: Dice, family: str, features: frozenset[Feature]) -> dict[str, Any]:
    """Everything but capacity, which follows from the requests. Some have real sizes and upstream's thresholds."""
    host_pages = dice.pick(0, 32, 32, 8, 4, 2) if "host" in features else 0
    if FAMILIES[family].windowed and "tiny-host-pages" not in features and dice.pick(False, True):
        host_pages = 0  # or nearly every schedule would have the real geometry
    has_storage = bool(host_pages) and "storage" in features and dice.pick(False, True)
    if issubclass(FAMILIES[family], SGLangConfig):
        scale, config = _sglang_keys(dice, family, bool(host_pages), has_storage, features)
    else:
        scale, config = _lightllm_keys(dice, family, bool(host_pages), has_storage, features)
    config["chunked_prefill_size"] = dice.pick(64, 64, 48, 32, 24, 16, 13, 7) * scale
    config["pd_kv_page_size"] = dice.pick(64, 32, 16, 11) * scale
    config |= dice.pick({}, {}, {}, {"running_max_req_size": 3}, {"batch_max_tokens": config["chunked_prefill_size"]})
    if host_pages:
        config["host_pages"] = host_pages
    if "mtp" in features and (mtp_step := dice.pick(0, 0, 0, 0, 1, 2, 3)):
        config["mtp_step"] = mtp_step
    return config


def _lightllm_keys(
    dice: Dice, family: str, has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "thresholds" not in features  # then tiny pages would never be loaded
    scale = dice.pick(*((8, 8, 16, 32, 64) if is_pinned else (*[1] * 30, 32, 64)))
    page = dice.pick(4, 2, 3, 5, 8) * scale
    config: dict[str, Any] = {}
    if FAMILIES[family].recurrent:
        config["linear_att_hash_page_size"] = page
        config["linear_att_page_block_num"] = dice.pick(4, 2, 3, 4, 8, 8, 1, 64)
        config["linear_att_cache_size"] = dice.pick(16, 4, 2, 1, 1, 0)
        config |= dice.pick(*[{}] * 5, {"linear_att_ssm_data_type": "bfloat16"})
        if has_host:
            config |= dice.pick(*[{}] * 7, {"disable_linear_att_small_page_cpu_cache": True})
    else:
        config["page_size"] = page
    if has_host and scale == 1:
        config["cpu_cache_min_load_tokens"] = dice.pick(1, 1, page + 1)
        config["cpu_cache_min_prompt_tokens"] = dice.pick(0, 0, 4 * page)
    if has_storage:
        config |= {"enable_disk_cache": True, "disk_cache_prompt_limit_length": dice.pick(0, 0, 4 * page)}
    return scale, config


def _sglang_keys(
    dice: Dice, family: str, has_host: bool, has_storage: bool, features: frozenset[Feature]
) -> tuple[int, dict[str, Any]]:
    is_pinned = has_host and "tiny-host-pages" not in features
    config: dict[str, Any] = {}
    scale, page = 32, 256
    if not FAMILIES[family].windowed:
        scale, page = dice.pick(*[(1, page) for page in (8, 4, 8, 5, 12, 3, 6, 2, 1)] * 3, (8, 64))
        config["page_size"] = page
        if has_host:
            config["hicache_mem_layout"] = dice.pick(*get_args(HostLayout))
    elif not is_pinned and dice.pick(*[True] * 24, False):
        page, *ratios = dice.pick((8, 2, 8), (4, 2, 4), (8, 2, 4), (8, 4, 8), (6, 2, 3), (12, 3, 6), (16, 4, 16))
        window = dice.pick(page // 2, page // 2, page, 2, page - 1, page + 1, 2 * page + 3)
        scale, config = 1, {"page_size": page, "sliding_window": window, "compress_ratios": ratios}
    if "anchors" in features:
        config |= dice.pick({}, {}, {"anchored_walk": "always"}, {"anchored_walk": "never"})
    if has_host:
        config |= dice.pick({}, {}, *({"hicache_write_policy": p} for p in ("write_back", "write_through_selective")))
    if has_storage:
        config["hicache_storage_backend"] = "file"
        config["hicache_storage_prefetch_policy"] = dice.pick("wait_complete", "timeout", "best_effort")
        config["prefetch_threshold"] = dice.pick(page, page, 2 * page + 1)
    return scale, config


def _upsets(config: Config, features: frozenset[Feature]) -> list[str]:
    upsets = ["abort", "abort", "device", "device", *(["pause"] * 2 * ("pause" in features))]
    upsets += ["host"] * bool(config.host_pages)
    upsets += ["device host", "device host", "storage", "damage"] * config.has_storage
    upsets += ["lose"] * 2 * (config.has_storage and config.windowed)
    return upsets


@cache  # making a strategy costs more than drawing from it
def wishes(has_drafts: bool, features: frozenset[Feature], upsets: tuple[str, ...]) -> st.SearchStrategy[Wish]:
    return _dice(20).map(lambda dice: _wish(dice, has_drafts, features, upsets))


def _wish(dice: Dice, has_drafts: bool, features: frozenset[Feature], upsets: tuple[str, ...]) -> Wish:
    relation = dice.pick("repeat", "repeat", "new", "new", "prefix", "fork", "fork", "extend", "next turn")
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


class Builder:
    def __init__(self, config: Config, longest_prompt: int) -> None:
        self.config = config
        self.steps: list[Step] = []
        self.submits: dict[str, Submit] = {}
        self.longest_prompt = longest_prompt
        self._saved: list[Submit] = []  # the last request before each save of a slot
        self._restored: Submit | None = None  # which is then the newest in the cache

    def add(self, wish: Wish) -> None:
        self.submit(self._prompt(wish), wish.max_new_tokens, **wish.extras)
        if wish.upset is None:
            self._wait(wish.wait)
            return
        what, number, wait = wish.upset
        if what in ("abort", "pause"):
            self._wait(1 if wish.wait is None else wish.wait)  # a drain would leave nothing to upset
            victim = self.recent(number).id
            self.steps.append(Action(abort=victim) if what == "abort" else Action(pause=victim))
        elif what == "restore" and self._saved:
            index = (-1 - number) % len(self._saved)
            self.steps.append(Action(restore_slot=f"slot {index}"))
            self._restored = self._saved[index]
        elif what in ("save", "restore"):
            self.steps.append(Action(save_slot=f"slot {len(self._saved)}"))
            self._saved.append(self.recent(0))
        else:
            self._wait(wish.wait)
            tiers: list[Tier] = [tier for tier in get_args(Tier) if tier in what]
            if what in ("damage", "lose"):
                component = COMPONENTS[number % len(COMPONENTS)]
                self.steps.append(Action(damage_storage=number) if what == "damage" else Action(lose_storage=component))
                tiers = ["device", "host"]
            self.steps += [Action(evict=tier) for tier in tiers]
        self._wait(wait)

    def submit(self, prompt: tuple[Segment, ...], max_new_tokens: int, **extras: Any) -> None:
        submit = Submit(id=f"r{len(self.submits)}", prompt=prompt, max_new_tokens=max_new_tokens, **extras)
        self.submits[submit.id] = submit
        self.steps.append(Action(submit=submit))

    def recent(self, back: int) -> Submit:
        return list(self.submits.values())[-1 - back % len(self.submits)]

    def _wait(self, num_steps: int | None) -> None:
        if num_steps:
            self.steps.append(Action(step=num_steps))
        elif num_steps is None and self.steps[-1] != "drain":
            self.steps.append("drain")

    def _prompt(self, wish: Wish) -> tuple[Segment, ...]:
        stream, total = f"s{len(self.submits)}", self._tokens(wish.total, self.longest_prompt)
        if wish.relation == "new" or not self.submits:
            return ((stream, total),)
        parent, self._restored = self._restored or self.recent(wish.parent), None
        length = prompt_length(parent, self.submits)
        if wish.relation == "repeat":
            return parent.prompt
        if wish.relation in ("prefix", "fork"):
            head = self._cut(parent.prompt, self._tokens(wish.fork, length))
        else:
            head = parent.prompt + (Verbatim(output=parent.id),) * (wish.relation == "next turn")
        if wish.relation == "prefix":
            return head
        return (*head, (stream, max(1, total - sum(segment_length(segment, self.submits) for segment in head))))

    def _tokens(self, length: Length, limit: int) -> int:
        config = self.config
        grids = {"page": config.page_tokens, "big page": config.big_page_tokens, "chunk": config.chunked_prefill_size}
        if isinstance(config, DeepseekV4Config):  # it has no big pages, and other boundaries instead
            grids["big page"] = (*config.compress_ratios, config.sliding_window)[length.reach % 3]
        grid = (grids | {"pd page": config.pd_page_tokens, "none": 1})[length.grid]
        grid = grid if grid <= limit else config.page_tokens
        count = round(limit * length.reach / REACHES / grid)
        # The first few boundaries are where special cases live, and even steps would pass over them.
        return max(1, (min(count, length.reach) if length.reach < 4 else count) * grid + length.offset)

    def _cut(self, prompt: tuple[Segment, ...], num_tokens: int) -> tuple[Segment, ...]:
        head: list[Segment] = []
        for segment in prompt:
            if num_tokens > 0:
                head.append((segment[0], min(segment[1], num_tokens)) if isinstance(segment, tuple) else segment)
            num_tokens -= segment_length(segment, self.submits)
        return tuple(head)


@st.composite
def cases(
    draw: st.DrawFn, family: str, features: frozenset[Feature] = FEATURES, overrides: dict[str, Any] | None = None
) -> Case:
    """Schedules that use only `features`. `overrides` fixes config keys."""
    overrides = overrides or {}
    dice = draw(_CONFIG_DICE)
    values = _config(dice, family, features) | overrides
    config = convert(values, FAMILIES[family])
    builder = Builder(config, max(80, 10 * config.page_tokens))
    waves = st.lists(
        st.lists(wishes(config.mtp_step > 0, features, tuple(_upsets(config, features))), min_size=1, max_size=5),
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
