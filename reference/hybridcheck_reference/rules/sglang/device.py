"""The device tier: Full pages in a tree, some with a window page or a checkpoint. All counts here are of pages."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import ceil, inf

from hybridcheck_reference.config import SGLangConfig, WindowConfig
from hybridcheck_reference.rules.base import Impossible
from hybridcheck_reference.rules.host_pages import Key, Transfer
from hybridcheck_reference.rules.prompts import Prefix
from hybridcheck_reference.rules.sglang.states import STATE, States


@dataclass
class SglangTreeNode:
    parent: Prefix | None
    origin: str
    last_used: int = 0
    num_hits: int = 0


@dataclass
class Resident:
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
        if isinstance(config, WindowConfig):
            self.window_pages = ceil(config.sliding_window / config.page_size)
            self.num_windows = ceil(config.window_tokens / config.page_size) if config.window_tokens else inf
        self.keeps_windows, self.paths, self.before_eviction = keeps_windows, paths, before_eviction
        self.nodes: dict[Prefix, SglangTreeNode] = {}
        self.windows: dict[Prefix, None] = {}  # least recently used first; any other node is a tombstone
        self.residents: dict[str, Resident] = {}
        self.states = States(config.checkpoint_slots, lambda prefix: self.nodes[prefix].parent)
        self.needs_states = config.recurrent
        self.pinned: dict[Transfer | str, list[Key]] = {}  # what offloads are still reading, and what sessions keep
        self._clock = count(1)

    def has(self, key: Key) -> bool:
        return key[1] in (self.nodes if key[0] == "kv" else self.windows if key[0] == "swa" else self.states.in_tree)

    def is_resumable(self, prefix: Prefix | None) -> bool:
        """No tombstone within one window of the node's end, and a checkpoint there."""
        if self.needs_states and prefix not in self.states.in_tree:
            return False
        for _ in range(self.window_pages):
            if prefix is None:
                break
            if prefix not in self.windows:
                return False
            prefix = self.nodes[prefix].parent
        return True

    def walk(self, resident: Resident, limit: int) -> int:
        """How many pages match, at most `limit`. Marks those past the anchor as used."""
        depth = resident.anchor
        while depth < limit and resident.prefixes[depth] in self.nodes:
            self.nodes[resident.prefixes[depth]].last_used = next(self._clock)
            depth += 1
        return depth

    def move_window(self, resident: Resident, first: int) -> None:
        """Starts the resident's window at that page, with whatever pages the tree has for it."""
        resident.retired, resident.borrowed = first, set()
        for page in range(first, resident.shared):
            if resident.prefixes[page] in self.windows:
                self._borrow(resident, page)

    def retire_before(self, resident: Resident, first: int) -> None:
        resident.retired = max(resident.retired, first)
        resident.borrowed = {page for page in resident.borrowed if page >= first}

    def allocate(self, resident: Resident, num_pages: int) -> None:
        """Evicts the least recently used leaves for Full pages, and then the least recently used window pages."""
        while len(self.nodes) + self._own_full() + num_pages - resident.allocated > self.num_full:
            if not (leaves := self._leaves()):
                raise Impossible(f"gave request {resident.name} Full pages when none could be had")
            self._evict(min(leaves, key=lambda prefix: self.nodes[prefix].last_used))
            self.paths["device eviction"] += 1
        resident.allocated = num_pages
        while len(self.windows) + self._own_windows() > self.num_windows:
            held = self._held("swa")
            if (victim := next((prefix for prefix in self.windows if prefix not in held), None)) is None:
                raise Impossible(f"gave request {resident.name} window pages when none could be had")
            self._strip(victim)
            self.paths["window eviction"] += 1

    def checkpoint(self, resident: Resident, num_pages: int) -> bool:
        """In the slot of the resident's last one, if it still has that. There is none if every slot is held."""
        if resident.name not in self.states.own and self.states.is_full:
            if (victim := self.states.victim(self._held(STATE))) is None:
                return False
            self._drop_state(victim)
            self.paths["checkpoint eviction"] += 1
        self.states.own[resident.name] = num_pages
        return True

    def has_room(self, num_full: int, num_windows: int) -> bool:
        return (
            len(self._held("kv")) + self._own_full() + num_full <= self.num_full
            and len(self._held("swa")) + self._own_windows() + num_windows <= self.num_windows
        )

    def insert(self, resident: Resident, num_pages: int) -> None:
        """An existing node wins, but a tombstone adopts the resident's window page."""
        for page in range(resident.anchor, num_pages):
            prefix = resident.prefixes[page]
            is_tombstone = prefix in self.nodes and prefix not in self.windows
            node = self.nodes.setdefault(
                prefix, SglangTreeNode(resident.prefixes[page - 1] if page else None, resident.name)
            )
            node.last_used = next(self._clock)
            if self.keeps_windows and page >= resident.retired:
                self.paths["tombstone revived"] += is_tombstone
                self._borrow(resident, page)
            if self.states.own.get(resident.name) == page + 1:
                del self.states.own[resident.name]
                self.states.use(prefix)
        resident.shared = num_pages

    def flush(self) -> None:
        while leaves := self._leaves():
            self._evict(min(leaves, key=lambda prefix: self.nodes[prefix].last_used))

    def _borrow(self, resident: Resident, page: int) -> None:
        resident.borrowed.add(page)
        self.windows.pop(resident.prefixes[page], None)
        self.windows[resident.prefixes[page]] = None

    def _evict(self, prefix: Prefix) -> None:
        self.before_eviction(("kv", prefix), self.nodes[prefix].origin)
        if prefix in self.windows:
            self._strip(prefix)
        if prefix in self.states.in_tree:
            self._drop_state(prefix)
        del self.nodes[prefix]

    def _drop_state(self, prefix: Prefix) -> None:
        self.before_eviction((STATE, prefix), self.nodes[prefix].origin)
        del self.states.in_tree[prefix]

    def _strip(self, prefix: Prefix) -> None:
        self.before_eviction(("swa", prefix), self.nodes[prefix].origin)
        del self.windows[prefix]

    def _leaves(self) -> set[Prefix]:
        return set(self.nodes) - self._held("kv") - {node.parent for node in self.nodes.values()}

    def _held(self, kind: str) -> set[Prefix]:
        held = {prefix for keys in self.pinned.values() for page_kind, prefix in keys if page_kind == kind}
        if kind != STATE:  # they have copied their checkpoints
            for resident in self.residents.values():
                held.update(
                    resident.prefixes[page] for page in (range(resident.shared) if kind == "kv" else resident.borrowed)
                )
        return held

    def _own_full(self) -> int:
        return sum(resident.allocated - resident.shared for resident in self.residents.values())

    def _own_windows(self) -> int:
        return sum(len(resident.own_windows()) for resident in self.residents.values())
