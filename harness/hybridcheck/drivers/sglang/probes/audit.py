"""Who owns each page, state slot and row of a node."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hybridcheck.session import Probe, Row, Subscriber, after, before
from hybridcheck.simulator.world import world
from hybridcheck_reference.events import Audit, Pool, Tally

from ..memory import FREE, page_kind_of
from ..node import Server
from ..options import STATE_SLOTS_PER_REQUEST
from ..v4_pools import Slots
from .steps import row_of

TREE = "the tree"
POOL_NAMES = {"kv": "Full pages", "window": "window pages", "state": "state slots"}


class Auditor(Probe[Server]):
    needs = ("steps", "restores")

    def attach(self) -> None:
        scheduler, self._memory, self._page = self.node.scheduler, self.node.memory, self.config.page_size
        self._tree, self._allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
        self._were_free: dict[str, Any] = {}
        self._host_sizes, self._host_tallies = self._free_on_host(), list[Tally]()
        after(self.node, "evict", self._count_host_slots)
        self._router = Subscriber(self.role, self.emit)
        self._publishes = self.config.enable_kv_cache_events and self.node.number == 0
        if self._publishes:
            before(
                scheduler.kv_events_publisher.kv_event_publisher, "publish", lambda events: self._router.hear(events)
            )

    def leak(self) -> None:
        self._allocator.alloc(self._page)

    def before_forward(self, rows: Sequence[Row]) -> None:
        tree, taken = self._tree, self._memory.num_taken
        self.node.note_use("device_tokens", taken("kv") - tree.full_evictable_size(), self._page)
        if self.config.windowed:
            [window] = (each for each in tree.tree_components if page_kind_of(each) == "swa")
            evictable = tree.tree_core.component_evictable_size(window)
            self.node.note_use("window_tokens", taken("window") - evictable, self._page)
        if self.config.recurrent:
            states = taken("state") - tree.mamba_evictable_size()
            self.node.note_use("max_mamba_cache_size", states, least=STATE_SLOTS_PER_REQUEST)

    def is_idle(self) -> bool:
        """SGLang calls itself idle while the host slots of an abandoned prefetch are still queued to be freed."""
        if not (self.node.has_host and self._tree.enable_storage):
            return True
        controller = self._tree.cache_controller
        releases = [controller.host_mem_release_queue, *controller.extra_host_mem_release_queues.values()]
        return all(queue.empty() for queue in [controller.ack_prefetch_queue, *releases])

    def _count_host_slots(self, tier: str) -> None:
        """The tree lists no host slots. So they are counted once an idle node has evicted all: none may be held."""
        if tier == "host" and self.node.deployment.is_idle() and not len(self._tree.all_values_flatten()):
            free, sizes = self._free_on_host(), self._host_sizes.items()
            self._host_tallies = [Tally(f"free host slots ({name})", free[name], size) for name, size in sizes]

    def audit(self, audit: Audit) -> None:
        tree, memory = self._tree, self._memory
        owners, readers, states, rows = {TREE: _array(tree.all_values_flatten())}, {}, {}, {}
        for tracked in (each for each in self.node.requests.values() if each.req):
            name, kv, gap = f"request {tracked.name}", tracked.req.kv, tracked.gap
            if (row := row_of(tracked)) is not None:
                slots = memory.table[row, : kv.kv_allocated_len].astype(np.int64)
                owners[name] = slots[max(kv.cache_protected_len, gap.stop if gap else 0) :]
                readers[name], rows[name] = self._pages(slots[: gap.start] if gap else slots), [row - 1]
            held = [_array(each) for each in (kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer) if each is not None]
            states[name] = [slot - 1 for each in held for slot in each.tolist() if slot >= 0]
        tallies = [
            Tally("tokens in the tree", tree.full_evictable_size() + tree.full_protected_size(), len(owners[TREE]))
        ]
        pools = {"kv": self._pool("kv", {name: self._pages(each) for name, each in owners.items()}, readers)}
        if self.config.windowed:
            mapped = {name: memory.places("window", memory.checked(slots)) for name, slots in owners.items()}
            pages = {name: np.unique(slots[slots > 0] // self._page) - 1 for name, slots in mapped.items()}
            pools["window"] = self._pool("window", pages, {})
        if memory.states:
            cached = _array(tree.all_mamba_values_flatten())
            pools["state"] = self._pool("state", {TREE: cached - 1, **states}, {})
            tallies.append(
                Tally("states in the tree", tree.mamba_evictable_size() + tree.mamba_protected_size(), len(cached))
            )
        if not world.is_busy:
            for kind, pool in pools.items():
                self._poison(kind, pool)
        if self._publishes and self.node.has_just_rested:  # and so has published all
            num_pages = len(owners[TREE]) // self._page
            tallies.append(Tally("blocks that its KV events announce", self._router.num_device_blocks, num_pages))
        free_rows = [row - 1 for row in memory.rows.free_slots]
        audit.pools.extend([*pools.values(), Pool("request rows", len(memory.table) - 1, {FREE: free_rows, **rows})])
        audit.tallies.extend([*self._host_tallies, *tallies])
        self._host_tallies = []

    def _free_on_host(self) -> dict[str, int]:
        free = {}
        if self.node.has_host:
            for entry in self._tree.cache_controller.mem_pool_host.entries:
                with suppress(NotImplementedError):  # V4's compressor states take the window's slots
                    free[str(entry.name)] = entry.host_pool.available_size()
        return free

    def _pages(self, slots: Slots) -> Slots:
        """Page 0 is padding, so it is counted as -1, which nobody may own."""
        return np.asarray(slots[:: self._page] // self._page - 1)

    def _pool(self, kind: str, owners: dict[str, Any], readers: dict[str, Slots]) -> Pool:
        capacity, unused = self._memory.pool_of(kind)
        return Pool(POOL_NAMES[kind], capacity, unused | owners, readers)

    def _poison(self, kind: str, pool: Pool) -> None:
        is_free = np.isin(np.arange(pool.capacity), pool.owners[FREE], kind="table")
        if len(new := np.flatnonzero(is_free & ~self._were_free.get(kind, is_free))):
            self._memory.poison(kind, new + 1)
        self._were_free[kind] = is_free


def _array(tensor: Any) -> Slots:
    return np.array(tensor.numpy(), np.int64).reshape(-1)


PROBE = Auditor
