"""The feature axis: the same case with one thing turned off at a time."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from hybridcheck.case import Action, Case, Step, Submit, prompt_length
from hybridcheck.checker import Checker
from hybridcheck.diagnosis import Experiment
from hybridcheck.known import Known
from hybridcheck.results import Result

STORAGE_KEYS = ("enable_disk_cache", "hicache_storage_backend")


def experiments(checker: Checker, failure: Result, signature: str, known: list[Known]) -> Iterator[Experiment]:
    def attempt(feature: str, checker: Checker, case: Case, mode: Any = failure.mode) -> Experiment:
        if checker.capabilities.lacks(case) or mode not in checker.capabilities.modes:
            return Experiment(feature, "cannot be turned off on this target", None)
        [result] = checker.check(case, failure.model, (mode,))
        result.excuse(known)
        if not result.findings:
            return Experiment(feature, "passes without", True)
        if any(finding.signature == signature for finding in result.findings):
            return Experiment(feature, "still fails without", False)
        return Experiment(feature, f"fails in another way ({result.findings[0].signature}) without", None)

    for feature, case in _variants(failure.case):
        yield attempt(feature, checker, case) if case else Experiment(feature, "not needed, as it is not in use", False)
    if failure.mode == "pd":
        yield attempt("PD", checker, failure.case, "normal")
    else:
        yield Experiment("PD", "not needed, as it is not in use", False)
    for feature, plainer in checker.target.plainer():
        yield attempt(feature, Checker(plainer), failure.case)


def _variants(case: Case) -> Iterator[tuple[str, Case | None]]:
    """None where the case does not use the feature."""
    config, submits = case.settings(), case.submits()
    longest = max(prompt_length(submit, submits) + submit.max_new_tokens for submit in submits.values())
    strangers = [
        replace(submit, prompt=((f"only {name}", prompt_length(submit, submits)),)) for name, submit in submits.items()
    ]
    yield "reuse", _with_submits(case, strangers) if len(submits) > 1 else None
    no_storage = _without_storage(case)
    yield "the host tier", _configured(no_storage, host_pages=0) if config.host_pages else None
    yield "the storage tier", no_storage if config.has_storage else None
    whole = _configured(case, chunked_prefill_size=longest, batch_max_tokens=None)
    yield "chunking", whole if config.chunked_prefill_size < longest else None
    yield (
        "batching",
        _configured(case, running_max_req_size=1) if min(len(submits), config.running_max_req_size) > 1 else None,
    )
    plain = _with_submits(case, [replace(submit, accept=()) for submit in submits.values()])
    yield "speculation", _configured(plain, mtp_step=0) if config.mtp_step else None


def _configured(case: Case, **keys: object) -> Case:
    return replace(case, config=case.config | keys)


def _with_submits(case: Case, submits: list[Submit]) -> Case:
    new = iter(submits)
    return replace(
        case, steps=tuple(Action(submit=next(new)) if step != "drain" and step.submit else step for step in case.steps)
    )


def _without_storage(case: Case) -> Case:
    def needs_it(step: Step) -> bool:
        return step != "drain" and (
            step.evict == "storage" or step.damage_storage is not None or bool(step.lose_storage)
        )

    config = {key: value for key, value in case.config.items() if key not in STORAGE_KEYS}
    return replace(case, config=config, steps=tuple(step for step in case.steps if not needs_it(step)))
