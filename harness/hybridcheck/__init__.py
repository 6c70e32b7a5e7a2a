"""A correctness and regression harness for the hybrid-attention caches of LLM servers.

The names in `__all__` are the Python API, which docs/api.md describes. All else is private. Each is imported when it
is first asked for, because an adapter may run under an interpreter that has few of our dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridcheck.bench import Bench, load_case
    from hybridcheck.core.errors import TargetFault, UsageError
    from hybridcheck.execution.adapter import Bytes, CacheAdapter, Reuse, V4Adapter
    from hybridcheck.execution.runner import Session
    from hybridcheck.execution.target import Capabilities, Target
    from hybridcheck.execution.trace import Plan
    from hybridcheck.reports.document import load_report
    from hybridcheck.schedule.case import Case
    from hybridcheck.schedule.generate import cases
    from hybridcheck_reference import events
    from hybridcheck_reference.config import Config, DeepseekV4Config
    from hybridcheck_reference.events import Pool, Retains, Tally
    from hybridcheck_reference.store import Promises, Shard, Store, StoreSpec

_HOMES = {
    "hybridcheck.execution.adapter": ("Bytes", "CacheAdapter", "Reuse", "V4Adapter"),
    "hybridcheck.schedule.case": ("Case",),
    "hybridcheck.core.errors": ("TargetFault", "UsageError"),
    "hybridcheck.reports.document": ("load_report",),
    "hybridcheck.execution.runner": ("Session",),
    "hybridcheck.schedule.generate": ("cases",),
    "hybridcheck.execution.target": ("Capabilities", "Target"),
    "hybridcheck.bench": ("Bench", "load_case"),
    "hybridcheck.execution.trace": ("Plan",),
    "hybridcheck_reference.config": ("Config", "DeepseekV4Config"),
    "hybridcheck_reference.events": ("Pool", "Retains", "Tally"),
    "hybridcheck_reference.store": ("Promises", "Shard", "Store", "StoreSpec"),
}

__all__ = [
    "Bench", "Bytes", "CacheAdapter", "Capabilities", "Case", "Config", "DeepseekV4Config", "Plan", "Pool", "Promises",
    "Retains", "Reuse", "Session", "Shard", "Store", "StoreSpec", "Tally", "Target", "TargetFault", "UsageError",
    "V4Adapter", "cases", "events", "load_case", "load_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "events":
        return import_module("hybridcheck_reference.events")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"hybridcheck has no `{name}`")
