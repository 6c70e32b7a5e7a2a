"""What makes a case impossible, beyond what its types can say."""

from collections.abc import Collection
from pathlib import Path
from typing import get_args

from hybridcheck.core.documents import Invalid, Place, convert
from hybridcheck.core.errors import UsageError, suggest
from hybridcheck.schedule.case import Action, Case, Submit, Verbatim, prompt_length
from hybridcheck.schedule.features import WITNESS_FEATURES, features_of, models_of
from hybridcheck.schedule.paths import PATHS
from hybridcheck_reference.config import Config, ModelName, config_class, policies_of
from hybridcheck_reference.events import StoredComponent
from hybridcheck_reference.families import FAMILIES

MAX_SCHEDULER_STEPS = 1_000_000  # that `step` asks for, in all
MAX_REQUEST_TOKENS = 1 << 21
MAX_REAL_REQUEST_TOKENS = 1 << 15  # the reference's attention is quadratic
MAX_CASE_TOKENS = 1 << 24  # the reference keeps every cell, at about 250 bytes a token


def validate(case: Case) -> None:
    """Raises Invalid."""
    if case.family not in FAMILIES:
        raise Invalid(("family",), f"`{case.family}` is not a known family; {suggest(case.family, FAMILIES)}")
    if case.policy not in (None, *(policies := policies_of(case.family))):
        raise Invalid(
            ("policy",), f"`{case.policy}` is not a policy of {case.family}; {suggest(str(case.policy), policies)}"
        )
    config = convert(case.config, config_class(case.family, case.policy), ("config",))
    for index, path in enumerate(case.requires):
        if path not in PATHS:
            raise Invalid(("requires", index), f"`{path}` is not a known path; {suggest(path, PATHS)}")

    earlier: dict[str, Submit] = {}
    saved_slots: set[str] = set()
    for index, step in enumerate(case.steps):
        match step:
            case Action(submit=Submit() as submit):
                _validate_submit(submit, earlier, config, ("steps", index, "submit"))
                earlier[submit.id] = submit
            case Action(close_session=str(name)) if all(each.session != name for each in earlier.values()):
                raise Invalid(("steps", index), f"no request has opened the session `{name}`; submit one first")
            case Action(subject=str(name)) if name not in earlier:
                raise Invalid(("steps", index), f"no request `{name}` has been submitted; submit it first")
            case Action(save_slot=str()) if not config.family.is_opaque:
                raise Invalid(("steps", index), "only a live server has slots; write `family: server`")
            case Action(save_slot=str(name)):
                saved_slots.add(name)
            case Action(restore_slot=str(name)) if name not in saved_slots:
                raise Invalid(("steps", index), f"no slot has been saved as `{name}`; save it first")
            case Action(evict=str()) if config.family.is_opaque:
                pass
            case Action(lose_storage=str()) if not config.windowed:
                raise Invalid(("steps", index), "this family stores whole pages; use `evict: storage`")
            case Action(lose_storage=str(name)) if name not in stored_components(config):
                raise Invalid(
                    ("steps", index), f"this family has no `{name}`; {suggest(name, stored_components(config))}"
                )
            case Action(evict="storage") | Action(damage_storage=int()) | Action(lose_storage=str()) if (
                not config.has_storage
            ):
                raise Invalid(("steps", index), f"there is no storage tier; set `{config.storage_switch}`")
    if not earlier:
        raise Invalid(("steps",), "there is no request to check; add a `submit` step")
    if not models_of(case):
        needs = ", ".join(sorted(features_of(case) & WITNESS_FEATURES)) or f"the family {case.family}"
        raise Invalid(("models",), f"only the witness has {needs}; write `models: [witness]`")
    _validate_size(case)


def is_valid(case: Case) -> bool:
    try:
        validate(case)
    except Invalid:
        return False
    return True


def stored_components(config: Config) -> list[StoredComponent]:
    """Those that `lose_storage` can name."""
    return [name for name in get_args(StoredComponent) if any(name == each.name for each in config.family.components)]


def refuse_if_too_long(case: Case, models: Collection[ModelName], path: Path) -> None:
    """Apart from the rest, since it matters only if the real model is to run."""
    if (
        "real" in models
        and not FAMILIES[case.family].is_opaque
        and max(case.request_lengths()) > MAX_REAL_REQUEST_TOKENS
    ):
        limit = f"the real model's limit of {MAX_REAL_REQUEST_TOKENS} tokens"
        raise UsageError(f"{path}: a request passes {limit}; write `models: [witness]`")


def _validate_size(case: Case) -> None:
    lengths = case.request_lengths()
    num_steps = sum(step.step or 0 for step in case.steps if step != "drain")
    for amount, what, limit, fix in (
        (max(lengths), "tokens in one request", MAX_REQUEST_TOKENS, "shorten it"),
        (sum(lengths), "tokens", MAX_CASE_TOKENS, "split the case, or use `hybridcheck trace`"),
        (num_steps, "scheduler steps", MAX_SCHEDULER_STEPS, "use `drain`"),
    ):
        if amount > limit:
            raise Invalid(("steps",), f"{amount} {what} pass the limit of {limit}; {fix}")


def _validate_submit(submit: Submit, earlier: dict[str, Submit], config: Config, place: Place) -> None:
    if submit.id in earlier:
        raise Invalid((*place, "id"), f"`{submit.id}` is already used; give each request its own id")
    for index, segment in enumerate(submit.prompt):
        if isinstance(segment, Verbatim) and segment.output and segment.output not in earlier:
            raise Invalid((*place, "prompt", index), f"no request `{segment.output}` comes earlier; submit it first")
    length = prompt_length(submit, earlier)
    if not length:
        raise Invalid((*place, "prompt"), "the prompt is empty; give it at least one token")
    total = length + submit.max_new_tokens
    limits = {"device_tokens": config.device_tokens, "max_req_total_len": config.max_request_tokens}
    for key, limit in config.spelled(limits).items():
        if total > limit:
            raise Invalid(place, f"prompt and output take {total} tokens and {key} is {limit}; raise {key}")
    if submit.num_output_tokens > submit.max_new_tokens:
        raise Invalid(
            (*place, "stop_at"), f"there are only {submit.max_new_tokens} output tokens; raise max_new_tokens"
        )
    if "route" in submit.fail:
        raise Invalid((*place, "fail"), "a router only holds a request; write `delay: {route: [steps]}`, or abort it")
    if "load" in submit.delay or submit.fail.get("load"):
        key = "delay" if "load" in submit.delay else "fail"
        raise Invalid((*place, key), "a request has one load, which takes no time; write `fail: {load: 0}`, or drop it")
    if submit.accept and not config.mtp_step:
        [key] = config.spelled({"mtp_step": 0})
        raise Invalid((*place, "accept"), f"there are no drafts to accept; set {key} above 0")
