"""Prompts that differ from a cached one as little as a prompt can, in the ways that a weak key would miss."""

from collections.abc import Iterator

from hybridcheck.schedule.case import Segment, Verbatim, segment_length
from hybridcheck.schedule.generate import prompts
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.prompts import Earlier, Prompt

LOOKALIKE_BYTES = 8
# Each leaves a token's low 12, 15, 16 or 17 bits as they were.
HIGH_BITS = (1 << 17, 1 << 17, 3 << 16, 1 << 16, 1 << 15, 63 << 12)


def lookalikes(prompt: Prompt, earlier: Earlier, page: int, choices: Choices, has_large_ids: bool) -> Iterator[Prompt]:
    """Each is edited in one page and goes on as before, so a false hit has a checkpoint to end at."""
    streams = [
        segment[0] if isinstance(segment, tuple) else ""
        for segment in prompt
        for _ in range(segment_length(segment, earlier))
    ]
    # The pages that can be hit, and whose tokens are all one stream's.
    starts = [at for at in range(0, len(streams) - page, page) if streams[at] and len({*streams[at : at + page]}) == 1]
    if not starts:
        return

    def edited(start: int, *segments: Segment) -> Prompt:
        end = start + prompts.length_of(segments, earlier)
        return (*prompts.head(prompt, start, earlier), *segments, *prompts.rest(prompt, end, "", earlier))

    def copy(start: int, length: int = 1) -> Verbatim:
        return Verbatim(stream=streams[start], start=start, length=length)

    start, other = choices.pick(*starts[:256]), choices.pick(*starts[:256])
    inner, edge = start + choices.pick(*range(min(page, 256))), start + choices.pick(page - 1, 0)
    plus = choices.pick(*HIGH_BITS)
    if page > 1:
        first = min(inner, start + page - 2)
        yield edited(first, copy(first + 1), copy(first))
    yield edited(edge, ("lookalike", 1))
    if other != start:
        yield edited(start, copy(other, page))
    if has_large_ids:
        yield edited(inner, Verbatim(stream=streams[inner], length=1, plus=plus))
