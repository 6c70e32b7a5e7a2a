"""Exact names for prefixes. Tokens are compared, never hashed, so a target's hash collision cannot recur here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hybridcheck_reference.config import Config, LightLLMConfig
from hybridcheck_reference.events import Request
from hybridcheck_reference.weights.witness import model_inputs

Prefix = int


@dataclass(frozen=True)
class Prompt:
    length: int
    final_length: int  # with all of its output
    cacheable: int
    prefixes: dict[int, Prefix]  # by the position where each page ends


class Prompts(dict[str, Prompt]):
    def __init__(self, config: Config, shorten: Callable[[bytes], bytes] = bytes) -> None:
        """`shorten` is for more pages than can be kept. It must never give two of them the same bytes."""
        self.config, self._shorten = config, shorten
        self._names: dict[tuple[Prefix | str, bytes], Prefix] = {}

    def add(self, request: Request, output: Sequence[int] = ()) -> None:
        page, length = self.config.page_tokens, len(request.prompt)
        tokens = np.concatenate([model_inputs(request), np.array(output, np.int64)])
        cacheable = len(tokens) // page * page
        if isinstance(self.config, LightLLMConfig):  # neither output, nor the last token, whose logits are needed
            cacheable = min((length - 1) // page, self.config.token_hash_list_size) * page
        prefixes: dict[int, Prefix] = {}
        for end in range(page, cacheable + 1, page):
            before = prefixes.get(end - page, request.namespace)
            identity = (before, self._shorten(tokens[end - page : end].tobytes()))
            prefixes[end] = self._names.setdefault(identity, len(self._names))
        num_outputs = len(output) if request.stop_token in output else request.max_new_tokens
        self[request.id] = Prompt(length, length + num_outputs, cacheable, prefixes)
