"""The other values that an engine's options can take, by the engine's own definitions of them."""

import re
from argparse import Action
from collections.abc import Iterable, Sequence

from hybridcheck.execution.target import OptionValue

# Nobody has asked for these values, so none may reach a service, a disk or another program, or take gigabytes.
NEVER_VARIED = re.compile(
    r"backend|linker|lmcache|flexkv|engram|offloading|storage|disk|remote|server|proxy|url|endpoint|(^|_)(port|rank|mps)(_|$)"
    r"|monitor|metric|profil|trace|(^|_)log(_|$)|size|bytes|memory_fraction|utilization"
)
# The driver, the witness and the simulator are built for one value of each of these.
NOT_MODELLED = re.compile(r"run_mode|disaggregation_mode|_role$|nnodes|platform|encoder|dtype|(data|kv)_type")
SMALL_NUMBERS: dict[object, tuple[OptionValue, ...]] = {int: (2, 1), float: (0.25,)}


def variations_of(actions: Iterable[Action]) -> dict[str, tuple[OptionValue, ...]]:
    """By each option's name. One that takes free text has none."""
    allowed = (
        action for action in actions if not (NEVER_VARIED.search(action.dest) or NOT_MODELLED.search(action.dest))
    )
    found = {action.dest: tuple(each for each in _values(action) if each != action.default) for action in allowed}
    return {name: values for name, values in found.items() if values}


def _values(action: Action) -> Sequence[OptionValue]:
    if action.nargs == 0:
        return (True, False)
    if action.nargs:
        return ()
    if action.choices:
        return [choice for choice in action.choices if isinstance(choice, str | int)]
    if action.type in SMALL_NUMBERS:
        return SMALL_NUMBERS[action.type]
    try:  # a parser of the engine's own, as for "2k" or "None"
        return SMALL_NUMBERS.get(type(action.type("2")), ()) if callable(action.type) else ()
    except Exception:
        return ()
