"""The targets. Only these modules import an engine, and only when it is asked for."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, Literal

from hybridcheck.core.errors import UsageError
from hybridcheck.execution.target import Target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck.targets.spec import TargetSpec, parse_target


@dataclass(frozen=True)
class EngineOptions:
    """How the bundled engine runs."""

    device: str = "cpu"
    ops: Literal["torch", "triton", "interpreted"] | None = None
    pd_processes: bool = False
    store: str = "bundled"
    store_options: Mapping[str, Any] = field(default_factory=dict)


def open_target(
    name: str | TargetSpec,
    python: str | None = None,
    engine: EngineOptions | None = None,
    options: ChildOptions | None = None,
) -> Target:
    """Any but a live server. Close it after use."""
    spec = parse_target(str(name))
    if spec.kind.place == "here":
        return _open_bundled(python, engine or EngineOptions(), spec.fault)
    if engine not in (None, EngineOptions()):
        raise UsageError(
            f"--device, --ops, --pd-processes and --store are for the bundled engine; drop them for {name}"
            + (", or add --model real" if spec.kind.real_model_devices else "")
        )
    from hybridcheck.targets.child import Child

    return Child(spec, python or sys.executable, options or ChildOptions())


def _open_bundled(python: str | None, engine: EngineOptions, fault: str) -> Target:
    from hybridcheck.stores.remote import RemoteStores
    from hybridcheck.targets.bundled import Bundled
    from hybridcheck.targets.faults import Faulty, find_fault

    if fault and engine.pd_processes:
        raise UsageError("a fault is planted in this process only; drop --pd-processes")

    with ExitStack() as stack:
        stores = None
        if engine.store != "bundled" or engine.store_options:
            stores = stack.enter_context(closing(RemoteStores(engine.store, python, engine.store_options)))
        how = (engine.device, engine.ops, engine.pd_processes, stores)
        target = Faulty(find_fault(fault), *how) if fault else Bundled(*how)
        stack.pop_all()
    return target
