"""A KV connector or a storage backend that a case names, and the hooks that prepare for it. See docs/connectors.md."""

import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from hybridcheck.core.errors import Undrivable, UsageError
from hybridcheck.simulator.stdlib import allow_port, simulate_locks
from hybridcheck.simulator.world import world
from hybridcheck_reference.events import Event, Intends, Retains, Role, StoredComponent, Tier

FOLDER_PLACEHOLDER = "{dir}"


class _Scratch:
    def __init__(self) -> None:
        self.folder = Path(world.at_end.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "run")
        self.folder.mkdir()


@dataclass
class Connector:
    """One node's. A module of hooks has `before_start(connector)`, which may change the fields from `options` on."""

    config: Any
    role: Role
    name: str  # module:Class, or a name that the engine knows
    options: dict[str, Any]
    retains: Retains | Literal["as the engine's own tier"] | None = None  # with None, no hit is required
    handles_failed_copies: bool = True  # if not, a schedule's `fail` does not reach its copies
    is_emptied_by_reset: bool = True  # if its reset says that it has succeeded
    files_of: Callable[[StoredComponent], list[Path]] | None = None  # for `lose_storage`
    before_eviction: Callable[[Tier], None] = lambda tier: None

    @property
    def folder(self) -> Path:
        return scratch_folder()

    @property
    def at_end(self) -> ExitStack:
        """Of the run."""
        return world.at_end

    def allow_port(self, port: int) -> None:
        """Lets Python's sockets connect to that port of this machine, for the rest of the run."""
        allow_port(port)

    def has_raised(self, error: BaseException) -> bool:
        """Or passed the error on."""
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
        return self.name.partition(":")[0] in modules

    def declarations(self, tier: Tier, usual: Sequence[Event]) -> list[Event]:
        """A node's declarations, with what this one retains in place of what the engine's own tier would."""
        if isinstance(self.retains, str):
            return [*usual]
        others = [each for each in usual if _tier_of(each) != tier]
        return [*others, replace(self.retains, worker=self.role, tier=tier)] if self.retains else others


def prepare_connector(config: Any, role: Role, options: dict[str, Any], own_hooks: str | None) -> Connector:
    """Before the engine starts. `own_hooks` is the driver's module for this connector, which runs after the user's."""
    connector = Connector(config, role, config.connector, with_folder(options))
    module, _, class_name = connector.name.rpartition(":")
    if module:
        simulate_locks(module.partition(".")[0])
    for name in filter(None, [config.connector_hooks, own_hooks]):
        hook = getattr(_imported(name), "before_start", None)
        try:
            if hook:
                hook(connector)
        except ValueError as error:
            raise Undrivable(f"{name} refuses this config: {error}", part="options") from None
        except Exception as error:
            if name == own_hooks:
                raise
            raise UsageError(f"`before_start` in {name} has failed ({type(error).__name__}: {error})") from None
    # Now, or the engine might swallow the error and use another connector.
    if module and not hasattr(_imported(module), class_name):
        raise UsageError(f"the module `{module}` has no `{class_name}`; name the connector as module:Class")
    return connector


def scratch_folder() -> Path:
    """Empty as the run begins, shared by its nodes, and deleted as it ends."""
    scratch: _Scratch = world.shared(_Scratch)
    return scratch.folder


def with_folder(options: Any) -> Any:
    if isinstance(options, dict):
        return {key: with_folder(value) for key, value in options.items()}
    if isinstance(options, list):
        return [*map(with_folder, options)]
    if isinstance(options, str) and FOLDER_PLACEHOLDER in options:
        return options.replace(FOLDER_PLACEHOLDER, str(scratch_folder()))
    return deepcopy(options)


def _imported(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module `{module}` here; install it, or put it on PYTHONPATH") from None
        raise


def _tier_of(event: Event) -> Tier | None:
    if isinstance(event, Intends):
        return event.retains.tier
    return event.tier if isinstance(event, Retains) else None
