"""What an adapter's methods say that it can do."""

from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.execution.adapter import Adapter, CacheAdapter, V4Adapter
from hybridcheck.schedule.features import Feature
from hybridcheck_reference.config import config_class, policies_of
from hybridcheck_reference.families import FAMILIES

FEATURES_BY_METHOD: dict[str, set[Feature]] = {
    "reject_drafts": {"mtp"},
    "rewind_to": {"rewind"},
    "fail_host_load": {"failed-load"},
    "pin_session": {"sessions"},
    "decode_cache": {"delay", "lost-page"},
}
CALLED_ON_BOTH = (
    "reject_drafts", "write_draft_states", "rewind_to", "pin_session", "close_session", "fail_host_load",
    "announce_keys", "read_state", "write_state", "read_window", "write_window",
)  # fmt: skip
NEEDS = {"rewind": "rewind_to", "failed-load": "fail_host_load", "sessions": "pin_session"}


def has(cache: Adapter, method: str) -> bool:
    return getattr(type(cache), method, None) not in (None, getattr(CacheAdapter, method))


def features_of(cache: Adapter) -> frozenset[Feature]:
    return frozenset(cache.features).union(*(each for method, each in FEATURES_BY_METHOD.items() if has(cache, method)))


def refuse_if_malformed(cache: Adapter, name: str) -> None:
    known = [family.name for family in FAMILIES.values() if not family.is_opaque]
    if cache.family not in known:
        raise UsageError(f"{name} has the unknown family `{cache.family}`; {suggest(cache.family, known)}")
    if cache.case_policy not in (None, *(policies := policies_of(cache.family))):
        raise UsageError(f"{name} has the unknown policy `{cache.case_policy}`; use {' or '.join(policies)}")
    kind, is_v4 = config_class(cache.family), isinstance(cache, V4Adapter)
    if kind.family.is_compressed != is_v4:
        raise UsageError(f"{name} has the family {cache.family}; only deepseek_v4 derives from V4Adapter")
    for reason, applies, methods in (
        (f"the family {cache.family}", kind.recurrent, ("read_state", "write_state")),
        (f"the family {cache.family}", kind.windowed and not is_v4, ("read_window", "write_window")),
        ("`reject_drafts`", kind.recurrent and has(cache, "reject_drafts"), ("write_draft_states",)),
        ("`pin_session`", has(cache, "pin_session"), ("close_session",)),
        ("`decode_cache`", has(cache, "decode_cache"), ("send_rows",)),
        *((f"the feature {feature}", feature in cache.features, (method,)) for feature, method in NEEDS.items()),
        ("keys that are not tokens", {"lora", "media"}.intersection(cache.features), ("announce_keys",)),
    ):
        if not applies:
            continue
        for method in methods:
            if not has(cache, method):
                raise UsageError(f"{name} has {reason}, and no `{method}`; add it")


def refuse_if_no_match(second: object, first: Adapter) -> None:
    """Both workers are given the same schedules."""
    name = f"{type(first).__name__}'s `decode_cache`"
    if not isinstance(second, Adapter) or second is first or second.family != first.family:
        raise UsageError(f"{name} gave {second!r:.200}; return another adapter of the same family")
    shared = [method for method in CALLED_ON_BOTH if has(first, method)]
    for method in ("receive_rows", *shared):
        if not has(second, method):
            raise UsageError(f"{name} gave an adapter with no `{method}`; add it")
