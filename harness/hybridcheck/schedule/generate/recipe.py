"""A schedule before it means anything: bytes for its config and for each request.

Any bytes make a valid case, so a recipe is what is shrunk and mutated: its parts can be dropped, changed or spliced.
"""

from dataclasses import dataclass, replace
from itertools import chain
from random import Random

from hypothesis import strategies as st

CONFIG_BYTES, DRAFT_BYTES, REPEAT_BYTES = 48, 56, 2
MAX_DRAFTS = 30


@dataclass(frozen=True)
class Recipe:
    config: bytes
    drafts: tuple[bytes, ...]
    repeats: tuple[bytes, ...]


def _bytes(count: int) -> st.SearchStrategy[bytes]:
    return st.binary(min_size=count, max_size=count)


def recipes(least_drafts: int = 1, most_drafts: int | None = None) -> st.SearchStrategy[Recipe]:
    """With no upper limit the drafts come in waves, since one flat list would mostly be short."""
    draft = _bytes(DRAFT_BYTES)
    waves = st.lists(st.lists(draft, min_size=least_drafts, max_size=5), min_size=1, max_size=MAX_DRAFTS // 5)
    drafts = st.lists(draft, min_size=least_drafts, max_size=most_drafts) if most_drafts else waves.map(_flat)
    repeats = st.lists(_bytes(REPEAT_BYTES), max_size=4)
    return st.builds(Recipe, _bytes(CONFIG_BYTES), drafts.map(tuple), repeats.map(tuple))


def _flat(waves: list[list[bytes]]) -> list[bytes]:
    return [*chain(*waves)]


def is_whole(recipe: Recipe) -> bool:
    """One from a file may be another version's."""
    sizes = {len(recipe.config)}, {*map(len, recipe.drafts)}, {REPEAT_BYTES, *map(len, recipe.repeats)}
    return sizes == ({CONFIG_BYTES}, {DRAFT_BYTES}, {REPEAT_BYTES}) and len(recipe.drafts) <= MAX_DRAFTS


def small_recipe(random: Random) -> Recipe:
    return Recipe(random.randbytes(CONFIG_BYTES), (random.randbytes(DRAFT_BYTES),), ())


def mutate(random: Random, recipe: Recipe, other: Recipe, config_chance: float = 0.3) -> Recipe:
    """Keeps the beginning, which is what set the scene, and changes what happens from some request on."""
    cut = random.randrange(len(recipe.drafts) or 1)
    head, tail = recipe.drafts[:cut], recipe.drafts[cut:]
    tails = [
        other.drafts[random.randrange(len(other.drafts) or 1) :],
        (random.randbytes(DRAFT_BYTES), *tail),
        (*(_jogged(random, draft) for draft in tail[:3]), *tail[3:]),
    ]
    config = _jogged(random, recipe.config) if random.random() < config_chance else recipe.config
    return replace(recipe, config=config, drafts=(*head, *random.choice(tails))[:MAX_DRAFTS])


def _jogged(random: Random, values: bytes) -> bytes:
    return bytes(random.randrange(256) if random.random() < 0.2 else value for value in values)
