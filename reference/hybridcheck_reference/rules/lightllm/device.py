"""The device tier: chunk cuts, checkpoints, match, release, eviction and slot stealing."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Literal

from hybridcheck_reference.config import LightLLMConfig, LinearFullConfig
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.prompts import Prefix, Prompt


@dataclass
class LightllmTreeNode:
    parent: Prefix | None
    start: int
    end: int
    resumable: bool = False
    last_used: int = 0


@dataclass
class Resident:
    """A request that has memory on the device."""

    prompt: Prompt
    held: list[Prefix] = field(default_factory=list)
    shared: int = 0  # tokens [0, shared) are the tree's
    allocated: int = 0  # tokens [shared, allocated) are its own
    position: int = 0  # tokens [0, position) are in place
    ahead: int = 0  # it keeps slots up to here, whatever its position
    has_small_checkpoint: bool = False


class DeviceRules:
    def __init__(self, config: LightLLMConfig, big_page_tokens: int, paths: Counter[str]) -> None:
        self.config = config
        self.page, self.big_page = config.page_tokens, big_page_tokens
        self.small_slots = config.linear_att_cache_size if isinstance(config, LinearFullConfig) else 0
        self.paths = paths
        self.nodes: dict[Prefix, LightllmTreeNode] = {}
        self.residents: dict[str, Resident] = {}
        self._clock = count(1)

    def available_tokens(self) -> int:
        """Free tokens, and those that eviction could free."""
        return self.config.pool_tokens - self._private_tokens() - self._size(self._held())

    def match(self, request: str, prompt: Prompt) -> int:
        """Admits the request at the longest prefix that has both its KV and a checkpoint."""
        path: list[Prefix] = []
        position = 0
        while True:
            ends = [position + self.big_page] if position % self.big_page == 0 else []
            found = [end for end in [*ends, position + self.page] if prompt.prefixes.get(end) in self.nodes]
            if not found:
                break
            position = found[0]
            path.append(prompt.prefixes[position])
            self.nodes[path[-1]].last_used = next(self._clock)
        while path and not self.nodes[path[-1]].resumable:
            path.pop()

        hit = self._size(set(path))
        resident = self.residents[request] = Resident(prompt, path, hit, hit, hit)
        tail = hit % self.big_page
        if tail and self.big_page <= self.config.max_request_tokens:
            # The request may outgrow these small pages, so it takes a copy of them and holds only big ones.
            if self.available_tokens() > tail:
                self._make_room(tail)
            else:
                resident.allocated = resident.position = hit - tail
                self.paths["tail fallback"] += 1
            resident.held, resident.shared = path[: hit // self.big_page], hit - tail
        return resident.position

    def chunk_end(self, request: str, total_tokens: int) -> int:
        resident = self.residents[request]
        end = min(total_tokens, resident.position + self.config.chunked_prefill_size)
        if self.config.recurrent:
            end = min(end, (resident.position // self.big_page + 1) * self.big_page)
            if resident.position < resident.prompt.cacheable:
                end = min(end, resident.prompt.cacheable)
        return end

    def allocate(self, request: str, num_tokens: int) -> None:
        self._make_room(num_tokens)
        self.residents[request].allocated += num_tokens

    def checkpoint(self, request: str) -> Literal["big", "small"] | None:
        """Takes the checkpoint that is due after a prefill chunk, if any."""
        resident = self.residents[request]
        if not self.config.recurrent or resident.position > resident.prompt.cacheable:
            return None
        if resident.position % self.big_page == 0:
            return "big"
        if resident.position < resident.prompt.cacheable:
            return None
        in_tree = [node for node in self.nodes.values() if node.resumable and node.end % self.big_page]
        if len(in_tree) + sum(other.has_small_checkpoint for other in self.residents.values()) == self.small_slots:
            if not in_tree:
                return None
            min(in_tree, key=lambda node: node.last_used).resumable = False
            self.paths["slot steal"] += 1
        resident.has_small_checkpoint = True
        return "small"

    def release(self, request: str) -> None:
        """Finish, abort and pause all end here. Only now can others hit what the request computed."""
        resident = self.residents.pop(request)
        cacheable = resident.prompt.cacheable
        last_big = cacheable // self.big_page * self.big_page
        if not self.config.recurrent:
            end = min(cacheable, resident.position // self.page * self.page)
        elif resident.has_small_checkpoint:
            end = cacheable
        else:
            end = last_big if last_big <= resident.position else 0
        if end <= resident.shared:
            return

        big_until = min(end, last_big)
        cuts = [*range(0, big_until, self.big_page), *range(big_until, end + 1, self.page)]
        for start, stop in pairwise(cuts):
            new = LightllmTreeNode(resident.prompt.prefixes.get(start), start, stop)
            node = self.nodes.setdefault(resident.prompt.prefixes[stop], new)
            node.resumable |= stop <= big_until or stop == end
            node.last_used = next(self._clock)

    def flush(self) -> None:
        held = self._held()
        self.nodes = {prefix: node for prefix, node in self.nodes.items() if prefix in held}

    def _make_room(self, num_tokens: int) -> None:
        """Evicts whole unreferenced leaves: those that nobody could resume from first, then the least recently used."""
        while self.config.pool_tokens - self._private_tokens() - self._size(set(self.nodes)) < num_tokens:
            kept = self._held() | {node.parent for node in self.nodes.values()}
            leaves = [(node.resumable, node.last_used, key) for key, node in self.nodes.items() if key not in kept]
            if not leaves:
                raise Impossible(f"took {num_tokens} slots when only {self.available_tokens()} could be had")
            del self.nodes[min(leaves)[-1]]
            self.paths["device eviction"] += 1

    def _held(self) -> set[Prefix]:
        return {prefix for resident in self.residents.values() for prefix in resident.held}

    def _size(self, prefixes: set[Prefix]) -> int:
        return sum(self.nodes[prefix].end - self.nodes[prefix].start for prefix in prefixes)

    def _private_tokens(self) -> int:
        return sum(resident.allocated - resident.shared for resident in self.residents.values())
