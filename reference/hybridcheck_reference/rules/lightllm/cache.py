"""The host tier and the storage tier, around the device."""

from collections import Counter
from itertools import takewhile
from typing import Literal

from hybridcheck_reference.config import MAX_TOKENS, LightLLMConfig, LinearFullConfig
from hybridcheck_reference.events import Hits, Role
from hybridcheck_reference.rules.base import Contents, Rules
from hybridcheck_reference.rules.host_pages import HostPages, Key, Transfer
from hybridcheck_reference.rules.lightllm.device import DeviceRules
from hybridcheck_reference.rules.prompts import Prompts


class LightLLMRules(Rules):
    def __init__(self, config: LightLLMConfig, role: Role, prompts: Prompts, paths: Counter[str]) -> None:
        super().__init__(prompts)
        self.config = config
        # A decode worker is sent only the final recurrent state, so it could never fill a big page's checkpoint.
        no_big_pages = role == "decode" and config.recurrent
        self.device = DeviceRules(config, 2 * MAX_TOKENS if no_big_pages else config.big_page_tokens, paths)
        self.host = HostPages(0 if role == "decode" else config.host_pages, paths)
        self._keeps_tails = isinstance(config, LinearFullConfig) and not config.disable_linear_att_small_page_cpu_cache
        self._found: dict[str, list[Key]] = {}  # pinned from a request's arrival to its admission
        self._num_on_host: dict[str, int] = {}  # the rest of those came from storage
        self._due_backup: set[str] = set()

    def arrive(self, request: str) -> None:
        """Pins the leading run of the prompt's pages, and starts to fetch the run that continues it in storage."""
        keys = list(self._pages(request).values())
        on_host = list(takewhile(self.host.is_ready, keys))
        in_storage = list(takewhile(self.host.stored.__contains__, keys[len(on_host) :]))
        self._found[request], self._num_on_host[request] = self._pin(on_host), len(on_host)
        if claimed := self._pin(in_storage):
            self.host.start(request, "prefetch", claimed)

    def match(self, request: str) -> int:
        position = self.device.match(request, self.prompts[request])
        self.hits.setdefault(request, Hits(device=position))
        return position

    def load(self, request: str, ok: bool = True) -> int:
        """Extends the device hit with host pages, if that is worth a copy and there is room."""
        position, found, ends = self.position(request), self._found.pop(request, []), [0, *self._pages(request)]
        host_end, end = ends[self._num_on_host.pop(request, 0)], ends[len(found)]
        self.host.unpin(found)
        worth_it = self.prompts[request].length >= self.config.cpu_cache_min_prompt_tokens
        if not (worth_it and self.config.cpu_cache_min_load_tokens <= end - position <= self.device.available_tokens()):
            return position
        self.allocate(request, end - position)
        if not ok:
            return position
        self.advance(request, end)
        self.hits[request] = Hits(position, max(0, host_end - position), end - max(host_end, position))
        return end

    def reserve(self, request: str) -> int:
        self.allocate(request, self.prompts[request].length - self.position(request))
        return self.position(request)

    def receive(self, request: str) -> None:
        self.advance(request, self.prompts[request].length)

    def position(self, request: str) -> int:
        return self.device.residents[request].position

    def chunk_end(self, request: str) -> int:
        return self.device.chunk_end(request, self.num_tokens[request])

    def allocate(self, request: str, num_tokens: int) -> None:
        resident = self.device.residents[request]
        in_hand = max(0, resident.ahead - resident.position)
        self.device.allocate(request, max(0, num_tokens - in_hand))

    def hold(self, request: str, end: int) -> None:
        resident = self.device.residents[request]
        self.device.allocate(request, max(0, end - resident.allocated))
        resident.ahead = end

    def advance(self, request: str, position: int) -> None:
        resident = self.device.residents[request]
        resident.position, resident.allocated = position, max(position, resident.ahead)

    def after_prefill(self, request: str) -> Literal["big", "small"] | None:
        return self.device.checkpoint(request)

    def retire(self, request: str) -> None:
        """Starts the offload of every page that the request has completed and has a checkpoint for."""
        if not (resident := self.device.residents.get(request)):
            return
        pages = self._pages(request)
        ends = [end for end in pages if end <= resident.position]
        if (
            ends
            and ends[-1] % self.config.big_page_tokens
            and not (self._keeps_tails and resident.has_small_checkpoint)
        ):
            ends.pop()
        if claimed := self._pin([pages[end] for end in ends]):
            self.host.start(request, "offload", claimed)
            if self.config.has_storage and ends[-1] >= self.config.disk_cache_prompt_limit_length:
                self._due_backup.add(request)

    def release(self, request: str, is_complete: bool) -> None:
        self.host.unpin(self._found.pop(request, []))
        if request in self.device.residents:
            self.device.release(request)

    def settle(self, transfer: Transfer, ok: bool) -> bool:
        """Pages are unpinned in prompt order, so a prompt's first page is the first to be replaced."""
        request, link, _ = transfer
        keys, ok = self.host.land(transfer, ok)
        if ok and link == "prefetch":
            self._found[request] += keys
        elif ok and link == "offload" and request in self._due_backup:
            self.host.start(request, "backup", keys)
        else:
            self.host.unpin(keys)
        return ok

    def flush_device(self) -> None:
        self.device.flush()

    def device_contents(self) -> Contents:
        return {("device", "kv", prefix): node.resumable for prefix, node in self.device.nodes.items()}

    def _pages(self, request: str) -> dict[int, Key]:
        """By where they end: big pages, then a tail, which therefore serves only the same cacheable length."""
        prompt, size = self.prompts[request], self.config.big_page_tokens
        ends = (min(start + size, prompt.cacheable) for start in range(0, prompt.cacheable, size))
        return {end: ("kv", prompt.prefixes[end]) for end in ends}

    def _pin(self, keys: list[Key]) -> list[Key]:
        """Pins as many leading pages as fit."""
        return list(takewhile(self.host.pin, keys))
