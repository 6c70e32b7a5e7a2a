"""The edits that make a case simpler. They work on the case itself, so on written ones too."""

from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.structs import replace

from hybridcheck.schedule.case import Action, Case, Segment, Step, Submit, Verbatim, with_submits


def simpler(case: Case) -> Iterator[Case]:
    """With fewer steps, then with fewer options and config keys, then with shorter prompts. Not all may run."""
    return chain(_fewer_steps(case), _simplifications(case), _shorter(case))


def _fewer_steps(case: Case) -> Iterator[Case]:
    size = len(case.steps) // 2
    while size:
        # From the end, since what follows the failure can always go.
        yield from (_without(case, start, start + size) for start in range(len(case.steps) - size, -1, -size))
        size //= 2


def _shorter(case: Case) -> Iterator[Case]:
    """Each stream is halved in all prompts at once, so that those that were equal stay equal."""
    submits = case.submits().values()
    parts = (part for submit in submits for part in submit.prompt if isinstance(part, tuple))
    for stream in dict.fromkeys(name for name, length in parts if length > 1):
        yield with_submits(case, (_halved(submit, stream) for submit in submits))
    if any(submit.has_media for submit in submits):
        yield without_media(case)
        if (edited := with_submits(case, (_with_media(submit, _half_as_long) for submit in submits))) != case:
            yield edited


def without_media(case: Case) -> Case:
    """Each item becomes the stream of its name."""
    return with_submits(
        case, (_with_media(submit, lambda name, length: (name, length)) for submit in case.submits().values())
    )


def _with_media(submit: Submit, edit: Callable[[str, int], Segment]) -> Submit:
    prompt = (
        edit(part.media, part.length) if isinstance(part, Verbatim) and part.media and part.length else part
        for part in submit.prompt
    )
    return replace(submit, prompt=tuple(prompt))


def _half_as_long(name: str, length: int) -> Segment:
    return Verbatim(media=name, length=(length + 1) // 2)


def _halved(submit: Submit, stream: str) -> Submit:
    prompt = (
        (stream, (part[1] + 1) // 2) if isinstance(part, tuple) and part[0] == stream else part
        for part in submit.prompt
    )
    return replace(submit, prompt=tuple(prompt))


def _without(case: Case, start: int, end: int) -> Case:
    """Also drops the steps that name a dropped request. A prompt gets a stream in place of its output."""
    gone = replace(case, steps=case.steps[start:end]).submits()
    steps: list[Step] = []
    sessions: set[str | None] = {None}
    for step in case.steps[:start] + case.steps[end:]:
        if isinstance(step, Action) and (submit := step.submit):
            prompt = tuple(
                (part.output, gone[part.output].num_output_tokens)
                if isinstance(part, Verbatim) and part.output is not None and part.output in gone
                else part
                for part in submit.prompt
            )
            steps.append(Action(submit=replace(submit, prompt=prompt)))
            sessions.add(submit.session)
        elif step == "drain" or (step.subject not in gone and step.close_session in sessions):
            steps.append(step)
    return replace(case, steps=tuple(steps))


def _simplifications(case: Case) -> Iterator[Case]:
    for key in case.config:
        # Capacity and page sizes default to real sizes, which would make the case slower and no clearer.
        if not key.endswith(("_size", "_num", "device_tokens", "sliding_window", "compress_ratios", "_interval")):
            yield replace(case, config={other: value for other, value in case.config.items() if other != key})
    for key in ("namespace", "lora", "session"):  # on all at once, since requests that share must go on sharing
        if len(users := [submit for submit in case.submits().values() if getattr(submit, key)]) > 1:
            yield with_submits(
                case, (replace(each, **{key: ""}) if each in users else each for each in case.submits().values())
            )
    for index, step in enumerate(case.steps):
        for verb in ("rewind", "until"):
            if isinstance(step, Action) and (span := getattr(step, verb)) and span.tokens > 1:
                shorter = replace(step, **{verb: replace(span, tokens=span.tokens // 2)})
                yield replace(case, steps=(*case.steps[:index], shorter, *case.steps[index + 1 :]))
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
    if submit.max_new_tokens > 3:
        yield replace(
            submit,
            max_new_tokens=(count := submit.max_new_tokens // 2),
            stop_at=submit.stop_at and min(submit.stop_at, count),
        )
    if len(submit.delay) > 1:
        yield from (replace(submit, delay={link: steps}) for link, steps in submit.delay.items())
    if len(submit.prompt) > 1:
        yield replace(submit, prompt=submit.prompt[:-1])
