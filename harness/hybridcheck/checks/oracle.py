"""The reference model for one case, asked once about each sequence however many modes need the answer."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.case import Case, Mode, Segment, Submit, Verbatim
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Media, Request
from hybridcheck_reference.model import Pass
from hybridcheck_reference.models import reference_model
from hybridcheck_reference.weights import MEDIA_TOKEN, VOCAB_SIZE, hashed_words
from hybridcheck_reference.weights.witness import model_inputs

Tokens = NDArray[np.int64]
SAME_KEYS = ("id", "max_new_tokens", "namespace", "accept", "delay", "fail", "lora", "priority", "session")


class Oracle:
    def __init__(self, case: Case, model: ModelName) -> None:
        self.case, self.config, self._name = case, case.settings(), model
        self.model = reference_model(self.config, model)
        self.requests: dict[str, Request] = {}
        self._passes: dict[bytes, Pass] = {}
        self._outputs: dict[bytes, list[int]] = {}
        self._submits = case.submits()
        for submit in self._submits.values():
            self.requests[submit.id] = self._request(submit)

    def plan(self, mode: Mode) -> Plan:
        return Plan(self.config, self._name, mode, self.case.steps, self.requests)

    def run(self, request: str, output: Sequence[int]) -> Pass:
        """The cells of the request's prompt followed by `output`."""
        tokens = np.concatenate([model_inputs(self.requests[request]), np.array(output, np.int64)])
        key = tokens.tobytes()
        if key not in self._passes:
            self._passes[key] = self.model.run(tokens)
        return self._passes[key]

    def run_on(self, request: str) -> Pass:
        """The cells of its right output, and of as much more as two steps that overshoot could compute."""
        own = self.requests[request]
        return self.run(request, self._generate(own, own.max_new_tokens + 2 * (self.config.mtp_step + 1)))

    def output(self, request: str, guess: Sequence[int] = ()) -> list[int]:
        """All of the request's greedy tokens. Its stop token may also come before its `stop_at`."""
        tokens = self._generate(self.requests[request], self._submits[request].num_output_tokens, guess)
        stop = self.requests[request].stop_token
        return tokens if stop is None else tokens[: tokens.index(stop) + 1]

    def _request(self, submit: Submit) -> Request:
        parts, media, position = [], [], 0
        for segment in submit.prompt:
            parts.append(self._tokens(segment, position))
            if isinstance(segment, Verbatim) and segment.media:
                media.append(Media(segment.media, position, len(parts[-1])))
            position += len(parts[-1])
        same = {key: getattr(submit, key) for key in SAME_KEYS}
        request = Request(prompt=np.concatenate(parts), media=tuple(media), **same)
        # Drafts go on past a stop, since a drafter does not know of it.
        script = self._generate(request, submit.max_new_tokens) if self.config.mtp_step else []
        stop = (script or self._generate(request, submit.stop_at))[submit.stop_at - 1] if submit.stop_at else None
        return replace(request, script=tuple(script), stop_token=stop)

    def _generate(self, request: Request, count: int, guess: Sequence[int] = ()) -> list[int]:
        inputs = model_inputs(request)
        if len(known := self._outputs.get(key := inputs.tobytes(), [])) < count:
            self._outputs[key] = self.model.generate(inputs, count, guess or known)
        return self._outputs[key][:count]

    def _tokens(self, segment: Segment, position: int) -> Tokens:
        if isinstance(segment, tuple):
            return _stream_tokens(*segment, position)
        if segment.stream and segment.length:
            start = position if segment.start is None else segment.start
            return _stream_tokens(segment.stream, segment.length, start) + segment.plus
        if name := segment.output:
            return np.array(self._generate(self.requests[name], self._submits[name].num_output_tokens), np.int64)
        return np.array([MEDIA_TOKEN] * segment.length if segment.length else segment.tokens, np.int64)


def _stream_tokens(stream: str, length: int, start: int) -> Tokens:
    return (hashed_words(f"stream {stream}", length, start=start) % VOCAB_SIZE).astype(np.int64)
