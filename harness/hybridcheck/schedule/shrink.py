"""Makes a failing case smaller by editing the case itself, so that it works on written cases too."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from hybridcheck.core.documents import Invalid
from hybridcheck.schedule.case import Action, Case, Step, Submit, Verbatim
from hybridcheck.schedule.validation import validate


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """A case that still fails, and from which no single step, option or config key can be taken."""

    def fails(candidate: Case) -> bool:
        try:
            validate(candidate)
        except Invalid:
            return False
        return still_fails(candidate)

    while True:
        before = case
        size = len(case.steps) // 2
        while size:
            # From the end, since what follows the failure can always go.
            for start in range(len(case.steps) - size, -1, -size):
                if len((candidate := _without(case, start, start + size)).steps) < len(case.steps) and fails(candidate):
                    case = candidate
            size //= 2
        while simpler := next(filter(fails, _simplifications(case)), None):
            case = simpler
        if case == before:
            return case


def without_expectations(case: Case) -> Case:
    steps = (
        Action(submit=replace(step.submit, expect=None, expect_decode=None))
        if step != "drain" and step.submit
        else step
        for step in case.steps
    )
    return replace(case, steps=tuple(steps))


def _without(case: Case, start: int, end: int) -> Case:
    """Also drops the steps that name a dropped request. A prompt gets a stream in place of its output."""
    gone = replace(case, steps=case.steps[start:end]).submits()
    steps: list[Step] = []
    for step in case.steps[:start] + case.steps[end:]:
        if isinstance(step, Action) and (submit := step.submit):
            prompt = tuple(
                (part.output, gone[part.output].max_new_tokens)
                if isinstance(part, Verbatim) and part.output is not None and part.output in gone
                else part
                for part in submit.prompt
            )
            steps.append(Action(submit=replace(submit, prompt=prompt)))
        elif step == "drain" or (step.abort or step.pause) not in gone:
            steps.append(step)
    return replace(case, steps=tuple(steps))


def _simplifications(case: Case) -> Iterator[Case]:
    for key in case.config:
        # Capacity and page sizes default to real sizes, which would make the case slower and no clearer.
        if not key.endswith(("_size", "_num", "device_tokens", "sliding_window", "compress_ratios")):
            yield replace(case, config={other: value for other, value in case.config.items() if other != key})
    for index, step in enumerate(case.steps):
        if isinstance(step, Action) and step.step and (more := _next_count(case, index)):
            yield replace(case, steps=(*case.steps[:index], Action(step=step.step + more), *case.steps[index + 2 :]))
        if isinstance(step, Action) and step.submit:
            for submit in _plainer(step.submit):
                yield replace(case, steps=(*case.steps[:index], Action(submit=submit), *case.steps[index + 1 :]))


def _next_count(case: Case, index: int) -> int | None:
    following = case.steps[index + 1 : index + 2]
    return next((step.step for step in following if isinstance(step, Action)), None)


def _plainer(submit: Submit) -> Iterator[Submit]:
    plain = Submit(id=submit.id, prompt=submit.prompt, max_new_tokens=1)
    for name in submit.__struct_fields__:
        if getattr(submit, name) != getattr(plain, name):
            yield replace(submit, **{name: getattr(plain, name)})
    if len(submit.delay) > 1:
        yield from (replace(submit, delay={link: steps}) for link, steps in submit.delay.items())
    if len(submit.prompt) > 1:
        yield replace(submit, prompt=submit.prompt[:-1])
