"""Generated cases for a store, and the ways to make one simpler. They know its promises, and nothing else of it."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

import msgspec
from hypothesis import strategies as st
from msgspec.structs import replace

from hybridcheck.stores.case import FORMAT, Dtype, Shape, Step, StoreCase
from hybridcheck_reference.config import HostLayout
from hybridcheck_reference.store import Promises

LAYOUTS: tuple[HostLayout, ...] = get_args(HostLayout)
# A latent and a rotary width. The first two make every tensor a multiple of 4 KiB.
WIDTHS = ((1024, 512), (512, 512), (512, 64), (37, 6))
HOLDS = [
    msgspec.convert({"format": FORMAT, "steps": [{"hold": {"held": held, "at": at, "other": other}}]}, StoreCase)
    for held, at in (("load", "copy"), ("dump", "copy"), ("load", "file"))
    for other in ("load", "dump", "lookup")
]


def _one_of(*options: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(options)


@st.composite
def store_cases(draw: st.DrawFn, promises: Promises, layouts: Sequence[HostLayout] = LAYOUTS) -> StoreCase:
    layout, (latent, rotary) = draw(_one_of(*layouts)), draw(_one_of(*WIDTHS))
    is_mla = layout == "page_first_kv_split" or draw(st.booleans())
    geometry = {"mla": is_mla, "layout": layout, "latent": latent, "rotary": rotary, "layers": draw(_one_of(2, 2, 3))}
    geometry["misalign"] = draw(_one_of(0, 0, 1, 520))
    geometry["shards"] = num_shards = draw(_one_of(1, 1, 2, 3)) if promises.has_shards else 1

    variants = _one_of(*map(dict, promises.variants))
    block, blocks = _one_of(*"abc"), st.lists(_one_of(*"abc"), min_size=1, max_size=3, unique=True)
    shards = (
        st.lists(st.integers(0, num_shards - 1), max_size=num_shards, unique=True) if num_shards > 1 else st.just([])
    )
    changes = {
        "layout": _one_of(*(other for other in LAYOUTS if is_mla or other != "page_first_kv_split")),
        "dtype": _one_of(*get_args(Dtype)),
        "layers": _one_of(1, 2, 4),
        "model": st.just("model-b"),
        "tp_rank": st.just(1),
    }
    subsets = [[page for page in range(4) if mask >> page & 1] for mask in reversed(range(16))]
    pools = _one_of(*({"trailing": trailing, "has": has} for has in subsets for trailing in (1, 0, 2)))
    kinds: list[tuple[str, dict[str, st.SearchStrategy[Any]]]] = [
        *[("dump", {"blocks": blocks, "shards": shards, "rewrite": st.booleans()})] * 4,
        (
            "dump",
            {"blocks": _one_of(["d"], ["e", "d"], ["a", "d"], ["a"]), "disk": _one_of("is full", "is gone", "kills")},
        ),
        *[("load", {"blocks": st.lists(block, min_size=1, max_size=3)})] * 3,
        ("lookup", {"blocks": st.lists(_one_of(*"abcd"), max_size=5)}),
        ("restart", {"variant": variants}),
        *[("restart", {})] * 2,
        *[("damage", {"block": block, "how": _one_of("flip", "truncate", "delete"), "at": st.integers(0, 1 << 16)})]
        * 2,
        ("race", {"block": block}),
        *[("hybrid", {"pages": _one_of(4, 4, 3), "pools": st.tuples(pools, pools)})] * 2,
    ]
    steps: list[dict[str, Any]] = [{"dump": {"blocks": draw(blocks)}}]
    for verb, arguments in draw(st.lists(_one_of(*kinds), min_size=1, max_size=10)):
        if not arguments:
            arguments = dict([draw(_one_of(*changes.items()))])
        steps.append({verb: {name: draw(values) for name, values in arguments.items()}})
    return msgspec.convert(
        {"format": FORMAT, "geometry": geometry, "variant": draw(variants), "steps": steps}, StoreCase
    )


def simpler(case: StoreCase) -> Iterator[StoreCase]:
    """The case less one step, one of a step's blocks or options, or one key of the geometry."""
    for index in reversed(range(len(case.steps))):
        yield replace(case, steps=case.steps[:index] + case.steps[index + 1 :])
    for index, step in enumerate(case.steps):
        [(verb, arguments)] = msgspec.to_builtins(step).items()
        blocks = arguments.get("blocks", ())
        plainer = [arguments | {"blocks": [block]} for block in blocks if len(blocks) > 1]
        plainer += [
            {key: arguments[key] for key in arguments if key != gone} for gone in {"rewrite", "shards"} & {*arguments}
        ]
        for candidate in plainer:
            yield replace(
                case, steps=(*case.steps[:index], msgspec.convert({verb: candidate}, Step), *case.steps[index + 1 :])
            )
    for name in Shape.__struct_fields__:
        if getattr(case.geometry, name) is not None:
            yield replace(case, geometry=replace(case.geometry, **{name: None}))
    if case.variant:
        yield replace(case, variant={})
