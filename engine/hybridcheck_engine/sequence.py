"""A request's life on one worker."""

from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from hybridcheck_engine.memory import NO_SLOTS
from hybridcheck_reference.config import Config
from hybridcheck_reference.events import Hits, Reason, Request

if TYPE_CHECKING:
    from hybridcheck_engine.tree import Node


class Stage(Enum):
    WAITING = auto()
    RECEIVING = auto()  # on a decode worker, until the prompt's state is there
    RUNNING = auto()
    PAUSING = auto()  # its memory goes as soon as no transfer names it
    PAUSED = auto()
    RETIRED = auto()


class Sequence:
    def __init__(self, request: Request, config: Config, identity: str) -> None:
        self.request, self.id = request, request.id
        self.num_prompt_tokens = self.num_tokens = len(request.prompt)
        self.tokens = np.concatenate([request.prompt, np.zeros(request.max_new_tokens, np.int64)])

        # A key names a whole prefix. The last token has none, because it is always computed.
        self.keys: dict[int, bytes] = {}
        page = config.page_tokens
        running = xxhash.xxh3_128(xxhash.xxh3_128_digest(f"{identity}\0{request.namespace}".encode()))
        for end in range(page, self.num_prompt_tokens, page)[: config.token_hash_list_size]:
            running.update(request.prompt[end - page : end].tobytes())
            self.keys[end] = running.digest()
        self.num_cacheable_tokens = len(self.keys) * page

        self.stage = Stage.WAITING
        self.reason: Reason | None = None
        self.hits = Hits()
        self.slots = NO_SLOTS  # by position; the first `num_shared_tokens` are the tree's
        self.path: list[Node] = []  # the nodes that it holds
        self.position = 0  # tokens whose state is in place
        self.num_verify_steps = 0
        self.num_in_flight = 0  # transfers that must end before its memory can go

    @property
    def num_shared_tokens(self) -> int:
        return self.path[-1].end if self.path else 0

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens

    def append(self, tokens: list[int]) -> None:
        self.tokens[self.num_tokens : self.num_tokens + len(tokens)] = tokens
        self.num_tokens += len(tokens)
        if self.num_output_tokens == self.request.max_new_tokens:
            self.reason = self.reason or "length"
