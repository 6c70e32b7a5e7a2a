"""A schedule as plain data. Written, generated and shrunk cases are all of this one type."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from hybridcheck_reference.config import MAX_TOKENS, Config, ModelName, config_class
from hybridcheck_reference.events import Link, StoredComponent, Tier
from hybridcheck_reference.weights import VOCAB_SIZE

FORMAT = 1
MAX_STEPS = 100_000
MAX_VOCAB_SIZE = 1 << 18  # Gemma's. Only a prompt has IDs from VOCAB_SIZE on

Mode = Literal["normal", "pd"]
Name = Annotated[str, Meta(min_length=1, max_length=200)]
Length = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Small = Annotated[int, Meta(ge=0, le=10_000)]


class Strict(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Verbatim(Strict, frozen=True, kw_only=True):
    """Literal token IDs, the reference's whole output for an earlier request, a media item, or an edited stream."""

    tokens: tuple[Annotated[int, Meta(ge=0, lt=MAX_VOCAB_SIZE)], ...] | None = None
    output: Name | None = None
    media: Name | None = None
    stream: Name | None = None
    length: Tokens | None = None  # of the media item, or of the stream
    start: Length | None = None  # the position in the stream. Left out, it is that in the prompt
    plus: Annotated[int, Meta(ge=0, le=MAX_VOCAB_SIZE - VOCAB_SIZE)] = 0  # added to each of the stream's IDs

    def __post_init__(self) -> None:
        num_sources = sum(source is not None for source in (self.tokens, self.output, self.media, self.stream))
        if num_sources != 1 or bool(self.media or self.stream) != bool(self.length):
            forms = "[stream, length], {tokens: [...]}, {output: id}, {media: name, length: n}"
            raise ValueError(f"a segment needs one source; write {forms} or {{stream: name, length: n}}")
        if not self.stream and (self.start is not None or self.plus):
            raise ValueError("only a stream has `start` and `plus`; write {stream: name, length: n, start: position}")

    @property
    def has_large_ids(self) -> bool:
        return bool(self.plus) or max(self.tokens or [0]) >= VOCAB_SIZE


Segment = tuple[Name, Length] | Verbatim


class Expect(Strict, frozen=True, kw_only=True):
    device: Length | None = None
    host: Length | None = None
    storage: Length | None = None


class Submit(Strict, frozen=True, kw_only=True):
    id: Name
    prompt: tuple[Segment, ...]
    max_new_tokens: Annotated[int, Meta(ge=1, le=10_000)]
    namespace: str = ""
    accept: tuple[Small, ...] = ()
    delay: dict[Link, tuple[Small, ...]] = {}
    fail: dict[Link, Small] = {}
    expect: Expect | None = None
    expect_decode: Expect | None = None
    lora: str = ""
    stop_at: Tokens | None = None  # that output token of the reference's, counted from 1, is its stop token
    priority: Annotated[int, Meta(ge=-10_000, le=10_000)] = 0
    session: str = ""

    @property
    def num_output_tokens(self) -> int:
        return self.stop_at or self.max_new_tokens

    @property
    def has_media(self) -> bool:
        return any(isinstance(segment, Verbatim) and segment.media for segment in self.prompt)

    @property
    def has_large_ids(self) -> bool:
        return any(isinstance(segment, Verbatim) and segment.has_large_ids for segment in self.prompt)


class Span(Strict, frozen=True, kw_only=True):
    """So many of a request's tokens."""

    id: Name
    tokens: Tokens


class Action(Strict, frozen=True, kw_only=True):
    submit: Submit | None = None
    step: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    abort: Name | None = None
    pause: Name | None = None
    evict: Tier | None = None
    damage_storage: Annotated[int, Meta(ge=0)] | None = None
    lose_storage: StoredComponent | None = None
    save_slot: Name | None = None
    restore_slot: Name | None = None
    until: Span | None = None
    rewind: Span | None = None
    flush: Literal["device"] | None = None
    close_session: Name | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in msgspec.structs.astuple(self)) != 1:
            raise ValueError(f"a step does exactly one thing; give each `-` one of {', '.join(self.__struct_fields__)}")

    @property
    def subject(self) -> str | None:
        """The request that it disrupts or waits for."""
        return span.id if (span := self.rewind or self.until) else self.abort or self.pause


Step = Literal["drain"] | Action


class Case(Strict, frozen=True, kw_only=True):
    format: int
    family: str
    config: dict[str, Any] = {}
    models: Annotated[tuple[ModelName, ...], Meta(min_length=1)] = ("witness", "real")
    modes: Annotated[tuple[Mode, ...], Meta(min_length=1)] = ("normal", "pd")
    requires: tuple[str, ...] = ()
    steps: Annotated[tuple[Step, ...], Meta(max_length=MAX_STEPS)]
    policy: str | None = None  # whose keys `config` has, and whose hits `expect` and `requires` describe

    def settings(self) -> Config:
        return msgspec.convert(self.config, config_class(self.family, self.policy))

    def submits(self) -> dict[str, Submit]:
        return {step.submit.id: step.submit for step in self.steps if isinstance(step, Action) and step.submit}

    def actions(self) -> list[Action]:
        return [step for step in self.steps if isinstance(step, Action)]

    def request_lengths(self) -> list[int]:
        """Each request's prompt and output."""
        submits = self.submits()
        return [prompt_length(submit, submits) + submit.max_new_tokens for submit in submits.values()]


def segment_length(segment: Segment, earlier: dict[str, Submit]) -> int:
    if isinstance(segment, tuple):
        return segment[1]
    return earlier[segment.output].num_output_tokens if segment.output else segment.length or len(segment.tokens or ())


def prompt_length(submit: Submit, earlier: dict[str, Submit]) -> int:
    return sum(segment_length(segment, earlier) for segment in submit.prompt)


def what_is_asked(submit: Submit) -> tuple[object, ...]:
    """All that its tokens follow from, for a golden's hash. Those that were stored before a key existed still fit."""
    asked = (submit.id, submit.prompt, submit.max_new_tokens)
    if submit.lora or submit.stop_at:
        return (*asked, (submit.lora, submit.stop_at))
    return asked


def with_submits(case: Case, submits: Iterable[Submit]) -> Case:
    """These take the places of the case's own, in order."""
    new = iter(submits)
    steps = (Action(submit=next(new)) if step != "drain" and step.submit else step for step in case.steps)
    return replace(case, steps=tuple(steps))


def without_expectations(case: Case) -> Case:
    submits = (replace(submit, expect=None, expect_decode=None) for submit in case.submits().values())
    return replace(with_submits(case, submits), requires=())


def under_policy(case: Case, policy: str | None) -> Case:
    """The same schedule in another policy's keys. None is the family's default."""
    wanted = config_class(case.family, policy)
    if wanted is config_class(case.family, case.policy):
        return case
    return replace(case, policy=policy, config=msgspec.to_builtins(wanted.like(case.settings())))
