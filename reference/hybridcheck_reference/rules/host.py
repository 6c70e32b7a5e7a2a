"""The host tier and the storage tier behind it."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from hybridcheck_reference.config import Config, LinearFullConfig
from hybridcheck_reference.events import Link
from hybridcheck_reference.rules.device import Tenant
from hybridcheck_reference.rules.prompts import Prefix, Prompt


@dataclass
class Page:
    end: int
    ready: bool = False
    pins: int = 0


class HostRules:
    def __init__(self, config: Config, num_pages: int, paths: Counter[str]) -> None:
        self.config, self.num_pages, self.paths = config, num_pages, paths
        self.keeps_tails = isinstance(config, LinearFullConfig) and not config.disable_linear_att_small_page_cpu_cache
        self.pages: dict[Prefix, Page] = {}  # unpinned ones are replaced in this order
        self.stored: dict[Prefix, bool] = {}  # whether the file is intact
        self.found: dict[str, list[Prefix]] = {}  # pinned from a request's arrival to its admission
        self.fetched: dict[str, int] = {}  # how many of those came from storage
        self.in_flight: dict[tuple[str, Link], list[Prefix]] = {}
        self._due_backup: set[str] = set()

    def arrive(self, request: str, prompt: Prompt) -> None:
        """Pins the leading run of the prompt's pages, and starts to fetch the run that continues it in storage."""
        ends = self._page_ends(prompt)
        on_host = list(takewhile(lambda end: self._is_ready(prompt.prefixes[end]), ends))
        in_storage = list(takewhile(lambda end: prompt.prefixes[end] in self.stored, ends[len(on_host) :]))
        self.found[request] = self._pin(prompt, on_host)
        if claimed := self._pin(prompt, in_storage):
            self.in_flight[request, "prefetch"] = claimed

    def take_found(self, request: str) -> tuple[int, int]:
        """Unpins the request's pages. Returns how far they reach without those from storage, and with them."""
        found, fetched = self.found.pop(request, []), self.fetched.pop(request, 0)
        ends = [0, *(self.pages[prefix].end for prefix in found)]
        self._unpin(found)
        return ends[-1 - fetched], ends[-1]

    def retire(self, request: str, tenant: Tenant) -> None:
        """Starts the offload of every page that the request has completed and has a checkpoint for."""
        ends = [end for end in self._page_ends(tenant.prompt) if end <= tenant.position]
        if ends and ends[-1] % self.config.big_page_tokens and not (self.keeps_tails and tenant.has_small_checkpoint):
            ends.pop()
        if claimed := self._pin(tenant.prompt, ends):
            self.in_flight[request, "offload"] = claimed
            if self.config.enable_disk_cache and ends[-1] >= self.config.disk_cache_prompt_limit_length:
                self._due_backup.add(request)

    def settle(self, request: str, link: Link, ok: bool) -> bool:
        """Ends a transfer. `ok` is the schedule's verdict; the result also counts damaged files."""
        prefixes = self.in_flight.pop((request, link))
        if ok and link == "prefetch":
            ok = self._read_files(prefixes)
        if ok:
            for prefix in prefixes:
                self.pages[prefix].ready = True
                if link == "backup":
                    self.stored.setdefault(prefix, True)
        if ok and link == "prefetch":
            self.found[request] += prefixes
            self.fetched[request] = len(prefixes)
        elif ok and link == "offload" and request in self._due_backup:
            self.in_flight[request, "backup"] = prefixes
        else:
            self._unpin(prefixes)
        return ok

    def flush(self) -> None:
        self.pages = {prefix: page for prefix, page in self.pages.items() if page.pins}

    def _read_files(self, prefixes: list[Prefix]) -> bool:
        """Reading stops at the first missing or damaged file, and a damaged one is deleted."""
        for prefix in prefixes:
            if not self.pages[prefix].ready and not self.stored.get(prefix):
                self.paths["damaged file"] += self.stored.pop(prefix, None) is not None
                return False
        return True

    def _page_ends(self, prompt: Prompt) -> list[int]:
        """Big pages, then a tail. A tail therefore serves only a prompt with the same cacheable length."""
        size = self.config.big_page_tokens
        return [min(start + size, prompt.cacheable) for start in range(0, prompt.cacheable, size)]

    def _is_ready(self, prefix: Prefix) -> bool:
        return prefix in self.pages and self.pages[prefix].ready

    def _pin(self, prompt: Prompt, ends: list[int]) -> list[Prefix]:
        """Pins as many leading pages as fit, making the missing ones."""
        pinned = []
        for end in ends:
            prefix = prompt.prefixes[end]
            if prefix not in self.pages and len(self.pages) == self.num_pages:
                victim = next((other for other, page in self.pages.items() if not page.pins), None)
                if victim is None:
                    break
                del self.pages[victim]
                self.paths["host eviction"] += 1
            self.pages.setdefault(prefix, Page(end)).pins += 1
            pinned.append(prefix)
        return pinned

    def _unpin(self, prefixes: list[Prefix]) -> None:
        """Pages rejoin the queue in prompt order, so a prompt's first page is the first to be replaced."""
        for prefix in prefixes:
            page = self.pages.pop(prefix)
            page.pins -= 1
            if page.pins or page.ready:
                self.pages[prefix] = page
