"""The conditions that a failure may need, and a case with one taken away. `bisect` and `when:` share them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from hybridcheck.schedule.case import Action, Case, Step, prompt_length, with_submits
from hybridcheck.schedule.features import features_of
from hybridcheck.schedule.fixed import CONNECTOR_KEYS
from hybridcheck.schedule.generate.configs import roomy_pools
from hybridcheck.schedule.shrink import without_media
from hybridcheck_reference.config.base import STATE_SHAPE_KEYS

PD = "pd"  # the one condition that belongs to a run, and not to its case
STORAGE_KEYS = ("enable_disk_cache", "hicache_storage_backend")
POOL_LIMITS = ("window_tokens", "num_gpu_blocks_override")  # left out, they follow from `device_tokens`


@dataclass(frozen=True)
class Condition:
    label: str  # as in "passes without ..."
    remove: Callable[[Case], Case]  # returns an equal case if this one does not have the condition
    is_always_listed: bool = False  # by `bisect`, even where it is not in use


def configured(case: Case, **keys: object) -> Case:
    """Only the keys that get another value are written."""
    settings = case.settings()
    changed = {key: value for key, value in keys.items() if getattr(settings, key) != value}
    return replace(case, config=case.config | settings.spelled(changed))


def _without_keys(case: Case, keys: tuple[str, ...]) -> Case:
    return replace(case, config={key: value for key, value in case.config.items() if key not in keys or not value})


def _without_steps(case: Case, verbs: tuple[str, ...]) -> Case:
    kept = (step for step in case.steps if all(getattr(step, verb, None) is None for verb in verbs))
    return replace(case, steps=tuple(kept))


def _with_each_request(case: Case, **keys: Any) -> Case:
    return with_submits(case, [replace(submit, **keys) for submit in case.submits().values()])


def _without_reuse(case: Case) -> Case:
    submits = case.submits()
    strangers = [
        replace(submit, prompt=((f"only {name}", prompt_length(submit, submits)),)) for name, submit in submits.items()
    ]
    return with_submits(case, strangers) if len(submits) > 1 else case


def _without_storage(case: Case) -> Case:
    if not case.settings().has_storage:
        return case
    plain = _without_steps(_without_keys(case, (*STORAGE_KEYS, *CONNECTOR_KEYS)), ("damage_storage", "lose_storage"))
    return replace(plain, steps=tuple(step for step in plain.steps if step != Action(evict="storage")))


def _without_host(case: Case) -> Case:
    return configured(_without_keys(_without_storage(case), CONNECTOR_KEYS), host_pages=0)


def _without_chunking(case: Case) -> Case:
    config, longest = case.settings(), max(case.request_lengths())
    if 0 < getattr(config, "long_prefill_token_threshold", 0) < longest:
        case = configured(case, long_prefill_token_threshold=0)
    if config.chunked_prefill_size < longest:
        case = configured(case, chunked_prefill_size=longest, batch_max_tokens=None)
    return case


def _without_batching(case: Case) -> Case:
    return configured(case, running_max_req_size=1) if len(case.submits()) > 1 else case


def _without_concurrency(case: Case) -> Case:
    steps: list[Step] = []
    is_busy = False
    for step in case.steps:
        if step == "drain":
            is_busy = False
        elif step.submit:
            if is_busy:
                steps.append("drain")
            is_busy = True
        steps.append(step)
    return replace(case, steps=tuple(steps))


def _without_stops(case: Case) -> Case:
    submits = case.submits().values()
    return with_submits(case, [replace(each, max_new_tokens=each.num_output_tokens, stop_at=None) for each in submits])


def _without_other_shapes(case: Case) -> Case:
    return _without_keys(case, STATE_SHAPE_KEYS) if case.settings().has_other_state_shapes else case


def _without_kv_pages(case: Case) -> Case:
    return configured(case, page_size=1) if "paged-kv" in features_of(case) else case


def _larger_pools(case: Case) -> dict[str, int]:
    """For twice the requests, since an engine keeps more in reserve than it uses."""
    config = case.settings()
    sizes = roomy_pools(config, 2 * case.request_lengths())
    return {key: size for key, size in sizes.items() if size > getattr(config, key)}


def _without_full_pool(case: Case) -> Case:
    sizes = {key: size for key, size in _larger_pools(case).items() if key != "host_pages"}
    return configured(_without_keys(case, POOL_LIMITS), **sizes)


def _without_full_host(case: Case) -> Case:
    return configured(case, host_pages=_larger_pools(case).get("host_pages", case.settings().host_pages))


CONDITIONS = {
    "reuse": Condition("reuse", _without_reuse, True),
    "host": Condition("the host tier", _without_host, True),
    "storage": Condition("the storage tier", _without_storage, True),
    "chunking": Condition("chunking", _without_chunking, True),
    "batching": Condition("batching", _without_batching, True),
    "drafts": Condition("speculation", lambda case: configured(_with_each_request(case, accept=()), mtp_step=0), True),
    "concurrency": Condition("concurrency", _without_concurrency),
    "overlap": Condition("overlap scheduling", partial(configured, overlap_schedule=False)),
    "kv-pages": Condition("pages of KV", _without_kv_pages),
    "ranks": Condition("TP and DP", partial(configured, tp=1, decode_tp=None, dp=1)),
    "full-pool": Condition("a full pool", _without_full_pool),
    "full-host": Condition("a full host tier", _without_full_host),
    "slow-transfers": Condition("slow transfers", partial(_with_each_request, delay={})),
    "failed-transfers": Condition("failed transfers", partial(_with_each_request, fail={})),
    "pauses": Condition("pauses", partial(_without_steps, verbs=("pause",))),
    "rewinds": Condition("rewinds", partial(_without_steps, verbs=("rewind",))),
    "aborts": Condition("aborts", partial(_without_steps, verbs=("abort",))),
    "evictions": Condition("evictions and flushes", partial(_without_steps, verbs=("evict", "flush"))),
    "damage": Condition("damage to storage", partial(_without_steps, verbs=("damage_storage", "lose_storage"))),
    "slot-restores": Condition("slot restore", partial(_without_steps, verbs=("restore_slot",))),
    "state-shapes": Condition("its state's shape", _without_other_shapes),
    "media": Condition("media", without_media),
    "stops": Condition("early stops", _without_stops),
    "lora": Condition("adapters", partial(_with_each_request, lora="")),
    "namespaces": Condition("namespaces", partial(_with_each_request, namespace="")),
    "priorities": Condition("priorities", partial(_with_each_request, priority=0)),
    "sessions": Condition(
        "sessions", lambda case: _with_each_request(_without_steps(case, ("close_session",)), session="")
    ),
}
