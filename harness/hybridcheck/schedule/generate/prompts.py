"""Edits of a prompt's segments. A stream's tokens follow from their positions, so one can be cut anywhere."""

from collections.abc import Iterator

from hybridcheck.schedule.case import Segment, Submit, Verbatim, segment_length
from hybridcheck.schedule.generate.templates import MediaTemplate

Prompt = tuple[Segment, ...]
Earlier = dict[str, Submit]


def head(prompt: Prompt, num_tokens: int, earlier: Earlier) -> Prompt:
    """An output or a media item that the end falls in is kept whole."""
    kept: list[Segment] = []
    for segment in prompt:
        if num_tokens > 0:
            kept.append((segment[0], min(segment[1], num_tokens)) if isinstance(segment, tuple) else segment)
        num_tokens -= segment_length(segment, earlier)
    return tuple(kept)


def rest(prompt: Prompt, start: int, filler: str, earlier: Earlier) -> Iterator[Segment]:
    """`filler` takes the place of an output or a media item that `start` falls in."""
    for segment in prompt:
        length = segment_length(segment, earlier)
        if start <= 0:
            yield segment
        elif start < length:
            yield (segment[0] if isinstance(segment, tuple) else filler, length - start)
        start -= length


def length_of(prompt: Prompt, earlier: Earlier) -> int:
    return sum(segment_length(segment, earlier) for segment in prompt)


def first_stream(prompt: Prompt) -> str:
    return next((segment[0] for segment in prompt if isinstance(segment, tuple)), "s0")


def with_media(prompt: Prompt, template: MediaTemplate, start: int, earlier: Earlier) -> Prompt:
    """Renaming or splitting an item leaves every token as it was, so only the cache's keys can tell."""
    items = [
        (index, each.media, each.length)
        for index, each in enumerate(prompt)
        if isinstance(each, Verbatim) and each.media and each.length
    ]
    if items and template.edit != "add":
        index, name, length = items[template.length % len(items)]
        sizes = (length // 2, length - length // 2) if template.edit == "split" and length > 1 else (length,)
        name = name if len(sizes) > 1 else template.name if template.name != name else "z"
        return (*prompt[:index], *(Verbatim(media=name, length=size) for size in sizes), *prompt[index + 1 :])
    before = head(prompt, start, earlier)
    after = rest(prompt, length_of(before, earlier) + template.length, first_stream(prompt), earlier)
    return (*before, Verbatim(media=template.name, length=template.length), *after)
