"""Who owns each page, state slot and row of a node."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hybridcheck.drivers.sglang.memory import Memory
from hybridcheck.drivers.sglang.node import Node
from hybridcheck.drivers.sglang.requests import Tracked
from hybridcheck.session.hooks import before
from hybridcheck.session.kv_events import Subscriber
from hybridcheck.targets.sglang.v4_pools import Slots
from hybridcheck_reference.events import Audit, Event, Pool, Role, Tally

FREE, TREE = "the free list", "the tree"


class Auditor:
    def __init__(self, node: Node, memory: Memory, role: Role, tell: Callable[[Event], None]) -> None:
        self._node, self._memory, self._role, self._page = node, memory, role, memory.config.page_size
        self._were_free: dict[str, Any] = {}
        self._host_sizes, self._router = self._free_on_host(), Subscriber(role, tell)
        if memory.config.enable_kv_cache_events:
            before(node.scheduler.kv_events_publisher.kv_event_publisher, "publish", self._router.hear)

    def audit(self, requests: Iterable[Tracked], gaps: dict[int, range], may_poison: bool) -> Audit:
        """`gaps` are the positions that a decode node has promised, and has not yet put in a request's row."""
        tree, allocator, memory = self._node.tree, self._node.allocator, self._memory
        has_tree = hasattr(tree, "all_values_flatten")  # before 0.5.22, a node with no radix cache has another class
        owners = {TREE: _array(tree.all_values_flatten() if has_tree else torch.empty(0))}
        readers, states, rows = {}, {}, {}
        for tracked in (each for each in requests if each.req):
            name, kv = f"request {tracked.request.id}", tracked.req.kv
            if tracked.row is not None:
                slots, gap = memory.table[tracked.row, : kv.kv_allocated_len].astype(np.int64), gaps.get(tracked.number)
                owners[name] = slots[max(kv.cache_protected_len, gap.stop if gap else 0) :]
                readers[name], rows[name] = self._pages(slots[: gap.start] if gap else slots), [tracked.row - 1]
            held = [_array(each) for each in (kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer) if each is not None]
            states[name] = [slot - 1 for each in held for slot in each.tolist() if slot >= 0]
        tallies = [
            Tally("tokens in the tree", tree.full_evictable_size() + tree.full_protected_size(), len(owners[TREE]))
        ]
        full = getattr(allocator, "full_attn_allocator", allocator)
        pools = {
            "kv": self._ledger("Full pages", full, {name: self._pages(each) for name, each in owners.items()}, readers)
        }
        if memory.config.windowed:
            mapped = {name: memory.window_slots(memory.checked(slots)) for name, slots in owners.items()}
            pages = {name: np.unique(slots[slots > 0] // self._page) - 1 for name, slots in mapped.items()}
            pools["window"] = self._ledger("window pages", allocator.swa_attn_allocator, pages, {})
        if memory.states:
            slots, cached = (
                getattr(allocator, "state_slots", None) or memory.rows.mamba_allocator,
                _array(tree.all_mamba_values_flatten()),
            )
            pools["state"] = Pool(
                "state slots", slots.size, {FREE: _array(slots.free_slots) - 1, TREE: cached - 1, **states}
            )
            tallies.append(
                Tally("states in the tree", tree.mamba_evictable_size() + tree.mamba_protected_size(), len(cached))
            )
        for kind, pool in pools.items() if may_poison else ():
            self._poison(kind, pool)
        free_rows = [row - 1 for row in memory.rows.free_slots]
        pools["rows"] = Pool("request rows", len(memory.table) - 1, {FREE: free_rows, **rows})
        return Audit(self._role, [*pools.values()], tallies, [])

    def announced(self) -> list[Tally]:
        """For a node that has just been idle, and so has published all."""
        if not self._memory.config.enable_kv_cache_events:
            return []
        num_pages = len(self._node.tree.all_values_flatten()) // self._page
        return [Tally("blocks that its KV events announce", self._router.num_device_blocks, num_pages)]

    def emptied_host(self) -> list[Tally]:
        """The tree lists no host slots. So they are counted once an idle node has evicted all: none may be held."""
        if len(self._node.tree.all_values_flatten()):
            return []
        free = self._free_on_host()
        return [Tally(f"free host slots ({name})", free[name], size) for name, size in self._host_sizes.items()]

    def _free_on_host(self) -> dict[str, int]:
        controller = getattr(self._node.tree, "cache_controller", None)
        free = {}
        for entry in getattr(controller.mem_pool_host, "entries", ()) if controller else ():
            with suppress(NotImplementedError):  # V4's compressor states take the window's slots
                free[str(entry.name)] = entry.host_pool.available_size()
        return free

    def _pages(self, slots: Slots) -> Slots:
        """Page 0 is padding, so it is counted as -1, which nobody may own."""
        return np.asarray(slots[:: self._page] // self._page - 1)

    def _ledger(self, name: str, allocator: Any, owners: dict[str, Slots], readers: dict[str, Slots]) -> Pool:
        return Pool(
            name, allocator.size // self._page, {FREE: _array(allocator.get_all_free_pages()) - 1, **owners}, readers
        )

    def _poison(self, kind: str, pool: Pool) -> None:
        is_free = np.isin(np.arange(pool.capacity), pool.owners[FREE], kind="table")
        if len(new := np.flatnonzero(is_free & ~self._were_free.get(kind, is_free))):
            self._memory.poison(kind, new + 1)
        self._were_free[kind] = is_free


def _array(tensor: Any) -> Slots:
    return np.array(tensor.numpy(), np.int64).reshape(-1)
