"""What a driver's package declares, as `DRIVER` in its `__init__.py`, which imports nothing of the engine's.

Its other modules are imported in this order: `stand_ins`, whose `install(tree)` must make the engine importable;
`deployment`, whose `start(plan, tree)` begins a run; and each of `probes`. `server` has `prepare(order, tree)`,
which returns what then serves. `stand_ins.lacks(error, tree)` says whether an error of the engine's is its own fault.
`variations.variations()` gives the engine's options that `check` may vary.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hybridcheck.execution.target import Capabilities
from hybridcheck.session.tree import Tree


@dataclass(frozen=True)
class Driver:
    describe: Callable[[Tree], Capabilities]
    request_probes: tuple[str, ...]  # which follow requests through the cache. No hit is judged without all of them
    other_probes: tuple[str, ...]
    oldest_release: str = "0"
    renames: Mapping[str, str] = field(default_factory=dict)  # among the releases that it supports
