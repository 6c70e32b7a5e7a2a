"""The device tier: Full pages in a tree, some of them with a window page. Everything here counts whole pages."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import ceil, inf

from hybridcheck_reference.config import DeepseekV4Config, SGLangConfig
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.host_pages import Key, Transfer
from hybridcheck_reference.rules.prompts import Prefix


@dataclass
class Node:
    parent: Prefix | None
    origin: str
    last_used: int = 0
    num_hits: int = 0


@dataclass
class Tenant:
    """A request that has memory on the device."""

    name: str
    prefixes: list[Prefix]  # by page
    anchor: int = 0  # its walks start here
    shared: int = 0  # Full pages [0, shared) are the tree's
    allocated: int = 0  # Full pages [shared, allocated) are its own
    retired: int = 0  # it has window pages [retired, allocated)
    borrowed: set[int] = field(default_factory=set)  # those of them that are the tree's

    def own_windows(self) -> set[int]:
        return set(range(self.retired, self.allocated)) - self.borrowed


class WindowDevice:
    def __init__(
        self,
        config: SGLangConfig,
        keeps_windows: bool,
        paths: Counter[str],
        before_eviction: Callable[[Key, str], None],
    ) -> None:
        self.num_full = ceil(config.device_tokens / config.page_size)
        self.num_windows, self.window_pages = inf, 0
        if isinstance(config, DeepseekV4Config):
            self.num_windows, self.window_pages = (
                config.num_window_pages,
                ceil(config.sliding_window / config.page_size),
            )
        self.keeps_windows, self.paths, self.before_eviction = keeps_windows, paths, before_eviction
        self.nodes: dict[Prefix, Node] = {}
        self.windows: dict[Prefix, None] = {}  # least recently used first; any other node is a tombstone
        self.tenants: dict[str, Tenant] = {}
        self.copying: dict[Transfer, list[Key]] = {}  # what offloads are still reading
        self._clock = count(1)

    def has(self, key: Key) -> bool:
        return key[1] in (self.nodes if key[0] == "kv" else self.windows)

    def is_resumable(self, prefix: Prefix | None) -> bool:
        """No tombstone within one window of the node's end."""
        for _ in range(self.window_pages):
            if prefix is None:
                break
            if prefix not in self.windows:
                return False
            prefix = self.nodes[prefix].parent
        return True

    def walk(self, tenant: Tenant, limit: int) -> int:
        """How many pages match, at most `limit`. Marks those past the anchor as used."""
        depth = tenant.anchor
        while depth < limit and tenant.prefixes[depth] in self.nodes:
            self.nodes[tenant.prefixes[depth]].last_used = next(self._clock)
            depth += 1
        return depth

    def move_window(self, tenant: Tenant, first: int) -> None:
        """Starts the tenant's window at that page, with whatever pages the tree has for it."""
        tenant.retired, tenant.borrowed = first, set()
        for page in range(first, tenant.shared):
            if tenant.prefixes[page] in self.windows:
                self._borrow(tenant, page)

    def retire_before(self, tenant: Tenant, first: int) -> None:
        tenant.retired = max(tenant.retired, first)
        tenant.borrowed = {page for page in tenant.borrowed if page >= first}

    def allocate(self, tenant: Tenant, num_pages: int) -> None:
        """Evicts the least recently used leaves for Full pages, and then the least recently used window pages."""
        while len(self.nodes) + self._own_full() + num_pages - tenant.allocated > self.num_full:
            if not (leaves := self._leaves()):
                raise Impossible(f"gave request {tenant.name} Full pages when none could be had")
            self._evict(min(leaves, key=lambda prefix: self.nodes[prefix].last_used))
            self.paths["device eviction"] += 1
        tenant.allocated = num_pages
        while len(self.windows) + self._own_windows() > self.num_windows:
            held = self._held("swa")
            if (victim := next((prefix for prefix in self.windows if prefix not in held), None)) is None:
                raise Impossible(f"gave request {tenant.name} window pages when none could be had")
            self._strip(victim)
            self.paths["window eviction"] += 1

    def has_room(self, num_full: int, num_windows: int) -> bool:
        return (
            len(self._held("kv")) + self._own_full() + num_full <= self.num_full
            and len(self._held("swa")) + self._own_windows() + num_windows <= self.num_windows
        )

    def insert(self, tenant: Tenant, num_pages: int) -> None:
        """An existing node wins, but a tombstone adopts the tenant's window page."""
        for page in range(tenant.anchor, num_pages):
            prefix = tenant.prefixes[page]
            is_tombstone = prefix in self.nodes and prefix not in self.windows
            node = self.nodes.setdefault(prefix, Node(tenant.prefixes[page - 1] if page else None, tenant.name))
            node.last_used = next(self._clock)
            if self.keeps_windows and page >= tenant.retired:
                self.paths["tombstone revived"] += is_tombstone
                self._borrow(tenant, page)
        tenant.shared = num_pages

    def flush(self) -> None:
        while leaves := self._leaves():
            self._evict(min(leaves, key=lambda prefix: self.nodes[prefix].last_used))

    def _borrow(self, tenant: Tenant, page: int) -> None:
        tenant.borrowed.add(page)
        self.windows.pop(tenant.prefixes[page], None)
        self.windows[tenant.prefixes[page]] = None

    def _evict(self, prefix: Prefix) -> None:
        self.before_eviction(("kv", prefix), self.nodes[prefix].origin)
        if prefix in self.windows:
            self._strip(prefix)
        del self.nodes[prefix]

    def _strip(self, prefix: Prefix) -> None:
        self.before_eviction(("swa", prefix), self.nodes[prefix].origin)
        del self.windows[prefix]

    def _leaves(self) -> set[Prefix]:
        return set(self.nodes) - self._held("kv") - {node.parent for node in self.nodes.values()}

    def _held(self, kind: str) -> set[Prefix]:
        held = {prefix for keys in self.copying.values() for page_kind, prefix in keys if page_kind == kind}
        for tenant in self.tenants.values():
            held.update(tenant.prefixes[page] for page in (range(tenant.shared) if kind == "kv" else tenant.borrowed))
        return held

    def _own_full(self) -> int:
        return sum(tenant.allocated - tenant.shared for tenant in self.tenants.values())

    def _own_windows(self) -> int:
        return sum(len(tenant.own_windows()) for tenant in self.tenants.values())
