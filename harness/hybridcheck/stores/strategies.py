"""Generated cases for a store, and the ways to make one simpler. They know its promises, and nothing else of it."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from hybridcheck.stores.case import FORMAT, Dtype, Refuse, Shape, Step, StoreCase, problems
from hybridcheck_reference.config import HostLayout
from hybridcheck_reference.store import Promises

LAYOUTS: tuple[HostLayout, ...] = get_args(HostLayout)
# A latent and a rotary width. The first two make every tensor a multiple of 4 KiB.
WIDTHS = ((1024, 512), (512, 512), (512, 64), (37, 6))
WEIGHTS = {"dump": 4, "bad disk": 2, "load": 3, "lookup": 1, "restart": 3, "damage": 2, "race": 1, "hybrid": 2}
HOLDS = [
    msgspec.convert({"format": FORMAT, "steps": [{"hold": {"held": held, "at": at, "other": other}}]}, StoreCase)
    for held, at in (("load", "copy"), ("dump", "copy"), ("load", "file"))
    for other in ("load", "dump", "lookup")
]


def refusals(promises: Promises) -> list[StoreCase]:
    steps = (Step(refuse=Refuse(options=dict(options))) for options in promises.refuses)
    return [StoreCase(format=FORMAT, steps=(step,)) for step in steps]


def generate(random: Random, promises: Promises, layouts: Sequence[HostLayout]) -> StoreCase:
    layout, (latent, rotary) = random.choice(layouts), random.choice(WIDTHS)
    shape = Shape(
        mla=layout == "page_first_kv_split" or random.random() < 0.5,
        layout=layout,
        layers=random.choice((2, 2, 3)),
        latent=latent,
        rotary=rotary,
        shards=random.choice((1, 1, 2, 3)) if promises.has_shards else 1,
        misalign=random.choice((0, 0, 1, 520)),
    )
    steps = [{"dump": {"blocks": _some(random, "abc", 1)}}]
    for kind in random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=random.randint(1, 10)):
        steps.append(_step(random, kind, shape, promises))
    variant = dict(random.choice(promises.variants))
    return StoreCase(format=FORMAT, geometry=shape, variant=variant, steps=msgspec.convert(steps, tuple[Step, ...]))


def _step(random: Random, kind: str, shape: Shape, promises: Promises) -> dict[str, Any]:
    match kind:
        case "dump":
            shards = _some(random, range(shape.shards or 1), 0)
            return {"dump": {"blocks": _some(random, "abc", 1), "shards": shards, "rewrite": random.random() < 0.5}}
        case "bad disk":
            blocks = random.choice((["d"], ["e", "d"], ["a", "d"], ["a"]))
            return {"dump": {"blocks": blocks, "disk": random.choice(("is full", "is gone", "kills"))}}
        case "load":
            return {"load": {"blocks": random.choices("abc", k=random.randint(1, 3))}}
        case "lookup":
            return {"lookup": {"blocks": random.choices("abcd", k=random.randint(0, 5))}}
        case "restart":
            return {"restart": _change(random, shape, promises)}
        case "damage":
            how = random.choice(("flip", "truncate", "delete"))
            return {"damage": {"block": random.choice("abc"), "how": how, "at": random.randrange(1 << 16)}}
        case "race":
            return {"race": {"block": random.choice("abc")}}
    num_pages = random.choice((4, 4, 3))
    # A coin for each page, since a pool that is empty or full has no gap to get wrong.
    pools = [
        {"trailing": random.choice((0, 1, 1, 2)), "has": [page for page in range(num_pages) if random.random() < 0.6]}
        for _ in range(2)
    ]
    return {"hybrid": {"pages": num_pages, "pools": pools}}


def _change(random: Random, shape: Shape, promises: Promises) -> dict[str, Any]:
    options: dict[str, Sequence[object]] = {
        "variant": [dict(variant) for variant in promises.variants],
        "layout": [each for each in LAYOUTS if each != shape.layout and (shape.mla or each != "page_first_kv_split")],
        "dtype": get_args(Dtype),
        "layers": (1, 2, 4),
        "model": ("model-b",),
        "tp_rank": (1,),
    }
    key = random.choice(["variant", "layout", *options])  # these two show a fault least often
    return {key: random.choice(options[key])}


def _some(random: Random, options: Sequence[object], least: int) -> list[Any]:
    return random.sample(options, random.randint(least, len(options)))


def simpler(case: StoreCase) -> Iterator[StoreCase]:
    """The case less one step, one of a step's blocks or options, or one key of the geometry, if that still loads.

    The store's own options stay, since without them it may fall back on a folder or a server that is not ours.
    """
    return (candidate for candidate in _with_less(case) if candidate.steps and not any(problems(candidate)))


def _with_less(case: StoreCase) -> Iterator[StoreCase]:
    for index in reversed(range(len(case.steps))):
        yield replace(case, steps=case.steps[:index] + case.steps[index + 1 :])
    for index, step in enumerate(case.steps):
        for plainer in _plainer(step):
            yield replace(case, steps=(*case.steps[:index], plainer, *case.steps[index + 1 :]))
    for name in Shape.__struct_fields__:
        if getattr(case.geometry, name) is not None:
            yield replace(case, geometry=replace(case.geometry, **{name: None}))


def _plainer(step: Step) -> Iterator[Step]:
    [(verb, arguments)] = msgspec.to_builtins(step).items()
    if len(blocks := arguments.get("blocks", ())) > 1:
        for block in blocks:
            yield msgspec.convert({verb: arguments | {"blocks": [block]}}, Step)
    for option in ("rewrite", "shards"):
        if option in arguments:
            yield msgspec.convert({verb: {key: arguments[key] for key in arguments if key != option}}, Step)
