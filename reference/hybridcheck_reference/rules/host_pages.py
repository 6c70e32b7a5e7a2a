"""Pages on the host, the files behind them, and the transfers that have them pinned."""

from collections import Counter
from dataclasses import dataclass

from hybridcheck_reference.events import Link
from hybridcheck_reference.rules.prompts import Prefix

Key = tuple[str, Prefix]  # the kind of page, and the prefix that it ends
Transfer = tuple[str, Link, int]  # a request's first, second, ... on that link


@dataclass
class Page:
    ready: bool = False
    pins: int = 0


class HostPages:
    def __init__(self, pages_per_kind: int, paths: Counter[str]) -> None:
        self.pages_per_kind, self.paths = pages_per_kind, paths
        self.pages: dict[Key, Page] = {}  # unpinned ones are replaced in this order
        self.stored: dict[Key, bool] = {}  # whether the file is intact
        self.in_flight: dict[Transfer, list[Key]] = {}
        self._num_started: Counter[tuple[str, Link]] = Counter()

    def is_ready(self, key: Key) -> bool:
        return key in self.pages and self.pages[key].ready

    def pin(self, key: Key) -> bool:
        """Makes the page if it is missing. False if there is no room."""
        if key not in self.pages:
            alike = [other for other in self.pages if other[0] == key[0]]
            if len(alike) == self.pages_per_kind:
                victim = next((other for other in alike if not self.pages[other].pins), None)
                if victim is None:
                    return False
                del self.pages[victim]
                self.paths["host eviction"] += 1
        self.pages.setdefault(key, Page()).pins += 1
        return True

    def unpin(self, keys: list[Key]) -> None:
        """Pages rejoin the queue in the given order."""
        for key in keys:
            page = self.pages.pop(key)
            page.pins -= 1
            if page.pins or page.ready:
                self.pages[key] = page

    def start(self, request: str, link: Link, keys: list[Key]) -> Transfer:
        transfer = (request, link, self._num_started[request, link])
        self._num_started[request, link] += 1
        self.in_flight[transfer] = keys
        return transfer

    def land(self, transfer: Transfer, ok: bool) -> tuple[list[Key], bool]:
        """Returns the pages, still pinned, and whether the transfer succeeded."""
        keys, link = self.in_flight.pop(transfer), transfer[1]
        ok = ok and (link != "prefetch" or self._read_files(keys))
        if ok:
            for key in keys:
                self.pages[key].ready = True
                if link == "backup":
                    self.stored.setdefault(key, True)
        return keys, ok

    def flush(self) -> None:
        self.pages = {key: page for key, page in self.pages.items() if page.pins}

    def damage(self) -> None:
        self.stored.update(dict.fromkeys(self.stored, False))

    def lose(self, page_kind: str) -> None:
        for key in [key for key in self.stored if key[0] == page_kind]:
            del self.stored[key]

    def _read_files(self, keys: list[Key]) -> bool:
        """Reading stops at the first missing or damaged file, and a damaged one is deleted."""
        for key in keys:
            if not self.pages[key].ready and not self.stored.get(key):
                self.paths["damaged file"] += self.stored.pop(key, None) is not None
                return False
        return True
