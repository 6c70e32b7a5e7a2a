"""The reference model for one case, asked once about each sequence however many modes need the answer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hybridcheck.execution.trace import Plan
from hybridcheck.schedule.case import Case, Mode, Segment
from hybridcheck_reference.config import ModelName
from hybridcheck_reference.events import Request
from hybridcheck_reference.model import Pass
from hybridcheck_reference.models import reference_model
from hybridcheck_reference.weights import VOCAB_SIZE, hashed_words

Tokens = NDArray[np.int64]


class Oracle:
    def __init__(self, case: Case, model: ModelName) -> None:
        self.case, self.config, self._name = case, case.settings(), model
        self.model = reference_model(self.config, model)
        self.requests: dict[str, Request] = {}
        self._passes: dict[bytes, Pass] = {}
        self._outputs: dict[tuple[bytes, int], list[int]] = {}
        for submit in case.submits().values():
            parts, position = [], 0
            for segment in submit.prompt:
                parts.append(self._tokens(segment, position))
                position += len(parts[-1])
            prompt = np.concatenate(parts)
            script = tuple(self._generate(prompt, submit.max_new_tokens)) if self.config.mtp_step else ()
            self.requests[submit.id] = Request(
                submit.id,
                prompt,
                submit.max_new_tokens,
                submit.namespace,
                script,
                submit.accept,
                submit.delay,
                submit.fail,
            )

    def plan(self, mode: Mode) -> Plan:
        return Plan(self.config, self._name, mode, self.case.steps, self.requests)

    def run(self, request: str, output: Sequence[int]) -> Pass:
        """The cells of the request's prompt followed by `output`."""
        tokens = np.concatenate([self.requests[request].prompt, np.array(output, np.int64)])
        key = tokens.tobytes()
        if key not in self._passes:
            self._passes[key] = self.model.run(tokens)
        return self._passes[key]

    def output(self, request: str, guess: Sequence[int] = ()) -> list[int]:
        """All of the request's greedy tokens."""
        return self._generate(self.requests[request].prompt, self.requests[request].max_new_tokens, guess)

    def _generate(self, prompt: Tokens, count: int, guess: Sequence[int] = ()) -> list[int]:
        key = (prompt.tobytes(), count)
        if key not in self._outputs:
            self._outputs[key] = self.model.generate(prompt, count, guess)
        return self._outputs[key]

    def _tokens(self, segment: Segment, position: int) -> Tokens:
        if isinstance(segment, tuple):
            stream, length = segment
            return (hashed_words(f"stream {stream}", length, start=position) % VOCAB_SIZE).astype(np.int64)
        return np.array(self.output(segment.output) if segment.output else segment.tokens, np.int64)
