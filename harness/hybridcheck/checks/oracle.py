"""The reference model for one case, asked once about each sequence however many modes need the answer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hybridcheck.schedule.case import Case, Segment
from hybridcheck_reference.config import Config, DeepseekV4Config, MlaConfig, ModelName
from hybridcheck_reference.deepseek_v4 import DeepseekV4
from hybridcheck_reference.events import Request
from hybridcheck_reference.mla import Mla
from hybridcheck_reference.model import Model, Pass
from hybridcheck_reference.qwen import Qwen
from hybridcheck_reference.weights import VOCAB_SIZE, hashed_words
from hybridcheck_reference.witness import V4Witness, Witness

Tokens = NDArray[np.int64]


@lru_cache(maxsize=8)
def reference_model(config: Config, name: ModelName) -> Model:
    if isinstance(config, DeepseekV4Config):
        return V4Witness(config) if name == "witness" else DeepseekV4(config)
    if name == "witness":
        return Witness(config)
    return Mla() if isinstance(config, MlaConfig) else Qwen(config)


class Oracle:
    def __init__(self, case: Case, model: ModelName) -> None:
        self.config = case.settings()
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
