"""A schedule before it means anything: bytes for its config and for each request.

Any bytes make a valid case, so a recipe is what is shrunk and mutated: its parts can be dropped, changed or spliced.
"""

from itertools import chain
from random import Random

from hypothesis import strategies as st
from msgspec import Struct, field
from msgspec.structs import replace

CONFIG_BYTES, TEMPLATE_BYTES, REPEAT_BYTES = 48, 56, 2
MAX_TEMPLATES = 30


class Recipe(Struct, frozen=True):
    config: bytes
    templates: tuple[bytes, ...] = field(name="drafts")  # the key in a stored corpus
    repeats: tuple[bytes, ...]


def _bytes(count: int) -> st.SearchStrategy[bytes]:
    return st.binary(min_size=count, max_size=count)


def recipes(least_templates: int = 1, most_templates: int | None = None) -> st.SearchStrategy[Recipe]:
    """With no upper limit the templates come in waves, since one flat list would mostly be short."""
    template = _bytes(TEMPLATE_BYTES)
    waves = st.lists(st.lists(template, min_size=least_templates, max_size=5), min_size=1, max_size=MAX_TEMPLATES // 5)
    templates = (
        st.lists(template, min_size=least_templates, max_size=most_templates) if most_templates else waves.map(_flat)
    )
    repeats = st.lists(_bytes(REPEAT_BYTES), max_size=4)
    return st.builds(Recipe, _bytes(CONFIG_BYTES), templates.map(tuple), repeats.map(tuple))


def _flat(waves: list[list[bytes]]) -> list[bytes]:
    return [*chain(*waves)]


def is_whole(recipe: Recipe) -> bool:
    """One from a file may be another version's."""
    sizes = {len(recipe.config)}, {*map(len, recipe.templates)}, {REPEAT_BYTES, *map(len, recipe.repeats)}
    return sizes == ({CONFIG_BYTES}, {TEMPLATE_BYTES}, {REPEAT_BYTES}) and len(recipe.templates) <= MAX_TEMPLATES


def small_recipe(random: Random) -> Recipe:
    return Recipe(random.randbytes(CONFIG_BYTES), (random.randbytes(TEMPLATE_BYTES),), ())


def mutate(random: Random, recipe: Recipe, other: Recipe, config_chance: float = 0.3) -> Recipe:
    """Keeps the beginning, which is what set the scene, and changes what happens from some request on."""
    cut = random.randrange(len(recipe.templates) or 1)
    head, tail = recipe.templates[:cut], recipe.templates[cut:]
    tails = [
        other.templates[random.randrange(len(other.templates) or 1) :],
        (random.randbytes(TEMPLATE_BYTES), *tail),
        (*(_mutate_bytes(random, template) for template in tail[:3]), *tail[3:]),
    ]
    config = _mutate_bytes(random, recipe.config) if random.random() < config_chance else recipe.config
    return replace(recipe, config=config, templates=(*head, *random.choice(tails))[:MAX_TEMPLATES])


def _mutate_bytes(random: Random, values: bytes) -> bytes:
    return bytes(random.randrange(256) if random.random() < 0.2 else value for value in values)
