"""A request's life on one worker."""

from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from hybridcheck_engine.memory import NO_SLOTS
from hybridcheck_reference.config import MAX_TOKENS, Config, LightLLMConfig
from hybridcheck_reference.events import Hits, Reason, Request
from hybridcheck_reference.weights.witness import model_inputs

if TYPE_CHECKING:
    from hybridcheck_engine.tree import PageNode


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
        self.inputs = np.concatenate([model_inputs(request), self.tokens[self.num_tokens :]])

        self.keys: dict[int, bytes] = {}  # by where a page ends; a key names the whole prefix
        self._page_tokens = page = config.page_tokens
        self._hash = xxhash.xxh3_128(xxhash.xxh3_128_digest(repr((identity, self._root_keys())).encode()))
        self._caches_output = not isinstance(config, LightLLMConfig)
        if isinstance(config, LightLLMConfig):  # the last token gets no key, because it is always computed
            self._add_keys(min(self.num_tokens - 1, config.token_hash_list_size * page))
        else:
            self._add_keys(self.num_tokens)
        self.num_cacheable_tokens = len(self.keys) * page

        self.stage = Stage.WAITING
        self.reason: Reason | None = None
        self.hits = Hits()
        self.slots = NO_SLOTS  # by position; the first `num_shared_tokens` are the tree's
        self.path: list[PageNode] = []  # the nodes that it holds
        self.position = 0  # tokens whose state is in place
        self.anchor: PageNode | None = None  # the last of them at admission
        self.branch_point = 0  # how far its tokens matched, whether or not it could resume there
        self.num_counted_tokens = 0  # the nodes up to here have counted it as a hit
        self.storage_start = MAX_TOKENS  # what it loads from here on was fetched for it from storage
        self.num_verify_steps = 0
        self.num_in_flight = 0  # transfers and steps that must end before its memory can go
        self.num_to_rewind = 0  # before its next step is planned

    @property
    def num_shared_tokens(self) -> int:
        return self.path[-1].end if self.path else 0

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens

    @property
    def has_stopped(self) -> bool:
        return self.num_output_tokens > 0 and self.tokens.item(self.num_tokens - 1) == self.request.stop_token

    @property
    def has_all_output(self) -> bool:
        return self.num_output_tokens == self.request.max_new_tokens or self.has_stopped

    def append(self, tokens: list[int]) -> None:
        new = slice(self.num_tokens, self.num_tokens + len(tokens))
        self.tokens[new] = self.inputs[new] = tokens
        self.num_tokens += len(tokens)
        if self._caches_output:
            self._add_keys(self.num_tokens)
        if self.has_all_output:
            self.reason = self.reason or ("stop" if self.has_stopped else "length")

    def _root_keys(self) -> list[object]:
        """Tagged, or an adapter would share with the namespace of the same name."""
        return [("namespace", self.request.namespace), ("adapter", self.request.lora)]

    def _media_keys(self, start: int, end: int) -> list[object]:
        """What tells the placeholders of a page apart."""
        return [item for item in self.request.media if item.start < end and start < item.start + item.length]

    def _add_keys(self, limit: int) -> None:
        page = self._page_tokens
        for end in range((len(self.keys) + 1) * page, limit + 1, page):
            self._hash.update(self.tokens[end - page : end].tobytes())
            if self.request.media:
                for key in self._media_keys(end - page, end):
                    self._hash.update(repr(key).encode())
            self.keys[end] = self._hash.digest()
