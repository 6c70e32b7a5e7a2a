"""A case with one feature turned off at a time."""

from collections.abc import Iterator

from msgspec.structs import replace

from hybridcheck.schedule.case import Case, Step, prompt_length, with_submits
from hybridcheck.schedule.shrink import without_media
from hybridcheck_reference.config.base import STATE_SHAPE_KEYS

STORAGE_KEYS = ("enable_disk_cache", "hicache_storage_backend")
REQUEST_KEYS = {"adapters": ("lora", ""), "priorities": ("priority", 0), "sessions": ("session", "")}


def variants(case: Case) -> Iterator[tuple[str, Case | None]]:
    """None where the case does not use the feature."""
    config, submits = case.settings(), case.submits()
    longest = max(case.request_lengths())
    yield "reuse", without_reuse(case)
    no_storage = _without_storage(case)
    yield "the host tier", _configured(no_storage, host_pages=0) if config.host_pages else None
    yield "the storage tier", no_storage if config.has_storage else None
    whole = _configured(case, chunked_prefill_size=longest, batch_max_tokens=None)
    yield "chunking", whole if config.chunked_prefill_size < longest else None
    yield (
        "batching",
        _configured(case, running_max_req_size=1) if min(len(submits), config.running_max_req_size) > 1 else None,
    )
    plain = with_submits(case, [replace(submit, accept=()) for submit in submits.values()])
    yield "speculation", _configured(plain, mtp_step=0) if config.mtp_step else None
    if max(config.tp, config.tp_of("decode"), config.dp) > 1:
        yield "TP and DP", _configured(case, tp=1, decode_tp=None, dp=1)
    if config.overlap_schedule:
        yield "overlap scheduling", _configured(case, overlap_schedule=False)
    if config.has_other_state_shapes:
        yield (
            "its state's shape",
            replace(case, config={k: v for k, v in case.config.items() if k not in STATE_SHAPE_KEYS}),
        )
    if any(submit.has_media for submit in submits.values()):
        yield "media", without_media(case)
    if any(submit.stop_at for submit in submits.values()):
        unstopped = (replace(each, max_new_tokens=each.num_output_tokens, stop_at=None) for each in submits.values())
        yield "early stops", with_submits(case, unstopped)
    for feature, (key, unset) in REQUEST_KEYS.items():
        if any(getattr(submit, key) for submit in submits.values()):
            kept = tuple(step for step in case.steps if key != "session" or not getattr(step, "close_session", None))
            yield (
                feature,
                with_submits(replace(case, steps=kept), [replace(each, **{key: unset}) for each in submits.values()]),
            )


def without_reuse(case: Case) -> Case | None:
    submits = case.submits()
    strangers = [
        replace(submit, prompt=((f"only {name}", prompt_length(submit, submits)),)) for name, submit in submits.items()
    ]
    return with_submits(case, strangers) if len(submits) > 1 else None


def _configured(case: Case, **keys: object) -> Case:
    return replace(case, config=case.config | case.settings().spelled(keys))


def _without_storage(case: Case) -> Case:
    def needs_it(step: Step) -> bool:
        return step != "drain" and (
            step.evict == "storage" or step.damage_storage is not None or bool(step.lose_storage)
        )

    config = {key: value for key, value in case.config.items() if key not in STORAGE_KEYS}
    return replace(case, config=config, steps=tuple(step for step in case.steps if not needs_it(step)))
